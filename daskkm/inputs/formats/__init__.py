"""The formats that are read. Each has a module here, which makes a ``Catalog``, and a line in ``FORMATS``.

A module has ``describe(files, hints)`` for its files or its folder, and ``describe_object(data, hints)`` for
its library's objects. It is imported only when it is needed.
"""

from __future__ import annotations

import importlib
import re
from types import ModuleType
from typing import NamedTuple

from daskkm.inputs.values import is_instance


class Format(NamedTuple):
    module: str
    title: str = ""  # in the list of what is read; none for a format of objects alone
    names: str = ""  # a pattern for the end of its files' names
    signatures: tuple[bytes, ...] = ()  # how its files begin, if their names say nothing
    marks: tuple[str, ...] = ()  # a folder of this format holds all the names in one of these
    classes: str = ""  # of its objects
    rank: int = 2  # a folder stands for its files of the lowest rank
    joins_files: bool = True  # otherwise each file is described alone
    has_paths: bool = False  # a path may lead into a file, as x.h5/group/name does

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{self.module}")


_PARQUET_NAMES = r"\.(parquet|parq|pq)(\.(gzip|snappy|zstd|zst|lz4|brotli))?|(^|/)\d+_\d+[^./]*"  # and Hive's
_PACKED = r"(\.(gz|bz2|xz|zst))?"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FRAMES = (
    "pandas.DataFrame pandas.Series polars.DataFrame polars.Series datasets.Dataset datasets.DatasetDict"
)
_ARROW = "pyarrow.Table pyarrow.RecordBatch pyarrow.Array pyarrow.ChunkedArray pyarrow.RecordBatchReader"
_HDF5_NAMES = r"\.(h5|hdf5|h5ad|h5mu|he5|loom)"

FORMATS = (
    Format(
        "zarr",
        "Zarr",
        r"(?<!\.[ct]sv)(?<!\.txt)\.zip",
        marks=("zarr.json", ".zarray", ".zgroup"),
        classes="zarr.Array zarr.Group",
        rank=9,
        joins_files=False,
        has_paths=True,
    ),
    Format("npy", ".npy", r"\.npy", (b"\x93NUMPY",)),
    Format("parquet", "Parquet", _PARQUET_NAMES, (b"PAR1",)),
    Format("csv", "CSV and TSV", rf"\.(csv|tsv|tab){_PACKED}"),
    Format("csv", "", rf"\.(txt|dat|data){_PACKED}", rank=9),
    Format("lance", "Lance", marks=("_versions",), classes="lance.LanceDataset lancedb.table.LanceTable"),
    Format("delta", "Delta", marks=("_delta_log",), classes="deltalake.DeltaTable"),
    Format(
        "arrow",
        "Arrow IPC",
        r"\.(arrows?|feather|ipc)",
        (b"ARROW1",),
        ("dataset_dict.json", "state.json dataset_info.json"),
    ),
    Format(
        "hdf5",
        "HDF5, NetCDF-4 and AnnData",
        _HDF5_NAMES,
        (b"\x89HDF",),
        classes="h5py.Dataset h5py.Group",
        joins_files=False,
        has_paths=True,
    ),
    Format("netcdf3", "NetCDF-3", signatures=(b"CDF\1", b"CDF\2"), joins_files=False, has_paths=True),
    Format("geotiff", "GeoTIFF", r"\.tiff?", _TIFF),
    Format("npz", ".npz", r"\.npz", joins_files=False),
    Format("safetensors", "safetensors", r"\.safetensors", joins_files=False),
    Format("vectors", ".fvecs, .bvecs, .ivecs, .fbin, .u8bin, .i8bin", r"\.([fbi]vecs|(f|u8|i8|i)bin)"),
    Format("anndata", classes="anndata.AnnData anndata.Raw anndata.abc.CSRDataset anndata.abc.CSCDataset"),
    Format("xarray", classes="xarray.DataArray xarray.Dataset xarray.DataTree"),
    Format("dask_frames", classes="dask.dataframe.DataFrame dask.dataframe.Series"),
    Format("frames", classes=f"{_FRAMES} {_ARROW}"),
)
_PLAIN_ARRAYS = Format("arrays")
_BY_SIGNATURE = re.compile(r"(^|/)[^./]+$|\.(nc4?|hdf|cdf)$", re.I)
_NAMES = [(re.compile(f"({each.names})$", re.I), each) for each in FORMATS if each.names]


def format_by_name(key: str) -> Format | None:
    return next((each for pattern, each in _NAMES if pattern.search(key)), None)


def rank_of(key: str) -> int | None:
    found = format_by_name(key)
    return found.rank if found else 3 if _BY_SIGNATURE.search(key) else None


def format_of_object(data: object) -> Format:
    for each in FORMATS:
        if any(is_instance(data, *path.rsplit(".", 1)) for path in each.classes.split()):
            return each
    return _PLAIN_ARRAYS
