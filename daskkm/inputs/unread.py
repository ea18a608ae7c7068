"""For formats that are not read, the one line that turns them into one that is."""

from __future__ import annotations

import re
from collections.abc import Iterable

from daskkm.errors import InputError
from daskkm.files.locations import Location

_TO_PARQUET = ".to_parquet('rows.parquet')"
_TEXT = "dask.dataframe.read_csv({path}%s, blocksize={blocksize})" + _TO_PARQUET
_CONVERSIONS = {
    "csv": ("CSV", _TEXT % ""),
    "tsv tab": ("tab-separated text", _TEXT % r", sep='\t'"),
    "txt dat": ("text", "numpy.save('rows.npy', numpy.loadtxt({path}, ndmin=2))"),
    "jsonl ndjson": ("JSON Lines", "polars.scan_ndjson({path}).sink_parquet('rows.parquet')"),
    "json": ("JSON", "pandas.read_json({path})" + _TO_PARQUET),
    "xlsx xls ods": ("a spreadsheet", "pandas.read_excel({path})" + _TO_PARQUET),
    "arrow feather ipc": ("Arrow", "polars.scan_ipc({path}).sink_parquet('rows.parquet')"),
    "orc": ("ORC", "dask.dataframe.read_orc({path})" + _TO_PARQUET),
    "mtx": ("Matrix Market", "scipy.sparse.save_npz('rows.npz', scipy.io.mmread({path}).tocsr())"),
    "svm libsvm svmlight": (
        "LIBSVM text",
        "scipy.sparse.save_npz('rows.npz', sklearn.datasets.load_svmlight_file({path})[0])",
    ),
    "mat": ("a MATLAB file", "numpy.save('rows.npy', scipy.io.loadmat({path})['NAME'])"),
    "safetensors": ("safetensors", "numpy.save('rows.npy', safetensors.numpy.load_file({path})['NAME'])"),
    "pt pth": ("a PyTorch file", "numpy.save('rows.npy', torch.load({path}, 'cpu').float().numpy())"),
    "pkl pickle": (
        "a pickle, which can run any code",
        "numpy.save('rows.npy', pandas.read_pickle({path}))  # only if you trust it",
    ),
    "fvecs": (
        "an .fvecs file",
        "v = numpy.memmap({path}, 'i4', 'r'); "
        "numpy.save('rows.npy', v.reshape(-1, v[0] + 1)[:, 1:].view('f4'))",
    ),
    "jp2 vrt img hgt png jpg jpeg grib grb2": (
        "a raster of another kind",
        "rasterio.shutil.copy({path}, 'scene.tif', driver='COG')",
    ),
}
_BY_SUFFIX = {suffix: entry for suffixes, entry in _CONVERSIONS.items() for suffix in suffixes.split()}
_SUFFIX = re.compile(r"\.(\w+?)(\.(?:gz|bz2|xz|zst))?$")


def refuse_if_convertible(location: Location, names: Iterable[str] = ()) -> None:
    """Raise if the file or glob is of a known format or, given a folder's ``names``, if one of those is."""
    suffixes = [match for name in names or [location.name] if (match := _SUFFIX.search(name))]
    known = [match for match in suffixes if match[1].lower() in _BY_SUFFIX]
    if not known:
        return
    found = [match[0] for match in known]
    suffix = known[found.index(max(dict.fromkeys(found), key=found.count))]  # not a stray README.txt
    kind, line = _BY_SUFFIX[suffix[1].lower()]
    path = str(location / f"*{suffix[0]}" if names else location)
    line = line.format(path=repr(path), blocksize=None if suffix[2] else "'64MB'")
    line += "  # then choose its features with 'columns'" * ("parquet" in line.rpartition("(")[2])
    raise InputError(f"{path} is {kind}, which daskkm does not read; convert it once in Python: {line}")
