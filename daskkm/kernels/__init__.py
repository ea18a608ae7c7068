"""The back ends, and the choice between them."""

from daskkm.errors import InputError
from daskkm.protocols import Backend

BACKEND_NAMES = ("auto", "cpu", "cuda")


def resolve_backend(name: str) -> str:
    """What ``name`` means in this process: "cpu" or "cuda"."""
    if name not in BACKEND_NAMES:
        raise InputError(f"backend must be one of {', '.join(BACKEND_NAMES)}, not {name!r}")
    if name == "cpu":
        return name
    from daskkm.kernels.cuda import why_unavailable

    reason = why_unavailable()
    if reason is None:
        return "cuda"
    if name == "cuda":
        raise InputError(f'backend "cuda" needs a GPU, but {reason}')
    return "cpu"


def create_backend(name: str) -> Backend:
    """A back end for one job. Numba and CuPy are imported only here, when first needed."""
    if resolve_backend(name) == "cuda":
        from daskkm.kernels.cuda import create_cuda_backend

        return create_cuda_backend()
    from daskkm.kernels.cpu import CpuBackend

    return CpuBackend()
