"""Label files, written by the workers: each block owns whole chunks or a whole file."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, PathLike, remove_temporaries, write_file
from daskkm.inputs.arrays import is_dask
from daskkm.inputs.boxes import boxes, edges_of, shape_of
from daskkm.inputs.opened import Cube, OpenedInput, require
from daskkm.inputs.parquet.cursor import arrow
from daskkm.protocols import OMITTED, center_dtype

FORMAT_VERSION = 1
_ZSTD_LEVEL = 1
_ROW_DIM = "row"


class LabelWriter:
    """What the formats share. Made on the client, pickled to the workers, finished on the client."""

    def __init__(self, location: Location, dataset: OpenedInput, edges: np.ndarray) -> None:
        if is_dask(dataset.ids):
            raise InputError("ids in a Dask array cannot be written beside labels; store them first")
        self.location = location
        self._edges = np.asarray(edges, np.int64)
        self._ids = dataset.ids
        self._distance_dtype = center_dtype(dataset.values.dtype)
        location.make_folder()

    def write(self, start: int, labels: np.ndarray, distances: np.ndarray) -> None:
        """Store one block's labels and distances (not squared). Doing so again changes nothing."""
        stop = start + len(labels)
        index = int(np.searchsorted(self._edges, start))
        if self._edges[index : index + 2].tolist() != [start, stop] or len(distances) != len(labels):
            raise ValueError(f"rows {start} to {stop} are not one block")
        columns = {
            "labels": np.asarray(labels, np.int32),
            "distances": np.asarray(distances, self._distance_dtype),
        }
        if self._ids is not None:
            columns["id"] = self._ids.read(start, stop)[:, 0]
        for key, content in zip(self._keys(index), self._encode(start, columns), strict=True):
            write_file(self.location / key, content)

    def finish(self) -> None:
        """Check that every block has arrived, and that the ids are still those that were opened."""
        if self._ids is not None:
            self._ids.fingerprint()
        for folder in {key.rpartition("/")[0] for key in self._keys(0)}:
            remove_temporaries(self.location / folder)
        written = {entry.key for entry in self.location.listing() if entry.size}
        for index in range(len(self._edges) - 1):
            if not written.issuperset(self._keys(index)):
                start, stop = self._edges[index : index + 2]
                raise StoreError(
                    f"the labels of rows {start} to {stop} are missing from {self.location}; "
                    "do all workers see that place?"
                )

    def _keys(self, index: int) -> list[str]:
        raise NotImplementedError

    def _encode(self, start: int, columns: dict[str, np.ndarray]) -> list[bytes]:
        raise NotImplementedError


class ParquetLabelWriter(LabelWriter):
    """A folder with one file for each block, whose names sort in row order."""

    def _keys(self, index: int) -> list[str]:
        return [f"part-{index:0{max(5, len(str(len(self._edges))))}}.parquet"]

    def _encode(self, start: int, columns: dict[str, np.ndarray]) -> list[bytes]:
        ids = columns["id"] if "id" in columns else np.arange(start, start + len(columns["labels"]))
        table = arrow().table(
            {"id": ids, "label": columns["labels"], "distance": columns["distances"]},
            metadata={"daskkm_format": str(FORMAT_VERSION)},
        )
        sink = arrow().BufferOutputStream()
        arrow().parquet.write_table(table, sink, use_dictionary=["label"], write_page_checksum=True)
        return [sink.getvalue().to_pybytes()]


class ZarrLabelWriter(LabelWriter):
    """A Zarr group in the shape of the rows, with one chunk of each array for each block."""

    def __init__(self, location: Location, dataset: OpenedInput, edges: np.ndarray) -> None:
        super().__init__(location, dataset, edges)
        cube = dataset.cube or Cube((_ROW_DIM,), (int(edges[-1]),))
        self._shape = cube.shape
        self._chunks = shape_of(next(boxes(cube.shape, 0, int(edges[1]))))
        if not np.array_equal(edges_of(self._shape, self._chunks), edges):
            raise ValueError("the blocks are not the chunks of a regular grid")
        self._types: dict[str, Any] = {"labels": np.dtype("<i4"), "distances": self._distance_dtype}
        if self._ids is not None:
            self._types["id"] = self._ids.dtype
            if self._ids.dtype == object:
                self._types["id"] = bytes if isinstance(self._ids.read(0, 1)[0, 0], bytes) else str
                self._ids.close()
        with location.guard(), warnings.catch_warnings():
            # Consolidated metadata and strings are not in the version 3 specification yet.
            warnings.filterwarnings("ignore", ".*(Zarr format 3|Zarr V3) specification")
            self._create(cube)

    def _create(self, cube: Cube) -> None:
        import zarr
        from zarr.codecs import ZstdCodec

        store = self.location.zarr_store(read_only=False)
        coords = [name for name in cube.coords if name not in self._types]
        if coords:
            _write_coordinates(store, cube, coords)
        group = zarr.open_group(store, mode="a", zarr_format=3)
        group.attrs.put({"daskkm_format": FORMAT_VERSION})
        attributes: dict[str, Any] = {}
        if named := [name for name in (*coords, *self._types.keys() & {"id"}) if name not in cube.dims]:
            attributes["coordinates"] = " ".join(named)
        if cube.grid_mapping:
            attributes["grid_mapping"] = cube.grid_mapping
        for name, dtype in self._types.items():
            group.create_array(
                name,
                shape=self._shape,
                chunks=self._chunks,
                dtype="variable_length_bytes" if dtype is bytes else dtype,
                fill_value={"labels": OMITTED, "distances": np.nan}.get(name),
                compressors=ZstdCodec(level=_ZSTD_LEVEL, checksum=True),
                # Keys without folders: a late write from a lost worker then cannot make any.
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=cube.dims,
                attributes=None if name == "id" else attributes,
            )
        zarr.consolidate_metadata(store)

    def _keys(self, index: int) -> list[str]:
        corner = np.unravel_index(self._edges[index], self._shape)
        chunk = ".".join(str(at // length) for at, length in zip(corner, self._chunks, strict=True))
        return [f"{name}/c.{chunk}" for name in self._types]

    def _encode(self, start: int, columns: dict[str, np.ndarray]) -> list[bytes]:
        from numcodecs import VLenBytes, VLenUTF8, Zstd

        chunks = []
        for name, dtype in self._types.items():
            is_text = isinstance(dtype, type)
            chunk = np.full(np.prod(self._chunks), dtype() if is_text else 0, object if is_text else dtype)
            chunk[: len(columns[name])] = columns[name]
            if dtype is str:
                chunk = VLenUTF8().encode(np.frompyfunc(str, 1, 1)(chunk))
            elif dtype is bytes:
                chunk = VLenBytes().encode(chunk)
            chunks.append(Zstd(_ZSTD_LEVEL, checksum=True).encode(chunk))
        return chunks


def _write_coordinates(store: Any, cube: Cube, names: list[str]) -> None:
    xarray = require("xarray", "xarray", "writing a cube's coordinates")
    # The input's codecs may belong to the other Zarr format, and its chunks need not be regular.
    dataset = xarray.Dataset(coords=cube.coords).drop_vars(set(cube.coords) - set(names)).drop_encoding()
    for name, values in list(dataset.coords.items()):
        if values.dtype == object:
            dataset.coords[name] = values.variable.compute()  # xarray must see text to know its type
        elif values.chunks:
            dataset.coords[name] = values.variable.chunk(tuple(max(lengths) for lengths in values.chunks))
    dataset.to_zarr(store, mode="w", zarr_format=3, consolidated=False)


def check_label_format(format: str) -> None:
    """Refuse a format that cannot be written, before the work that would fill it."""
    if format not in ("zarr", "parquet"):
        raise InputError(f"labels are written as zarr or parquet, not {format!r}")
    if format == "parquet":
        arrow()


def create_label_writer(
    folder: PathLike, dataset: OpenedInput, edges: np.ndarray, format: str = "zarr"
) -> LabelWriter:
    """A writer of ``labels.zarr`` or ``labels.parquet`` in the folder, for blocks at the given edges."""
    check_label_format(format)
    kind = ZarrLabelWriter if format == "zarr" else ParquetLabelWriter
    return kind(Location(folder) / f"labels.{format}", dataset, edges)
