"""The CUDA back end. Importing this module needs neither CuPy nor a GPU."""

from importlib.util import find_spec

from numpy.typing import DTypeLike

from daskkm.protocols import Array, Backend


def why_unavailable() -> str | None:
    """Why this process cannot use a GPU, or None if it can. It creates no CUDA context."""
    if find_spec("cupy") is None:
        return "CuPy is not installed (install daskkm's cuda12 or cuda13 extra)"
    try:
        import cupy

        if not cupy.cuda.runtime.getDeviceCount():
            return "CuPy finds none"
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds none ({' '.join(str(error).split())})"
    from daskkm.kernels.cuda.compiler import why_unsupported

    return why_unsupported(card["name"].decode(), 10 * card["major"] + card["minor"])


def count_devices() -> int:
    """The visible GPUs, once ``why_unavailable`` has found nothing wrong."""
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def create_cuda_backend() -> Backend:
    from daskkm.kernels.cuda.backend import CudaBackend
    from daskkm.kernels.cuda.device import Device

    return CudaBackend(Device())


def is_device_array(values: object) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def device_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A CuPy array for the results of in-memory CuPy input."""
    import cupy

    return cupy.empty(shape, dtype)
