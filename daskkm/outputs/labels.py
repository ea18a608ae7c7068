"""Label files, written by the workers: each block owns whole chunks or a whole file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location, PathLike, remove_temporaries, write_file
from daskkm.protocols import center_dtype

if TYPE_CHECKING:
    from daskkm.inputs.opened import Dataset

FORMAT_VERSION = 1
TOP_NAMES = ("top_labels", "top_distances")
_WRITERS = {
    "zarr": "daskkm.outputs.labels_zarr:ZarrLabelWriter",
    "parquet": "daskkm.outputs.labels:ParquetLabelWriter",
    "geotiff": "daskkm.outputs.geotiff:GeoTiffLabelWriter",
}


class LabelWriter(ABC):
    """What the formats share. Made on the client, pickled to the workers, finished on the client."""

    name: ClassVar[str]  # in the output folder

    def __init__(self, folder: Location, dataset: Dataset, edges: np.ndarray, top: int = 0) -> None:
        self.location = folder / self.name
        self._edges = np.asarray(edges, np.int64)
        self._columns = dataset.row_columns.avoiding(*TOP_NAMES) if top else dataset.row_columns
        self._distance_dtype = center_dtype(dataset.values.dtype)
        if self.location.stat():  # an earlier attempt has joined its blocks into one file
            self.location.remove()
        self.location.make_folder()

    @classmethod  # noqa: B027
    def check(cls, dataset: Dataset, top: int) -> None:
        """Refuse what this format cannot hold."""

    def write(self, start: int, labels: np.ndarray, distances: np.ndarray, **top: np.ndarray) -> pa.Table:
        """Store one block's labels and distances (not squared), and return its ids and kept columns.

        Writing a block again changes nothing.
        """
        stop = start + len(labels)
        index = int(np.searchsorted(self._edges, start))
        if self._edges[index : index + 2].tolist() != [start, stop] or len(distances) != len(labels):
            raise ValueError(f"rows {start} to {stop} are not one block")
        arrays = {
            name: np.asarray(values, np.int32 if name.endswith("labels") else self._distance_dtype)
            for name, values in {"labels": labels, "distances": distances, **top}.items()
        }
        columns = self._columns.read(start, stop)
        for key, content in self._encode(index, arrays, columns):
            write_file(self.location / key, content)
        return columns

    def has_block(self, index: int) -> bool:
        return all((self.location / key).exists() for key in self._keys(index))

    def finish(self, n_clusters: int = 0) -> None:
        """Check that every block has arrived, and that the ids and kept columns have not changed.

        A format may choose its type by ``n_clusters``.
        """
        self._columns.fingerprint()
        self._columns.close()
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

    @abstractmethod
    def _keys(self, index: int) -> list[str]:
        """The files that a block must leave."""

    @abstractmethod
    def _encode(
        self, index: int, arrays: dict[str, np.ndarray], columns: pa.Table
    ) -> Iterator[tuple[str, bytes]]:
        """The key and content of each of a block's files."""


def parquet_bytes(table: pa.Table) -> bytes:
    """A Parquet file with page checksums and our format version."""
    sink = pa.BufferOutputStream()
    # A dictionary pays only where values repeat, and Parquet drops one that grows too large.
    repeating = [name for name in table.column_names if name not in ("id", "distance", "center", *TOP_NAMES)]
    pq.write_table(
        table.replace_schema_metadata({"daskkm_format": str(FORMAT_VERSION)}),
        sink,
        use_dictionary=repeating,
        write_page_checksum=True,
    )
    return sink.getvalue().to_pybytes()


class ParquetLabelWriter(LabelWriter):
    """A folder with one file for each block, whose names sort in row order."""

    name = "labels.parquet"

    def _keys(self, index: int) -> list[str]:
        return [f"part-{index:0{max(5, len(str(len(self._edges))))}}.parquet"]

    def _encode(
        self, index: int, arrays: dict[str, np.ndarray], columns: pa.Table
    ) -> Iterator[tuple[str, bytes]]:
        ours = {"id": columns["id"], "label": arrays["labels"], "distance": arrays["distances"]}
        for name in TOP_NAMES:
            if name in arrays:
                ours[name] = pa.FixedSizeListArray.from_arrays(arrays[name].ravel(), arrays[name].shape[1])
        kept = dict(zip(columns.column_names[1:], columns.columns[1:], strict=True))
        yield self._keys(index)[0], parquet_bytes(pa.table(ours | kept))


def label_writer_kind(format: str) -> type[LabelWriter]:
    if format not in _WRITERS:
        raise InputError(f"labels are written as one of {', '.join(_WRITERS)}, not {format!r}")
    return resolve_name(_WRITERS[format])


def create_label_writer(
    folder: PathLike, dataset: Dataset, edges: np.ndarray, format: str = "zarr", top: int = 0
) -> LabelWriter:
    """A writer of labels in the folder, for blocks at the given edges, with ``top`` nearest centres a row."""
    kind = label_writer_kind(format)
    kind.check(dataset, top)
    return kind(Location(folder), dataset, edges, top)
