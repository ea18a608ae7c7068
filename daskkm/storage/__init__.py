"""Reading inputs and writing outputs. Zarr, Dask and the optional libraries load only when needed."""

from daskkm.storage.arrays import ArraySource
from daskkm.storage.dataset import Dataset, open_data
from daskkm.storage.labels import LabelWriter, check_label_format, create_label_writer
from daskkm.storage.location import Location, redact, write_atomic
from daskkm.storage.output import OutputFolder
from daskkm.storage.table import Absent

__all__ = [
    "Absent",
    "ArraySource",
    "Dataset",
    "LabelWriter",
    "Location",
    "OutputFolder",
    "check_label_format",
    "create_label_writer",
    "open_data",
    "redact",
    "write_atomic",
]
