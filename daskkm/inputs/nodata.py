"""Declared no-data values and CF packing, from an array's attributes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.opened import Values, is_dask, listed
from daskkm.protocols import center_dtype

NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata")
_PLAIN_FILL = 999  # a no-data value this far from 0 is not the result of scaling or stretching
_FLOAT32_END = float(np.finfo(np.float32).max)

Term: TypeAlias = float | np.floating | tuple[float | np.floating, ...]
"""One number, or one for each feature."""


@dataclass(frozen=True)
class Decoding:
    """How stored numbers become values: no-data turns to NaN, the rest to ``x * scale + offset``."""

    nodata: tuple[Term, ...] = ()
    scale: Term | None = None
    offset: Term | None = None
    wrap: float | None = None  # added to the numbers whose top bit NetCDF's _Unsigned gives the other meaning
    # xarray stores NaT as the least int64, with no attribute. Fingerprints hold the repr, so it stays out.
    has_nat: bool = field(default=False, repr=False)

    @classmethod
    def declared(
        cls, attrs: Mapping[str, object], dtype: np.dtype, nodata: float | None, n_features: int = 1
    ) -> Decoding:
        """What the attributes say. A ``nodata`` given by the user counts beside theirs."""
        if dtype.kind == "b":
            attrs = {}  # a mask has only inherited them
        sign = {("i", "true"): 1, ("u", "false"): -1}.get((dtype.kind, str(attrs.get("_Unsigned")).lower()))
        wrap = sign * 256.0**dtype.itemsize if sign else None

        def stored(mark: float | None) -> float | None:
            mark = as_stored(mark, dtype)
            return mark + wrap if wrap and mark and _wraps(mark, wrap) else mark

        marks = [stored(mark) for name in NODATA_ATTRIBUTES for mark in _numbers(attrs, name)]
        by_band = [stored(mark) for mark in _numbers(attrs, "nodatavals")]
        own: tuple[Term, ...] = ()
        if len(by_band) == n_features and len(set(by_band)) > 1:
            own, by_band = (tuple(np.nan if mark is None else mark for mark in by_band),), []
        shared = sorted({mark for mark in (*marks, *by_band, stored(nodata)) if mark is not None})
        if dtype.kind == "f" and dtype.itemsize >= 4:
            # Many writers declare float32's extreme with too few digits, and GDAL still matches it.
            ends = {float(np.copysign(_FLOAT32_END, mark)) for mark in shared if _is_near_end(mark)}
            shared = sorted({*shared, *ends})
        scale, offset = _term(attrs, "scale_factor", 1, n_features), _term(attrs, "add_offset", 0, n_features)
        return cls((*shared, *own), scale, offset, wrap)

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
            np.add(values, self.wrap, out=values, where=_wraps(values, self.wrap))
        for mark in (*self.nodata, *[-(2.0**63)] * self.has_nat):
            values[values == mark] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def _wraps(values: float | np.ndarray, wrap: float) -> bool | np.ndarray:
    return values < 0 if wrap > 0 else values >= -wrap / 2


def _is_near_end(mark: float) -> bool:
    return abs(abs(mark) / _FLOAT32_END - 1) < 1e-5


def share_nodata(decodings: Sequence[Decoding]) -> tuple[list[Decoding], float | None]:
    """Leave one common no-data value to the kernels, so that integer blocks stay narrow."""
    first = decodings[0]
    is_shared = all(each == first and not each.is_packed for each in decodings)
    if len(first.nodata) == 1 and is_shared and isinstance(mark := first.nodata[0], float):
        return [replace(first, nodata=())] * len(decodings), mark
    return list(decodings), None


def as_stored(mark: float | None, dtype: np.dtype) -> float | None:
    """A no-data value as the array holds it: float32 has no -9999.9. NaN needs no declaring."""
    if mark is not None and dtype.kind == "f":
        with np.errstate(over="ignore"):
            mark = dtype.type(mark)
    return None if mark is None or not np.isfinite(float(mark)) else float(mark)


def common_mark(mark: float | None, stored: set[np.dtype], dtype: np.dtype, parts: str) -> float | None:
    """``as_stored`` for rows that are joined from parts of several types."""
    floats = {dtype, *(each for each in stored if each.kind == "f")}
    if len({as_stored(mark, each) for each in floats}) > 1:
        raise InputError(
            f"nodata={mark} is another number in {listed(sorted(map(str, floats)))}; "
            f"give the {parts} one type, or replace it with NaN"
        )
    return as_stored(mark, dtype)


def warn_of_group_attributes(
    attrs: Mapping[str, object], decodings: Sequence[Decoding], nodata: float | None, subject: str
) -> None:
    """``to_dataset("band")`` moves an array's attributes to the Dataset, where they describe no variable."""
    neutral: dict[str, int | None] = {}
    if nodata is None and not any(each.nodata for each in decodings):
        neutral |= dict.fromkeys(NODATA_ATTRIBUTES)
    if not any(each.is_packed for each in decodings):
        neutral |= {"scale_factor": 1, "scales": 1, "add_offset": 0, "offsets": 0}
    found = [
        name
        for name, plain in neutral.items()
        if any(each not in (None, plain) and np.isfinite(each) for each in _numbers(attrs, name))
    ]
    if found:
        warnings.warn(
            f"{listed(found)} of {subject} as a whole is not applied to its arrays; give them these "
            "attributes, or pass 'nodata', or pass decode=False (--no-decode) if the values are right",
            stacklevel=2,
        )


def check_not_decoded(values: Values, decoding: Decoding, subject: str) -> None:
    """Refuse floats whose attributes may describe other numbers: arithmetic in xarray keeps attributes."""
    if decoding.is_packed:
        doubt = "has a scale_factor or add_offset, which may have been applied already"
    else:
        doubt = next(filter(None, (_doubt(values, mark) for mark in decoding.nodata)), "")
    if doubt:
        raise InputError(
            f"{subject} holds floats and {doubt}; pass open_data(..., decode=True) to apply its attributes, "
            "or decode=False to take the values as they are"
        )


def _doubt(values: Values, mark: Term) -> str:
    if isinstance(mark, tuple):
        return next(filter(None, (_doubt(values, each) for each in set(mark))), "")
    mark = float(mark)
    if not abs(mark) < _PLAIN_FILL:
        return ""
    if is_dask(values):
        import dask

        ends = np.array(
            dask.compute(*(dask.delayed(_ends)(block, mark) for block in values.to_delayed().flat))
        )
    else:
        pieces = np.nditer(values, ["external_loop", "buffered"], buffersize=2**18)
        ends = np.array([_ends(np.asarray(piece), mark) for piece in pieces])
    low, high = ends[:, 0].min(), ends[:, 1].max()
    is_stretched = np.allclose([min(low, mark), max(high, mark)], [0, 1], rtol=0, atol=1e-4)
    if low < mark < high or is_stretched:
        return f"has the no-data value {mark:g}, which lies in the range of its values"
    return ""


def _ends(values: np.ndarray, mark: float) -> np.ndarray:
    """The least and the greatest value that is neither missing nor the mark."""
    others = values[np.isfinite(values) & (values != mark)]
    return np.array([float(others.min()), float(others.max())] if others.size else [np.inf, -np.inf])


def _numbers(attrs: Mapping[str, object], name: str) -> list[Any]:
    """An attribute's values, with None for those that are no numbers, such as "N/A"."""
    try:
        return [_number(value) for value in np.ravel(attrs.get(name, []))]  # type: ignore[call-overload]
    except ValueError:  # lists of several lengths
        return [None]


def _number(value: Any) -> float | np.floating | None:
    try:
        return value if isinstance(value, np.floating) else float(value)
    except (TypeError, ValueError):
        return None


def _term(attrs: Mapping[str, object], name: str, neutral: float, n_features: int) -> Term | None:
    numbers = [] if str(attrs.get(name)) in ("None", "") else _numbers(attrs, name)
    if None in numbers:
        raise InputError(f"the attribute {name} must be a number, not {attrs[name]!r}")
    if len(set(numbers)) <= 1:
        return numbers[0] if numbers and numbers[0] != neutral else None
    if len(numbers) != n_features:
        raise InputError(
            f"the attribute {name} has {len(numbers)} values for {n_features} features; "
            "correct it, or pass decode=False"
        )
    return tuple(numbers)
