"""Reading with retries and checks: of weights as they arrive, and of a store against its fingerprint."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from daskkm.engine.blocks import RowData
from daskkm.errors import InputError, StoreError
from daskkm.files.failures import with_retries
from daskkm.protocols import Array, Source

_CHECK_SHARE = 0.02  # of the time, at most, goes to checks that are not due after a read


def checked_weights(column: Array, start: int) -> Array:
    """One block's weights, on the host or the device, as a float64 vector."""
    weights = column.reshape(-1).astype(np.float64, copy=False)
    if not (float(weights.min()) >= 0 and float(weights.max()) < np.inf):
        offset = int(((weights >= 0) & (weights < np.inf)).argmin())
        raise InputError(
            "sample weights must be finite and not negative, "
            f"but row {start + offset} has the weight {float(weights[offset]):g}"
        )
    return weights


def read_rows(column: RowData, start: int, stop: int) -> Array:
    return with_retries(lambda: column.read(start, stop))


class Guard:
    """Notices stores that change or vanish. Readers cannot: they return fill values or a mixture."""

    def __init__(self, sources: Sequence[Source], expected: Sequence[str] | None = None) -> None:
        self._sources = sources
        self._next_check = 0.0
        self.expected = self._fingerprints() if expected is None else list(expected)

    def _fingerprints(self) -> list[str]:
        began = time.monotonic()
        fingerprints = [with_retries(source.fingerprint) for source in self._sources]
        self._next_check = began + (time.monotonic() - began) / _CHECK_SHARE
        return fingerprints

    def check(self, now: bool = True) -> None:
        """Without ``now``, only if the last check is old for what it cost."""
        due = self._sources and (now or time.monotonic() > self._next_check)
        if due and self._fingerprints() != self.expected:
            raise StoreError("the input store has changed since it was opened")
