"""The CUDA back end. Importing this module needs neither CuPy nor a GPU."""

from importlib.util import find_spec
from typing import Any

from daskkm.protocols import Backend


def why_unavailable() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    if find_spec("cupy") is None:
        return "CuPy is not installed (install daskkm's cuda12 or cuda13 extra)"
    try:
        import cupy

        n_devices = cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds none ({' '.join(str(error).split())})"
    return None if n_devices else "CuPy finds none"


def create_cuda_backend() -> Backend:
    from daskkm.kernels.cuda.backend import CudaBackend
    from daskkm.kernels.cuda.device import Device

    return CudaBackend(Device())


def is_device_array(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def device_empty(shape: tuple[int, ...], dtype: Any) -> Any:
    """A CuPy array for the results of in-memory CuPy input."""
    import cupy

    return cupy.empty(shape, dtype)
