"""The formats that are read. Each has a module here, which makes a ``Catalog``, and a line in ``FORMATS``.

A module has ``describe(files, hints)`` for its files or its folder, and ``describe_object(data, hints)`` for
its library's objects. It is imported only when it is needed.
"""

from __future__ import annotations

import importlib
import re
from functools import partial
from types import ModuleType
from typing import NamedTuple

from daskkm.errors import InputError
from daskkm.inputs.catalog import Catalog, Hints
from daskkm.inputs.messages import require
from daskkm.inputs.values import is_instance


class Format(NamedTuple):
    module: str
    title: str = ""  # in the list of what is read; none for a format of objects alone
    names: str = ""  # a pattern for the end of its files' names
    signatures: tuple[bytes, ...] = ()  # how its files begin, if their names say nothing
    marks: tuple[str, ...] = ()  # a folder of this format holds all the names in one of these
    classes: str = ""  # of its objects
    rank: int = 2  # a folder stands for its files of the lowest rank
    joins_files: bool = True  # otherwise each file is described alone, and a path may lead into it
    needs: tuple[str, str] | None = None  # a library, and the extra that brings it

    def load(self) -> ModuleType:
        if self.needs:
            require(*self.needs, f"reading {self.title}")
        return importlib.import_module(f"{__name__}.{self.module}")


_PARQUET_NAMES = r"\.(parquet|parq|pq)(\.(gzip|snappy|zstd|zst|lz4|brotli))?|(^|/)\d+_\d+[^./]*"  # and Hive's
_PACKED = r"(\.(gz|bz2|xz|zst))?"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FRAMES = "pandas.DataFrame pandas.Series pandas.Index pandas.api.extensions.ExtensionArray datasets.Dataset"
_ARROW = "polars.DataFrame polars.Series pyarrow.Table pyarrow.RecordBatch pyarrow.Array pyarrow.ChunkedArray"
_ZARR, _HDF5 = r"(?<!\.[ct]sv)(?<!\.txt)\.zip", r"\.(h5|hdf5|h5ad|h5mu|he5|loom)"
_LANCE, _H5PY = "lance.LanceDataset lancedb.table.LanceTable", "h5py.Dataset h5py.Group"
_SAVED = ("dataset_dict.json", "state.json dataset_info.json")  # by Hugging Face
_Alone = partial(Format, joins_files=False)

FORMATS = (
    _Alone("zarr", "Zarr", _ZARR, (), ("zarr.json", ".zarray", ".zgroup"), "zarr.Array zarr.Group", rank=9),
    Format("npy", ".npy", r"\.npy", (b"\x93NUMPY",)),
    Format("parquet", "Parquet", _PARQUET_NAMES, (b"PAR1",)),
    Format("csv", "CSV and TSV", rf"\.(csv|tsv|tab){_PACKED}"),
    Format("csv", "CSV and TSV", rf"\.(txt|dat|data){_PACKED}", rank=9),
    Format("lance", "Lance", "", (), ("_versions",), _LANCE, needs=("lance", "lance")),
    Format("delta", "Delta", "", (), ("_delta_log",), "deltalake.DeltaTable", needs=("deltalake", "delta")),
    Format("arrow", "Arrow IPC", r"\.(arrows?|feather|ipc)", (b"ARROW1",), _SAVED),
    _Alone("hdf5", "HDF5, NetCDF-4 and AnnData", _HDF5, (b"\x89HDF",), (), _H5PY, needs=("h5py", "hdf5")),
    _Alone("netcdf3", "NetCDF-3", signatures=(b"CDF\1", b"CDF\2")),
    Format("geotiff", "GeoTIFF", r"\.tiff?", _TIFF, needs=("rasterio", "geotiff")),
    _Alone("npy", ".npz", r"\.npz"),
    _Alone("safetensors", "safetensors", r"\.safetensors"),
    Format("vectors", ".fvecs, .bvecs, .ivecs, .fbin, .u8bin, .i8bin", r"\.([fbi]vecs|(f|u8|i8|i)bin)"),
    Format("anndata", classes="anndata.AnnData anndata.abc.CSRDataset anndata.abc.CSCDataset"),
    Format("xarray", classes="xarray.DataArray xarray.Dataset"),
    Format("dask_frames", classes="dask.dataframe.DataFrame dask.dataframe.Series"),
    Format("frames", classes=f"{_FRAMES} {_ARROW}"),
)
# Objects that NumPy would misread, or take without end.
_REFUSED = {
    "polars.LazyFrame pyarrow.dataset.Dataset": "load it, or pass the path of its Parquet files",
    "h5netcdf.Variable": "it applies no fill value, so pass its file's path",
    "xarray.DataTree": "pass the to_dataset() of one node",
    "anndata.Raw": "pass the AnnData object with array='raw', so that the cells keep their names",
    "anndata.experimental.AnnCollection": "join its parts with anndata.concat",
    "anndata.experimental.multi_files._anncollection.AnnCollectionView": "pass its to_adata()",
    "datasets.DatasetDict datasets.table.Table": "pass the dataset of one split",
}
_BY_SIGNATURE = re.compile(r"(^|/)[^./]+$|\.(nc4?|hdf|cdf)$", re.I)
_NAMES = [(re.compile(f"({each.names})$", re.I), each) for each in FORMATS if each.names]


def format_by_name(key: str) -> Format | None:
    return next((each for pattern, each in _NAMES if pattern.search(key)), None)


def rank_of(key: str) -> int | None:
    found = format_by_name(key)
    return found.rank if found else 3 if _BY_SIGNATURE.search(key) else None


def describe_object(data: object, hints: Hints) -> Catalog:
    def is_among(classes: str) -> bool:
        return any(is_instance(data, *path.rsplit(".", 1)) for path in classes.split())

    if found := next((each for each in FORMATS if is_among(each.classes)), None):
        return found.load().describe_object(data, hints)
    if remedy := next((remedy for classes, remedy in _REFUSED.items() if is_among(classes)), None):
        raise InputError(f"{type(data).__name__} is not read; {remedy}")
    module = "frames" if hasattr(type(data), "__arrow_c_stream__") else "arrays"
    return Format(module).load().describe_object(data, hints)
