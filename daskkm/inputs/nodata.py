"""Declared no-data values and CF packing, from an array's attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.protocols import center_dtype

_NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")


@dataclass(frozen=True)
class Decoding:
    """How stored numbers become values: no-data turns to NaN, the rest to ``x * scale + offset``."""

    nodata: tuple[float, ...] = ()
    scale: Any = None
    offset: Any = None
    wrap: float | None = None  # added to negative numbers, which NetCDF's _Unsigned declares to be large ones

    @classmethod
    def declared(cls, attrs: Mapping[str, Any], dtype: np.dtype, nodata: float | None) -> Decoding:
        """What the attributes say. A ``nodata`` given by the user counts beside theirs."""
        marks = [mark for name in _NODATA_ATTRIBUTES for mark in _numbers(attrs, name)]
        stored = {as_stored(mark, dtype) for mark in [*marks, nodata]}
        is_unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
        wrap = 256.0**dtype.itemsize if is_unsigned else None
        if wrap:
            stored = {mark + wrap if mark and mark < 0 else mark for mark in stored}
        scale, offset = (next(iter(_numbers(attrs, name)), None) for name in ("scale_factor", "add_offset"))
        return cls(
            tuple(sorted(mark for mark in stored if mark is not None)),
            None if scale == 1 else scale,
            None if offset == 0 else offset,
            wrap,
        )

    @property
    def is_packed(self) -> bool:
        return any(term is not None for term in (self.scale, self.offset, self.wrap))

    def dtype(self, stored: np.dtype) -> np.dtype:
        """The type of the decoded values: as in CF, packed numbers take that of their scale."""
        if self == Decoding():
            return stored
        packing = [np.asarray(term).dtype for term in (self.scale, self.offset) if term is not None]
        return np.result_type(center_dtype(stored), *packing)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Decode, in place, values that are already of the decoded type."""
        if self.wrap:
            np.add(values, self.wrap, out=values, where=values < 0)
        for mark in self.nodata:
            values[values == mark] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def share_nodata(decodings: Sequence[Decoding]) -> tuple[list[Decoding], float | None]:
    """Leave one common no-data value to the kernels, so that integer blocks stay narrow."""
    first = decodings[0]
    if len(first.nodata) == 1 and all(each == first and not each.is_packed for each in decodings):
        return [replace(first, nodata=())] * len(decodings), first.nodata[0]
    return list(decodings), None


def as_stored(mark: float | None, dtype: np.dtype) -> float | None:
    """A no-data value as the array holds it: float32 has no -9999.9. NaN needs no declaring."""
    if mark is not None and dtype.kind == "f":
        with np.errstate(over="ignore"):
            mark = dtype.type(mark)
    return None if mark is None or not np.isfinite(float(mark)) else float(mark)


def _numbers(attrs: Mapping[str, Any], name: str) -> list[Any]:
    values = [value for value in np.ravel(attrs.get(name, [])) if str(value) not in ("None", "")]
    try:
        return [value if isinstance(value, np.floating) else float(value) for value in values]
    except (TypeError, ValueError):
        raise InputError(f"the attribute {name} must be a number, not {attrs[name]!r}") from None
