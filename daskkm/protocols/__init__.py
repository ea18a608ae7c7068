"""The small interfaces at which the layers meet, and the values that they exchange."""

from daskkm.protocols.backend import Backend, Device, DeviceBackend, Labeller, Memo, Router, Seeder, Summer
from daskkm.protocols.passes import Block, Engine, Footprint, Outcome, Pass, RowMap, Size
from daskkm.protocols.results import Assignment, Draw, Moments, Totals, Update
from daskkm.protocols.rows import OMITTED, Array, Preparation, Rows, Source, center_dtype

__all__ = [
    "OMITTED",
    "Array",
    "Assignment",
    "Backend",
    "Block",
    "Device",
    "DeviceBackend",
    "Draw",
    "Engine",
    "Footprint",
    "Labeller",
    "Memo",
    "Moments",
    "Outcome",
    "Pass",
    "Preparation",
    "Router",
    "RowMap",
    "Rows",
    "Seeder",
    "Size",
    "Source",
    "Summer",
    "Totals",
    "Update",
    "center_dtype",
]
