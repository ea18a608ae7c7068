"""The restarts of a fit: seed, iterate, keep the best."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from daskkm import lloyd
from daskkm.balance import iteration as bounded
from daskkm.balance.steering import PriceSteering
from daskkm.engine import BaseEngine, format_size
from daskkm.engine.blocks import RowData
from daskkm.engine.rows import Collect
from daskkm.errors import InputError
from daskkm.fitting.parameters import Parameters, as_centers
from daskkm.fitting.planning import check_init_shape
from daskkm.fitting.progress import Listener, Progress
from daskkm.fitting.state import Checkpointer
from daskkm.inputs.arrays import ArraySource
from daskkm.lloyd import Run
from daskkm.passes.checks import refuse_overflow
from daskkm.passes.labelling import PreparedRows
from daskkm.passes.prepared import PreparedData
from daskkm.passes.steps import lloyd_step, score
from daskkm.protocols import Preparation
from daskkm.protocols.rows import is_sparse, stack_rows
from daskkm.seeding import Start, Steering, Streams, seed_centers

# Restarts that find the same clusters in another order differ in inertia by rounding alone.
_SAME_INERTIA = 1e-12


def prepared_data(
    engine: BaseEngine, preparation: Preparation, parameters: Parameters, name: str = "the data"
) -> PreparedData:
    omit, shift = (
        parameters.nan_policy == "omit",
        parameters.tolerance(engine.shape[1], engine.layout.sparse).shift,
    )
    return PreparedData(
        engine, preparation, parameters.n_clusters, omit=omit, needs_variance=0 < shift < math.inf, name=name
    )


def train(
    data: PreparedData, parameters: Parameters, checkpointer: Checkpointer, tell: Listener, values: RowData
) -> Run:
    """Continue from the saved state to the best run. ``values`` are the engine's, or None for a sample."""
    tolerance = parameters.tolerance(data.n_features, data.engine.layout.sparse)
    balance = parameters.balance
    iterate = lloyd.iterate if balance is None else partial(bounded.iterate, balance=balance)
    while (state := checkpointer.state).restart < parameters.n_restarts:
        run = state.run
        if run is None:
            steering = Steering() if balance is None else PriceSteering(parameters.n_clusters, balance)
            centers = _initial_centers(data, parameters, checkpointer, tell, values, steering)
            run = Run(centers, prices=steering.arrays.get("prices"))
            state = replace(state, start=None)
            # Unchecked data may yet be refused, and its checkpoint would then block the corrected data.
            if data.summary is not None:
                checkpointer.advance(replace(state, run=run), milestone=True)

        tell(Progress("iterating", state.restart, len(run.history), parameters.max_iter))
        for run in iterate(data, run, parameters.max_iter, tolerance):  # noqa: B020
            checkpointer.advance(replace(state, run=run))
            tell(Progress("iterating", state.restart, total=parameters.max_iter, **run.history[-1]))

        if parameters.n_restarts > 1 and run.score is None:
            step = lloyd_step if balance is None else bounded.BoundedStep(balance, run.prices)
            run = replace(run, score=score(data, run.centers, step))
        best = _better(state.best, replace(run, centers=np.asarray(run.centers)))
        checkpointer.advance(replace(state, restart=state.restart + 1, run=None, best=best), milestone=True)
    assert state.best is not None
    return state.best


def _better(best: Run | None, run: Run) -> Run:
    if best is None:
        return run
    assert best.score is not None
    assert run.score is not None
    return run if run.score.inertia < best.score.inertia * (1 - _SAME_INERTIA) else best


def _initial_centers(
    data: PreparedData,
    parameters: Parameters,
    checkpointer: Checkpointer,
    tell: Listener,
    values: RowData,
    steering: Steering,
) -> np.ndarray:
    init, n_clusters = parameters.init, parameters.n_clusters
    if isinstance(init, np.ndarray):
        return _adopt(init, data)

    state = checkpointer.state
    streams = Streams(state.seed, state.restart)

    def on_step(start: Start) -> None:
        checkpointer.advance(replace(state, start=start))
        tell(Progress("seeding", state.restart, start.n_chosen, n_clusters))

    tell(Progress("seeding", state.restart, state.start.n_chosen if state.start else 0, n_clusters))
    if isinstance(init, str):
        return seed_centers(data, init, streams, state.start, on_step, steering)

    data.measure()  # the user's function must not be the one to trip over a bad row
    if isinstance(values, ArraySource) and data.preparation.is_identity:
        rows = values.read(0, values.shape[0]).view()
        if isinstance(rows, np.ndarray):  # it may be the user's own array, which a fit never changes
            rows.flags.writeable = False
    elif is_sparse(values):
        from daskkm.fitting.sparse_rows import prepared_sparse_rows

        rows = prepared_sparse_rows(values, data.preparation, data.engine.block_edges)
    elif data.engine.layout.sparse:  # a sample, which only the workers can read
        rows = stack_rows(
            [block for _, (block,) in data.engine.reduce(Collect(PreparedRows(data.preparation)))]
        )
    else:
        outputs = [(data.center_dtype, (data.n_features,))]
        is_sample = values is None
        if is_sample:
            _require_room(data.engine.shape[0] * data.n_features * data.center_dtype.itemsize)
        (rows,) = data.engine.map(PreparedRows(data.preparation), outputs, now=is_sample)
    random_state = np.random.RandomState(streams.draw_seed("callable") % 2**32)
    centers = as_centers(init(rows, n_clusters, random_state=random_state))
    check_init_shape(centers, n_clusters, data.n_features)
    return _adopt(centers, data)


def _require_room(n_bytes: int) -> None:
    import psutil

    if n_bytes > psutil.virtual_memory().available // 2:
        raise InputError(
            f"a callable init gets the sample in memory, and its {format_size(n_bytes)} do not fit here; "
            "lower sample_size, or name a method as init"
        )


def _adopt(centers: np.ndarray, data: PreparedData) -> np.ndarray:
    """The user's centres as the fit holds them."""
    if centers.dtype == data.center_dtype == np.float32 and not data.preparation.unit_norm:
        return centers  # finite already, and their squares cannot overflow float64
    with np.errstate(over="ignore"):
        norms = np.sqrt(np.square(centers, dtype=np.float64).sum(axis=1, keepdims=True))
        refuse_overflow(norms.max())
        if data.preparation.unit_norm:
            if not norms.all():
                raise InputError(
                    f'row {norms.argmin()} of init is zero, which has no direction for metric "cosine"'
                )
            centers = centers / norms
        centers = centers.astype(data.center_dtype)
    if not np.isfinite(centers).all():
        raise InputError(f"init has values too large for centres of type {data.center_dtype}")
    return centers
