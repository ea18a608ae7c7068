"""The back end for sparse rows, which runs on CPUs."""

from daskkm.kernels import resolve_backend
from daskkm.protocols import Backend


def create_sparse_backend(requested: str, row_bytes: int) -> Backend:
    """Where ``requested`` means a GPU, the back end's ``fallback`` says that it is not used."""
    from daskkm.kernels.sparse.backend import SparseBackend

    return SparseBackend(row_bytes, beside_gpu=resolve_backend(requested) == "cuda")
