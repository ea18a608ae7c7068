"""How stored numbers become values, by an array's attributes: no-data, valid range, scale and offset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.messages import listed, option
from daskkm.protocols import center_dtype

# What NetCDF stores for a masked value when no _FillValue is set. Any byte counts as a value.
NETCDF_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}
NETCDF_FILLS |= {"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
VALID_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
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
    valid: tuple[float, float] | None = None  # stored numbers outside this range are missing

    def __repr__(self) -> str:
        """Stored fingerprints are digests of this, so a new field shows only where it is set."""
        fields = f"nodata={self.nodata!r}, scale={self.scale!r}, offset={self.offset!r}, wrap={self.wrap!r}"
        return f"Decoding({fields}{f', valid={self.valid!r}' if self.valid else ''})"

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
        ends_of_range = _numbers(attrs, "valid_range")
        if len(ends_of_range) != 2:
            ends_of_range = [next(iter(_numbers(attrs, name)), None) for name in ("valid_min", "valid_max")]
        # As in netCDF4, a limit that the stored type cannot hold is not one for the stored numbers.
        low, high = (stored(end) if _fits(end, dtype) else None for end in ends_of_range)
        valid = (-np.inf if low is None else low, np.inf if high is None else high)
        return cls((*shared, *own), scale, offset, wrap, None if low is None and high is None else valid)

    @property
    def is_packed(self) -> bool:
        return any(term is not None for term in (self.scale, self.offset, self.wrap))

    def dtype(self, stored: np.dtype) -> np.dtype:
        """The type of the decoded values: as in CF, packed numbers take that of their scale."""
        if self == Decoding():
            return stored
        packing = [np.asarray(term).dtype for term in (self.scale, self.offset) if term is not None]
        return np.result_type(center_dtype(stored), *packing)

    def means_missing(self, stored: float) -> bool:
        """Whether this stored number becomes NaN in every feature."""
        shared = tuple(mark for mark in self.nodata if not isinstance(mark, tuple))
        return bool(
            np.isnan(Decoding(shared, None, None, self.wrap, self.valid).apply(np.full(1, stored))[0])
        )

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Decode, in place, values that are already of the decoded type."""
        if self.wrap:
            np.add(values, self.wrap, out=values, where=_wraps(values, self.wrap))
        for mark in self.nodata:
            values[values == mark] = np.nan
        if self.valid is not None:
            values[(values < self.valid[0]) | (values > self.valid[1])] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def _fits(number: float | None, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return (
            number is not None
            and dtype.kind in "iuf"
            and np.float64(number).astype(dtype) == np.float64(number)
        )


def _wraps(values: float | np.ndarray, wrap: float) -> bool | np.ndarray:
    return values < 0 if wrap > 0 else values >= -wrap / 2


def _is_near_end(mark: float) -> bool:
    return abs(abs(mark) / _FLOAT32_END - 1) < 1e-5


def share_nodata(decodings: Sequence[Decoding]) -> tuple[list[Decoding], float | None]:
    """Leave one common no-data value to the kernels, so that integer blocks stay narrow."""
    first = decodings[0]
    is_shared = all(each == first and not each.is_packed and not each.valid for each in decodings)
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


def decoding_of(
    attrs: Mapping[str, object],
    dtype: np.dtype,
    subject: str,
    decode: bool | None,
    is_object: bool,
    nodata: float | None = None,
    n_features: int = 1,
) -> Decoding:
    """Arithmetic in xarray keeps attributes, so those of an object apply only where they cannot be stale."""
    attrs = {} if decode is False else attrs
    # rioxarray's, which describe all the bands of a file, whichever of them are left.
    if {"scale_factor", "add_offset"} & attrs.keys() or is_object:
        for name in ("scales", "offsets"):
            if len(set(_numbers(attrs, name))) > 1:
                raise InputError(
                    f"{subject} has other {name} for each band of a file; open that file with "
                    f"mask_and_scale=True, or take the values as they are with {option('decode', False)}"
                )
    decoding = Decoding.declared(attrs, dtype, nodata, n_features)
    if is_object and decode is None:
        marks = [
            mark
            for each in decoding.nodata
            for mark in np.ravel(np.array(each))
            if mark != as_stored(nodata, dtype)
        ]
        doubtful = [mark for mark in marks if dtype.kind == "f" and abs(mark) < _PLAIN_FILL]
        if decoding.is_packed or doubtful:
            found = (
                f"the no-data value {doubtful[0]:g}"
                if doubtful
                else "a scale_factor, add_offset or _Unsigned"
            )
            raise InputError(
                f"{subject} has {found}, which may describe numbers that it no longer holds; pass "
                "open_data(..., decode=True) to apply its attributes, or decode=False to take it as it is"
            )
    return decoding


def check_group_attributes(attrs: Mapping[str, object], decodings: Sequence[Decoding], subject: str) -> None:
    """``to_dataset("band")`` moves an array's attributes to the Dataset, where they describe no variable."""
    neutral: dict[str, int | None] = {}
    if not any(each.nodata for each in decodings):
        neutral |= dict.fromkeys(NODATA_ATTRIBUTES)
    if not any(each.is_packed for each in decodings):
        neutral |= {"scale_factor": 1, "scales": 1, "add_offset": 0, "offsets": 0}
    found = [
        name
        for name, plain in neutral.items()
        if any(each not in (None, plain) and np.isfinite(each) for each in _numbers(attrs, name))
    ]
    if found:
        raise InputError(
            f"{subject} as a whole has {listed(found)}, which its arrays lack; give them these attributes, "
            f"or pass {option('nodata')}, or {option('decode', False)} if the values are right"
        )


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
