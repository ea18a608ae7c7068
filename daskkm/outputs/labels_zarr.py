"""labels.zarr: a group in the shape of the rows, with one chunk of each array for each block."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from daskkm.files.locations import Location
from daskkm.inputs.boxes import boxes, edges_of, shape_of
from daskkm.inputs.cubes import Cube
from daskkm.inputs.messages import require
from daskkm.outputs.labels import FORMAT_VERSION, LabelWriter
from daskkm.protocols import OMITTED

if TYPE_CHECKING:
    from zarr.abc.store import Store

    from daskkm.inputs.opened import Dataset

_ZSTD_LEVEL = 1
_ROW_DIM = "row"
_RANK_DIM = "rank"

Stored = np.dtype | type[str] | type[bytes]


def _stored_type(kind: pa.DataType) -> Stored:
    """How Zarr holds a column. What it has no type for becomes text."""
    if pa.types.is_dictionary(kind):
        return _stored_type(kind.value_type)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return np.dtype(f"M8[{getattr(kind, 'unit', 'ms')}]")
    if pa.types.is_duration(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype())
    return bytes if "binary" in str(kind) and not pa.types.is_nested(kind) else str


def _has_missing_value(stored: Stored) -> bool:
    return isinstance(stored, np.dtype) and stored.kind in "fMm"


def _stored_values(column: pa.ChunkedArray, stored: Stored) -> np.ndarray:
    """Nulls become NaN or NaT where the type has that, and otherwise zero or empty text."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if getattr(column.type, "extension_name", None) == "pandas.period":  # Arrow would give its ordinal
        return column.to_pandas().map(str).mask(column.is_null().to_numpy(), "").to_numpy(object)
    if isinstance(stored, np.dtype):
        if not _has_missing_value(stored):
            column = column.fill_null(stored.type(0).item())
        return column.to_numpy().astype(stored, copy=False)
    convert = _json_text if pa.types.is_nested(column.type) else stored
    return np.array([stored() if value is None else convert(value) for value in column.to_pylist()], object)


def _json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class ZarrLabelWriter(LabelWriter):
    name = "labels.zarr"

    def __init__(self, folder: Location, dataset: Dataset, edges: np.ndarray, top: int = 0) -> None:
        super().__init__(folder, dataset, edges, top)
        cube = dataset.cube or Cube((_ROW_DIM,), (int(edges[-1]),))
        self._shape, self._top = cube.shape, top
        self._chunks = shape_of(next(boxes(cube.shape, 0, int(edges[1]))))
        if not np.array_equal(edges_of(self._shape, self._chunks), edges):
            raise ValueError("the blocks are not the chunks of a regular grid")
        self._types: dict[str, Stored] = {"labels": np.dtype("<i4"), "distances": self._distance_dtype}
        self._ranked = {f"top_{name}": stored for name, stored in self._types.items() if top}
        self._types |= self._ranked
        self._names: dict[str, str] = {}  # of each column's array
        self._masks: dict[str, str] = {}  # and of the array that marks its nulls
        taken = {*self._types, *cube.dims, *cube.coords, *([_RANK_DIM] if top else []), "zarr.json"}
        for field in self._columns.schema if self._columns.has_ids else list(self._columns.schema)[1:]:
            name = "id" if field.name == "id" else self._free_name(field.name, taken)
            self._names[field.name], self._types[name] = name, _stored_type(field.type)
        for column, name in self._names.items():
            if not _has_missing_value(self._types[name]):
                self._masks[column] = self._free_name(f"{name}_is_null", taken)
        if not (self.location / next(reversed(self._types)) / "zarr.json").exists():  # it is made last
            self.location.remove()
            with self._store() as store:
                self._create(store, cube)

    @staticmethod
    def _free_name(wanted: str, taken: set[str]) -> str:
        """A name that is safe as a folder's, also where the file system ignores case."""
        name = re.sub(r"[/\\\0]|^[.]|^__|^$", "_", wanted)
        while name.casefold() in {each.casefold() for each in taken}:
            name += "_input"
        taken.add(name)
        return name

    @contextmanager
    def _store(self) -> Iterator[Store]:
        from daskkm.files.zarr_store import zarr_store  # workers write chunks without zarr-python

        with warnings.catch_warnings():
            # Consolidated metadata and strings are not in the version 3 specification yet.
            warnings.filterwarnings("ignore", ".*(Zarr format 3|Zarr V3) specification")
            yield zarr_store(self.location, read_only=False)

    def _create(self, store: Store, cube: Cube) -> None:
        import zarr
        from zarr.codecs import ZstdCodec

        coords = [name for name in cube.coords if name not in self._types]
        if coords:
            _write_coordinates(store, cube, coords)
        group = zarr.open_group(store, mode="a", zarr_format=3)
        group.attrs.put({"daskkm_format": FORMAT_VERSION})
        shared: dict[str, Any] = {}
        if named := [name for name in (*coords, *self._types.keys() & {"id"}) if name not in cube.dims]:
            shared["coordinates"] = " ".join(named)
        if cube.grid_mapping:
            shared["grid_mapping"] = cube.grid_mapping
        for name, stored in (dict.fromkeys(self._masks.values(), np.dtype(bool)) | self._types).items():
            ranks = (self._top,) if name in self._ranked else ()
            own = name.removeprefix("top_") if ranks else name
            # rioxarray reads "nodata". With "_FillValue", xarray would turn the labels into floats.
            nodata: dict[str, Any] = {"nodata": OMITTED} if own == "labels" and len(cube.dims) > 1 else {}
            group.create_array(
                name,
                shape=self._shape + ranks,
                chunks=self._chunks + ranks,
                dtype="variable_length_bytes" if stored is bytes else stored,
                fill_value={"labels": OMITTED, "distances": np.nan}.get(own),
                compressors=ZstdCodec(level=_ZSTD_LEVEL, checksum=True),
                # Keys without folders: a late write from a lost worker then cannot make any.
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=cube.dims + (_RANK_DIM,) * len(ranks),
                attributes=None if name == "id" else shared | nodata,
            )

    def _key(self, name: str, index: int) -> str:
        corner = np.unravel_index(self._edges[index], self._shape)
        chunk = ".".join(str(at // length) for at, length in zip(corner, self._chunks, strict=True))
        return f"{name}/c.{chunk}{'.0' if name in self._ranked else ''}"

    def _keys(self, index: int) -> list[str]:
        return [self._key(name, index) for name in self._types]

    def _encode(
        self, index: int, arrays: dict[str, np.ndarray], columns: pa.Table
    ) -> Iterator[tuple[str, bytes]]:
        for name, values in arrays.items():
            yield self._key(name, index), self._chunk(values, self._types[name])
        for column, name in self._names.items():
            values, stored = columns[column], self._types[name]
            yield self._key(name, index), self._chunk(_stored_values(values, stored), stored)
            if values.null_count and column in self._masks:
                is_null = values.is_null().to_numpy()
                yield self._key(self._masks[column], index), self._chunk(is_null, is_null.dtype)

    def _chunk(self, values: np.ndarray, stored: Stored) -> bytes:
        from numcodecs import VLenBytes, VLenUTF8, Zstd

        shape = (int(np.prod(self._chunks)), *values.shape[1:])
        chunk = np.zeros(shape, stored) if isinstance(stored, np.dtype) else np.full(shape, stored(), object)
        chunk[: len(values)] = values
        if not isinstance(stored, np.dtype):
            chunk = (VLenUTF8 if stored is str else VLenBytes)().encode(chunk)
        return Zstd(_ZSTD_LEVEL, checksum=True).encode(chunk)

    def finish(self, n_clusters: int = 0) -> None:
        import zarr

        super().finish()
        for mask in self._masks.values():
            if not any(name.startswith("c.") for name in (self.location / mask).names()):
                (self.location / mask).remove()
        with self._store() as store:
            zarr.consolidate_metadata(store)


def _write_coordinates(store: Store, cube: Cube, names: list[str]) -> None:
    xarray = require("xarray", "xarray", "writing a cube's coordinates")
    # The input's codecs may belong to the other Zarr format, and its chunks need not be regular.
    dataset = xarray.Dataset(coords=cube.coords).drop_vars(set(cube.coords) - set(names)).drop_encoding()
    for name, values in list(dataset.coords.items()):
        if values.dtype == object:
            dataset.coords[name] = values.variable.compute()  # xarray must see text to know its type
        elif values.chunks:
            dataset.coords[name] = values.variable.chunk(tuple(max(lengths) for lengths in values.chunks))
    dataset.to_zarr(store, mode="w", zarr_format=3, consolidated=False)
