"""A block as a series of small pieces of prepared float32 or float64 rows, which is all that kernels read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import kernel, read_only
from daskkm.protocols import Preparation, Rows, center_dtype
from daskkm.protocols.stopping import check_stop

MOST_PIECE_ROWS = 2**15
PIECE_BYTES = 2**21  # of rows that have to be converted
PANEL_ROWS = 64  # a scan takes so many rows at a time, or a divisor of it
INTERLEAVED = 4  # rows whose norms are summed together, because each sum must keep to feature order

_ONES = read_only(np.ones(MOST_PIECE_ROWS))


class Piece(NamedTuple):
    """Valid until the next piece is made."""

    span: slice
    values: np.ndarray
    weights: np.ndarray


@kernel
def _widen_halves(bits: Any, out: Any) -> None:
    """Numba has no float16, and NumPy converts it one value at a time."""
    for index in range(len(bits)):
        sign, magnitude = np.uint32(bits[index] & 0x8000), np.uint32(bits[index] & 0x7FFF)
        subnormal = np.float32(np.float32(np.int32(magnitude)) * np.float32(2.0**-24)).view(np.uint32)
        rebias = np.uint32(0x70000000 if magnitude >= 0x7C00 else 0x38000000)
        out[index] = (sign << 16) | (
            subnormal if magnitude < 0x400 else np.uint32((magnitude << 13) + rebias)
        )


@kernel
def _prepare(rows: Any, nodata: float, offset: Any, scale: Any, unit_norm: bool, wide: Any) -> None:
    n_rows, n_features = rows.shape
    for first in range(0, n_rows, INTERLEAVED):
        count = min(INTERLEAVED, n_rows - first)
        for lane in range(count):
            row, n_missing = np.uintp(first + lane), 0
            for feature in range(n_features):
                wide[lane, feature] = rows[row, feature]
                n_missing += rows[row, feature] == nodata
            for feature in range(len(offset)):
                wide[lane, feature] = (wide[lane, feature] - offset[feature]) / scale[feature]
            for feature in range(n_features if n_missing else 0):
                wide[lane, feature] = np.nan
        if unit_norm:
            a = b = c = d = 0.0
            for feature in range(n_features):
                a, b = a + wide[0, feature] * wide[0, feature], b + wide[1, feature] * wide[1, feature]
                c, d = c + wide[2, feature] * wide[2, feature], d + wide[3, feature] * wide[3, feature]
            for lane in range(count):
                norm = math.sqrt((a, b, c, d)[lane])
                for feature in range(n_features):
                    wide[lane, feature] /= norm
        for lane in range(count):
            for feature in range(n_features):
                rows[np.uintp(first + lane), feature] = wide[lane, feature]


def prepare(stored: np.ndarray, preparation: Preparation, out: np.ndarray) -> np.ndarray:
    """Fill and return ``out``, which has the rows' ``center_dtype``."""
    if stored.dtype == np.float16:
        _widen_halves(read_only(stored).view(np.uint16).ravel(), out.view(np.uint32).ravel())
    else:
        np.copyto(out, stored, casting="unsafe")
    if not preparation.is_identity:
        offset, scale = (
            read_only(np.empty(0) if values is None else values, np.float64)
            for values in (preparation.offset, preparation.scale)
        )
        nodata = np.nan if preparation.nodata is None else float(preparation.nodata)
        _prepare(
            out, nodata, offset, scale, bool(preparation.unit_norm), np.zeros((INTERLEAVED, out.shape[1]))
        )
    return out


def pieces(
    rows: Rows, dtype: np.dtype, most_rows: int = MOST_PIECE_ROWS, piece_bytes: int = PIECE_BYTES
) -> Iterator[Piece]:
    """In order. Rows that are stored as ``dtype`` and need no preparation are not copied."""
    stored, (n_rows, n_features) = rows.values, rows.values.shape
    as_stored = stored.dtype == dtype and rows.preparation.is_identity and stored.flags.aligned
    step = min(most_rows, MOST_PIECE_ROWS)
    if not as_stored:
        prepared_dtype = center_dtype(stored.dtype)
        step = min(step, max(1, piece_bytes // (n_features * prepared_dtype.itemsize)))
        step = step // PANEL_ROWS * PANEL_ROWS or step
        buffer = np.empty((min(step, n_rows), n_features), prepared_dtype)
    for start in range(0, n_rows, step):
        check_stop()
        span = slice(start, min(start + step, n_rows))
        values = stored[span]
        if not as_stored:
            values = prepare(values, rows.preparation, buffer[: len(values)])
        weights = _ONES[: len(values)] if rows.weights is None else read_only(rows.weights[span], np.float64)
        yield Piece(span, read_only(values, dtype), weights)


def gather(rows: Rows, offsets: np.ndarray) -> np.ndarray:
    stored = np.asarray(rows.values).take(offsets, axis=0)
    dtype = center_dtype(stored.dtype)
    return prepare(
        stored, rows.preparation, stored if stored.dtype == dtype else np.empty(stored.shape, dtype)
    )
