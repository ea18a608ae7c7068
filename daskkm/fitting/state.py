"""Where a fit stands, and how that is kept in a checkpoint."""

from __future__ import annotations

import hashlib
import itertools
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.errors import InputError
from daskkm.files.locations import Location
from daskkm.fitting.parameters import Parameters
from daskkm.inputs.dataset import Dataset
from daskkm.lloyd import Run
from daskkm.outputs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from daskkm.outputs.folder import TakenOverError
from daskkm.passes.checks import Check
from daskkm.passes.steps import Score
from daskkm.protocols import Preparation
from daskkm.protocols.rows import is_sparse

# Between iterations, checkpoints take at most this share of the time.
TIME_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class State:
    """Replaced whole, so that an interrupt at any point finds one that is consistent."""

    seed: int
    restart: int = 0
    run: Run | None = None  # of this restart, once it is seeded
    best: Run | None = None  # of the earlier restarts


def _to_checkpoint(state: State, identity: dict[str, Any], began_with: str | None) -> Checkpoint:
    values: dict[str, Any] = {"seed": state.seed, "restart": state.restart, "began_with": began_with}
    arrays = {}
    for name, run in (("run", state.run), ("best", state.best)):
        if run is not None:
            inertia = None if run.score is None else float(run.score.inertia)
            values[name] = {"history": run.history, "converged": run.converged, "inertia": inertia}
            arrays[f"{name}_centers"] = run.centers
            if run.score is not None:
                arrays[f"{name}_sizes"] = run.score.sizes
    return Checkpoint(identity, values, arrays)


def _from_checkpoint(checkpoint: Checkpoint, shape: tuple[int, int]) -> State:
    def restore(name: str) -> Run | None:
        if (values := checkpoint.state.get(name)) is None:
            return None
        centers = checkpoint.arrays[f"{name}_centers"]
        if centers.shape != shape or centers.dtype.kind != "f" or not np.isfinite(centers).all():
            raise ValueError(f"its centres are not {shape[0]} x {shape[1]} finite numbers")
        inertia = values["inertia"]
        score = None if inertia is None else Score(inertia, checkpoint.arrays[f"{name}_sizes"])
        return Run(centers, tuple(values["history"]), values["converged"], score)

    return State(
        int(checkpoint.state["seed"]), int(checkpoint.state["restart"]), restore("run"), restore("best")
    )


def identity_of(engine: BaseEngine, dataset: Dataset, parameters: Parameters) -> dict[str, Any]:
    """What must be the same for a checkpoint to be resumed. Workers and back end may differ."""
    described = parameters.to_json()
    if isinstance(parameters.init, np.ndarray):
        described["init"] += f" {hashlib.sha256(parameters.init.astype(np.float64).data).hexdigest()[:16]}"
    return {
        **described,
        "default_init": "auto",
        "shape": list(engine.shape),
        "dtype": str(engine.dtype),
        "weighted": dataset.weights is not None,
        "nodata": None if dataset.nodata is None else repr(float(dataset.nodata)),
        "fingerprint": f"{engine.fingerprint()} {_checksum_in_memory(engine, dataset):08x}",
    }


def _checksum_in_memory(engine: BaseEngine, dataset: Dataset) -> int:
    """An array has no time stamps, and the engine's fingerprint covers only some of its rows."""
    checksum = 0
    columns = dataset.values, dataset.weights
    held = [part for part in columns if part is not None and getattr(part, "in_memory", False)]
    if any(getattr(part, "on_device", False) for part in held):
        statistics = engine.reduce(Check(Preparation(dataset.nodata), omit=True))
        return zlib.crc32(statistics.mean.tobytes() + statistics.squared_deviations.tobytes())
    for part in held:
        for start, stop in itertools.pairwise(engine.block_edges.tolist()):
            rows = part.read(start, stop)
            for array in (rows.data, rows.indices, rows.indptr) if is_sparse(rows) else (rows,):
                checksum = zlib.crc32(array, checksum)
    return checksum


class Checkpointer:
    """Holds a fit's latest state and, given a file, keeps it there too."""

    def __init__(
        self, fresh: State, file: Location | None, identity: dict[str, Any], shape: tuple[int, int]
    ) -> None:
        self._file, self._identity = file, identity
        self._due = 0.0
        saved = None if file is None else read_checkpoint(file, identity)
        self.resumed = saved is not None
        # A fit of the first release that goes on under "auto" began with k-means++.
        self.began_with = None if saved is None else saved.state.get("began_with")
        try:
            self.state = fresh if saved is None else _from_checkpoint(saved, shape)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint {file} is damaged: {error}") from None
        self._saved = self.state

    def advance(self, state: State, *, milestone: bool = False) -> None:
        self.state = state
        if self._file is not None and (milestone or time.monotonic() >= self._due):
            self._save()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except TakenOverError:
            raise  # the file is now another fit's
        except BaseException:
            with suppress(OSError):  # the first failure is the one to report
                self._save()
            raise

    def _save(self) -> None:
        state = self.state
        if self._file is None or state is self._saved:
            return
        began = time.monotonic()
        write_checkpoint(self._file, _to_checkpoint(state, self._identity, self.began_with))
        self._saved = state
        self._due = began + (time.monotonic() - began) / TIME_SHARE
