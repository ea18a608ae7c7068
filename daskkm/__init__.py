"""Exact k-means for data too big for memory."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daskkm.cluster import start_cluster
    from daskkm.commands.steps import run
    from daskkm.curation.duplicates.frames import find_duplicates
    from daskkm.estimator import KMeans, load_model
    from daskkm.inputs.dataset import open_data

    __version__: str

__all__ = ["KMeans", "__version__", "find_duplicates", "load_model", "open_data", "run", "start_cluster"]

# Imported on first use: Dask, Zarr and scikit-learn take seconds, and workers need only some of them.
_MODULES = {
    "KMeans": "estimator",
    "find_duplicates": "curation.duplicates.frames",
    "load_model": "estimator",
    "open_data": "inputs.dataset",
    "run": "commands.steps",
    "start_cluster": "cluster",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("daskkm")
    if name in _MODULES:
        return getattr(_import_module(f"daskkm.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'daskkm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
