"""Where a fit stands, and how that is kept in a checkpoint."""

from __future__ import annotations

import hashlib
import itertools
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskkm.engine import BaseEngine
from daskkm.engine.held import Held, Resident, StateLost
from daskkm.errors import ClusterError, InputError
from daskkm.files.locations import Location
from daskkm.fitting.parameters import Parameters
from daskkm.inputs.opened import Dataset
from daskkm.lloyd import Run
from daskkm.outputs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from daskkm.outputs.folder import TakenOverError
from daskkm.passes.checks import Check
from daskkm.passes.steps import Score
from daskkm.protocols import Preparation
from daskkm.protocols.rows import arrays_of_rows, is_sparse, rows_from_arrays
from daskkm.seeding import Start

# Between iterations, checkpoints take at most this share of the time.
TIME_SHARE = 0.05
BACKUP_SECONDS = 60  # without a file, so much work may be repeated if centres are lost with their worker


@dataclass(frozen=True, eq=False)
class State:
    """Replaced whole, so that an interrupt at any point finds one that is consistent."""

    seed: int
    restart: int = 0
    run: Run | None = None  # of this restart, once it is seeded
    best: Run | None = None  # of the earlier restarts
    start: Start | None = None  # of this restart, until it is seeded
    scaling: tuple[np.ndarray, np.ndarray] | None = None  # the offset and scale that standardise the rows

    @property
    def is_held(self) -> bool:
        """Whether part of it is only on the workers, or on a device."""
        parts = (
            [self.start.rows, *self.start.arrays.values()] if self.start else [self.run and self.run.centers]
        )
        return any(isinstance(each, Held | Resident) for each in parts)

    def fetched(self) -> State:
        if self.is_held and self.run:
            return replace(self, run=replace(self.run, centers=np.asarray(self.run.centers)))
        if self.is_held and self.start:
            arrays = {name: np.asarray(array) for name, array in self.start.arrays.items()}
            return replace(self, start=self.start._replace(rows=np.asarray(self.start.rows), arrays=arrays))
        return self


def _to_checkpoint(state: State, identity: dict[str, Any], began_with: str | None) -> Checkpoint:
    values: dict[str, Any] = {"seed": state.seed, "restart": state.restart, "began_with": began_with}
    arrays = {}
    for name, run in (("run", state.run), ("best", state.best)):
        if run is not None:
            inertia = None if run.score is None else float(run.score.inertia)
            values[name] = {"history": run.history, "converged": run.converged, "inertia": inertia}
            arrays[f"{name}_centers"] = run.centers
            if run.prices is not None:
                arrays[f"{name}_prices"] = run.prices
            if run.score is not None:
                arrays[f"{name}_sizes"] = run.score.sizes
    if state.start is not None:
        values["start"] = {"step": state.start.step, "n_chosen": state.start.n_chosen}
        arrays |= arrays_of_rows("start_rows", state.start.rows)
        arrays |= {f"step_{name}": array for name, array in state.start.arrays.items()}
    if state.scaling is not None:
        arrays["offset"], arrays["scale"] = state.scaling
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
        if (prices := checkpoint.arrays.get(f"{name}_prices")) is not None:
            prices = np.asarray_chkfinite(prices, np.float64).reshape(shape[0])
        return Run(centers, tuple(values["history"]), values["converged"], score, prices)

    values, arrays, start, scaling = checkpoint.state, checkpoint.arrays, None, None
    if "start" in values:
        others = {name.removeprefix("step_"): arrays[name] for name in arrays if name.startswith("step_")}
        start = Start(rows_from_arrays("start_rows", arrays), **values["start"], arrays=others)
    if "offset" in arrays:
        scaling = arrays["offset"].reshape(shape[1]), arrays["scale"].reshape(shape[1])
    return State(int(values["seed"]), int(values["restart"]), restore("run"), restore("best"), start, scaling)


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
        self,
        fresh: State,
        file: Location | None,
        identity: dict[str, Any],
        shape: tuple[int, int],
        inputs: Sequence[Location] = (),
    ) -> None:
        self._file, self._identity = file, identity
        self._due = 0.0
        saved = None if file is None else read_checkpoint(file, identity, inputs)
        self.resumed = saved is not None
        # A fit of the first release that goes on under "auto" began with k-means++.
        self.began_with = None if saved is None else saved.state.get("began_with")
        try:
            self.state = fresh if saved is None else _from_checkpoint(saved, shape)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint {file} is damaged: {error}") from None
        self._saved = self._backup = self.state
        if file is None:
            self._due = time.monotonic() + BACKUP_SECONDS

    def advance(self, state: State, *, milestone: bool = False) -> None:
        self.state = state
        if not state.is_held:
            self._backup = state
        if milestone or time.monotonic() >= self._due:
            self._save()

    @contextmanager
    def fetching_on_failure(self) -> Iterator[None]:
        """Fall back to the latest state that is here, or that can still be fetched from the workers."""
        try:
            yield
        except BaseException as error:
            if self._file is not None or isinstance(error, StateLost):
                with suppress(ClusterError):
                    self._backup = self.state.fetched()
            self.state = self._backup
            raise

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except TakenOverError:
            raise  # the file is now another fit's
        except BaseException:
            with suppress(OSError, ClusterError):  # the first failure is the one to report
                self._save()
            raise

    def _save(self) -> None:
        state, began = self.state, time.monotonic()
        if state is self._saved:
            return
        self._backup = state.fetched()
        if self._file is not None:
            write_checkpoint(self._file, _to_checkpoint(self._backup, self._identity, self.began_with))
        pause = (time.monotonic() - began) / TIME_SHARE
        self._saved, self._due = state, began + (pause if self._file else max(pause, BACKUP_SECONDS))
