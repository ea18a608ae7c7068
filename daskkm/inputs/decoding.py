"""How stored numbers become values, by an array's attributes: no-data, valid range, scale and offset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.inputs.choice import Choice
from daskkm.inputs.messages import listed, option
from daskkm.protocols import center_dtype

# What NetCDF stores for a masked value when no _FillValue is set. Any byte counts as a value.
NETCDF_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}
NETCDF_FILLS |= {"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
VALID_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")
DECODED_RANGE = "daskkm_decoded_range"  # a reader's note of an object's valid range, known to hold for it
_PLAIN_FILL = 999  # a no-data value this far from 0 is not the result of scaling or stretching
_FLOAT32_END = float(np.finfo(np.float32).max)

Attrs = Mapping[str, Any]


@dataclass(frozen=True)
class Decoding:
    """How stored numbers become values: no-data turns to NaN, the rest to ``x * scale + offset``."""

    nodata: tuple[float, ...] = ()
    scale: float | np.floating | None = None
    offset: float | np.floating | None = None
    valid: tuple[float, float] | None = None  # stored numbers outside this range are missing

    def __repr__(self) -> str:
        """Stored fingerprints are digests of this, so a new field shows only where it is set."""
        fields = f"nodata={self.nodata!r}, scale={self.scale!r}, offset={self.offset!r}, wrap=None"
        return f"Decoding({fields}{f', valid={self.valid!r}' if self.valid else ''})"

    @classmethod
    def declared(cls, attrs: Attrs, dtype: np.dtype, nodata: float | None) -> Decoding:
        """What the attributes say. A ``nodata`` given by the user counts beside theirs."""
        attrs = {} if dtype.kind == "b" else attrs  # a mask has only inherited them
        declared = [mark for name in NODATA_ATTRIBUTES for mark in _numbers(attrs, name)]
        marks = {mark for each in (*declared, nodata) if (mark := as_stored(each, dtype)) is not None}
        if dtype.kind == "f" and dtype.itemsize >= 4:
            # Many writers declare float32's extreme with too few digits, and GDAL still matches it.
            near = [mark for mark in marks if abs(abs(mark) / _FLOAT32_END - 1) < 1e-5]
            marks |= {float(np.copysign(_FLOAT32_END, mark)) for mark in near}
        if len(ends := _numbers(attrs, "valid_range")) != 2:
            ends = [next(iter(_numbers(attrs, name)), None) for name in ("valid_min", "valid_max")]
        # As in netCDF4, a limit that the stored type cannot hold is not one for the stored numbers.
        low, high = (as_stored(end, dtype) if _fits(end, dtype) else None for end in ends)
        limits = (-np.inf if low is None else low, np.inf if high is None else high)
        valid = attrs.get(DECODED_RANGE, None if low is None and high is None else limits)
        scale, offset = _term(attrs, "scale_factor", 1), _term(attrs, "add_offset", 0)
        return cls(tuple(sorted(marks)), scale, offset, valid)

    @property
    def is_packed(self) -> bool:
        return self.scale is not None or self.offset is not None

    def dtype(self, stored: np.dtype) -> np.dtype:
        """The type of the decoded values: as in CF, packed numbers take that of their scale."""
        packing = [np.asarray(term).dtype for term in (self.scale, self.offset) if term is not None]
        return stored if self == AS_STORED else np.result_type(center_dtype(stored), *packing)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Decode, in place, values that are already of the decoded type."""
        for mark in self.nodata:
            values[values == mark] = np.nan
        if self.valid is not None:
            values[(values < self.valid[0]) | (values > self.valid[1])] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


AS_STORED = Decoding()


def _fits(number: float | None, dtype: np.dtype) -> bool:
    if number is None or dtype.kind not in "iuf":
        return False
    with np.errstate(all="ignore"):
        return np.float64(number).astype(dtype) == np.float64(number)


def share_nodata(decodings: Sequence[Decoding]) -> tuple[list[Decoding], float | None]:
    """Leave one common no-data value to the kernels, so that integer blocks stay narrow."""
    marks = decodings[0].nodata
    if len(marks) == 1 and all(each == Decoding(marks) for each in decodings):
        return [AS_STORED] * len(decodings), marks[0]
    return list(decodings), None


def as_stored(mark: float | None, dtype: np.dtype) -> float | None:
    """A no-data value as the array holds it: float32 has no -9999.9. NaN needs no declaring."""
    with np.errstate(over="ignore"):
        mark = dtype.type(mark) if mark is not None and dtype.kind == "f" else mark
    return None if mark is None or not np.isfinite(float(mark)) else float(mark)


def common_mark(mark: float | None, stored: Iterable[np.dtype], dtype: np.dtype) -> float | None:
    """``as_stored`` for rows that are joined from parts of several types."""
    floats = {dtype, *(each for each in stored if each.kind == "f")}
    if len({as_stored(mark, each) for each in floats}) > 1:
        found = listed(sorted(map(str, floats)))
        raise InputError(
            f"nodata={mark} is another number in {found}; store one type, or replace it with NaN"
        )
    return as_stored(mark, dtype)


def check_attributes(attrs: Attrs, dtype: np.dtype, subject: str, choice: Choice, is_object: bool) -> None:
    """Arithmetic in xarray keeps attributes, so those of an object apply only where they cannot be stale."""
    attrs = {} if choice.decode is False else attrs
    if (dtype.kind, str(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
        raise InputError(f"{subject} has _Unsigned, which is not applied; pass xarray.open_dataset of it")
    # rioxarray's scales and offsets describe all the bands of a file, whichever of them are left.
    of_file = ["scales", "offsets"] if is_object or {"scale_factor", "add_offset"} & attrs.keys() else []
    for name in ("scale_factor", "add_offset", "nodatavals", *of_file):
        if len(set(map(str, _numbers(attrs, name)))) > 1:
            raise InputError(
                f"{subject} has other {name} for each band; apply them, as rioxarray's mask_and_scale=True "
                f"does, or take the values as they are with {option('decode', False)}"
            )
    decoding = Decoding.declared(attrs, dtype, None)
    marks = sorted({*decoding.nodata} - {as_stored(choice.nodata, dtype)}) if dtype.kind == "f" else []
    stale = [f"the no-data value {mark:g}" for mark in marks if abs(mark) < _PLAIN_FILL]
    stale += ["a scale_factor or add_offset"] * decoding.is_packed
    stale += ["a valid range"] * bool(decoding.valid and DECODED_RANGE not in attrs)
    if stale and is_object and choice.decode is None:
        raise InputError(
            f"{subject} has {stale[0]}, which may describe numbers that it no longer holds; pass "
            "open_data(..., decode=True) to apply its attributes, or decode=False to take it as it is"
        )


def check_group_attributes(attrs: Attrs, decodings: Sequence[Decoding], subject: str) -> None:
    """``to_dataset("band")`` moves an array's attributes to the Dataset, where they describe no variable."""
    neutral: dict[str, int | None] = {}
    if not any(each.nodata for each in decodings):
        neutral |= dict.fromkeys(("_FillValue", "missing_value", "nodata"))
    if not any(each.is_packed for each in decodings):
        neutral |= {"scale_factor": 1, "scales": 1, "add_offset": 0, "offsets": 0}
    for name, plain in neutral.items():
        if any(each not in (None, plain) and np.isfinite(each) for each in _numbers(attrs, name)):
            raise InputError(
                f"{subject} as a whole has {name!r}, which its arrays lack; give them this attribute, "
                f"or pass {option('nodata')}, or {option('decode', False)} if the values are right"
            )


def _numbers(attrs: Attrs, name: str) -> list[Any]:
    """An attribute's values. One that holds anything else, such as "N/A", gives None."""
    with suppress(TypeError, ValueError):
        return [
            each if isinstance(each, np.floating) else float(each) for each in np.ravel(attrs.get(name, []))
        ]
    return [None]


def _term(attrs: Attrs, name: str, neutral: float) -> float | np.floating | None:
    numbers = set() if str(attrs.get(name)) in ("None", "") else set(_numbers(attrs, name))
    if None in numbers or len(numbers) > 1:
        raise InputError(f"the attribute {name} must be one number, not {attrs[name]!r}")
    return next(iter(numbers - {neutral}), None)
