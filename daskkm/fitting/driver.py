"""A fit from the first check to the last label."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from daskkm.balance.assignment import assign_within_bounds
from daskkm.balance.bounds import Bounds
from daskkm.balance.rounds import Placed
from daskkm.engine import BaseEngine
from daskkm.engine.held import StateLost
from daskkm.files.locations import Location, PathLike
from daskkm.fitting.incremental import warn_of_input_units
from daskkm.fitting.levels import find_ancestors
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import check_fit
from daskkm.fitting.prediction import locating_bad_rows, warn_of_zero_rows
from daskkm.fitting.progress import Listener, Progress, ignore
from daskkm.fitting.state import Checkpointer, State, identity_of
from daskkm.fitting.subsample import draw_sample
from daskkm.fitting.training import prepared_data, train
from daskkm.inputs.opened import Dataset
from daskkm.lloyd import Run
from daskkm.outputs.model import PRICE_ARRAYS, Model
from daskkm.passes.checks import Statistics
from daskkm.passes.final import label_all
from daskkm.passes.labelling import Labelling, Observer, OpenWriter
from daskkm.passes.prepared import PreparedData
from daskkm.protocols import Preparation

MAX_LOSSES = 6  # of a sample or of centres, with their workers, while the fit makes no progress


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    labelling: Labelling
    seed: int
    resumed: bool
    balance: dict[str, float] | None = None  # how the labels keep bounds on the sizes, and at what cost


def fit(
    engine: BaseEngine,
    dataset: Dataset,
    parameters: Parameters,
    *,
    checkpoint: PathLike | None = None,
    on_progress: Listener | None = None,
    open_writer: OpenWriter | None = None,
    observer: Observer | None = None,
    sample: BaseEngine | None = None,
    statistics: Statistics | None = None,
) -> Fit:
    """Fit, and score all rows against the result.

    The scoring pass hands each block's labels to the writer and the ``observer``. The ``checkpoint`` is
    resumed from if it exists, and is left for the caller to remove. Fits that share a ``sample`` get it from
    ``open_sample``, and may be given the ``statistics`` of the stored rows, so that they are not read again.
    """
    check_fit(engine, parameters)
    tell = on_progress or ignore
    checkpointer = _checkpointer(engine, dataset, parameters, checkpoint)
    with locating_bad_rows(dataset), checkpointer.saving_on_failure():
        stored = prepared_data(engine, Preparation(dataset.nodata), parameters)
        stored.statistics = statistics
        data, run = _find_centers(stored, dataset, parameters, checkpointer, tell, sample)
        placed = None
        if parameters.balance is not None:
            tell(Progress("balancing"))
            placed = assign_within_bounds(data, run.centers, run.prices, parameters.balance, final=True)
        tell(Progress("labelling"))
        labelling = label_all(data, run.centers, open_writer, observer, placed.pricing if placed else None)
    warn_of_zero_rows(labelling.n_zero_rows)
    if run.converged or parameters.max_iter >= Parameters.max_iter:  # whoever caps a fit expects a rough one
        _warn_of_empty_clusters(labelling.sizes)

    init_method = checkpointer.began_with or parameters.init_method(engine.shape[1], engine.layout.sparse)
    seed, levels = checkpointer.state.seed, parameters.levels
    model = Model(
        centers=run.centers.copy(),  # they may lie in a pinned buffer of the device's pool
        sizes=labelling.sizes,
        inertia=float(labelling.inertia),
        converged=run.converged,
        history=list(run.history),
        parameters=parameters.to_json() | {"seed": seed, "init_method": init_method},
        weights=labelling.weights,
        inertias=labelling.inertias,
        lengths=labelling.lengths if parameters.metric == "cosine" else None,
        offset=data.preparation.offset,
        scale=data.preparation.scale,
        feature_names=None if dataset.feature_names is None else tuple(dataset.feature_names),
        feature_coords=dataset.feature_coords,
        choice=dataset.choice,
        ancestors=find_ancestors(run.centers, levels, parameters.metric, seed) if levels else None,
    )
    if placed is None or parameters.balance is None:
        return Fit(model, labelling, seed, checkpointer.resumed)
    model = replace(model, **{name: getattr(placed.pricing, name) for name in PRICE_ARRAYS})
    return Fit(
        model, labelling, seed, checkpointer.resumed, _describe_balance(labelling, placed, parameters.balance)
    )


def _describe_balance(labelling: Labelling, placed: Placed, balance: float) -> dict[str, float]:
    sizes, cost = labelling.sizes, labelling.unweighted_inertia
    lower, upper = Bounds.of(int(sizes.sum()), len(sizes), balance)
    return {
        "lower_bound": lower,
        "upper_bound": upper,
        "smallest": int(sizes.min()),
        "largest": int(sizes.max()),
        "displaced_share": labelling.n_displaced / int(sizes.sum()),
        "gap": float(np.clip(1 - placed.least_cost / cost, 0, 1)) if cost else 0.0,
    }


def _checkpointer(
    engine: BaseEngine, dataset: Dataset, parameters: Parameters, checkpoint: PathLike | None
) -> Checkpointer:
    # Without a seed, NumPy's global generator gives one, as in scikit-learn.
    seed = int(np.random.randint(2**31)) if parameters.seed is None else parameters.seed
    shape = (parameters.n_clusters, engine.shape[1])
    if checkpoint is None:
        return Checkpointer(State(seed), None, {}, shape)
    return Checkpointer(
        State(seed), Location(checkpoint), identity_of(engine, dataset, parameters), shape, dataset.locations
    )


def open_sample(
    engine: BaseEngine, dataset: Dataset, parameters: Parameters, seed: int
) -> tuple[BaseEngine, Statistics]:
    """The sample's engine, which raises ``StateLost`` if a worker dies, and all rows' statistics."""
    stored = prepared_data(engine, Preparation(dataset.nodata), parameters)
    with locating_bad_rows(dataset):
        return _open_sample(stored, parameters, seed), stored.measure()


def _open_sample(stored: PreparedData, parameters: Parameters, seed: int) -> BaseEngine:
    n_rows = stored.engine.shape[0]
    return stored.engine.open_subset(*draw_sample(stored, parameters.sample_rows(n_rows) or n_rows, seed))


def _find_centers(
    stored: PreparedData,
    dataset: Dataset,
    parameters: Parameters,
    checkpointer: Checkpointer,
    tell: Listener,
    sample: BaseEngine | None,
) -> tuple[PreparedData, Run]:
    """All rows as they are clustered, and the best run."""
    engine = stored.engine

    def prepared() -> PreparedData:
        preparation = Preparation(dataset.nodata, unit_norm=parameters.metric == "cosine")
        if parameters.standardize:
            if checkpointer.state.scaling is None:
                tell(Progress("checking"))
                statistics = stored.measure()
                checkpointer.advance(
                    replace(checkpointer.state, scaling=(statistics.mean, statistics.scales))
                )
            offset, scale = checkpointer.state.scaling or (None, None)
            preparation = replace(preparation, offset=offset, scale=scale)
            warn_of_input_units(parameters.init, preparation)
        return prepared_data(engine, preparation, parameters)

    def train_on(sample: BaseEngine | None) -> tuple[PreparedData, Run]:
        data = trained = prepared()
        if sample is not None:  # it has no row with the no-data value
            trained = prepared_data(sample, replace(data.preparation, nodata=None), parameters, "the sample")
        with checkpointer.fetching_on_failure():  # while a sample's engine still holds its centres
            run = train(trained, parameters, checkpointer, tell, dataset.values if sample is None else None)
        data.summary = data.summary or stored.summary
        return data, run

    if sample is not None:  # whoever drew it draws it again after a loss
        return train_on(sample)
    losses: Counter[tuple[int, ...]] = Counter()
    while True:
        try:
            is_trained = checkpointer.state.restart == parameters.n_restarts
            if is_trained or parameters.sample_rows(engine.shape[0]) is None:
                return train_on(None)
            tell(Progress("sampling"))
            with _open_sample(stored, parameters, checkpointer.state.seed) as sample:
                return train_on(sample)
        except StateLost:  # the same rows are drawn again, so the fit continues with the same bits
            state = checkpointer.state
            reached = (
                state.restart,
                state.start.step if state.start else -1,
                len(state.run.history) if state.run else -1,
            )
            losses[reached] += 1
            if losses[reached] == MAX_LOSSES:
                raise


def _warn_of_empty_clusters(sizes: np.ndarray) -> None:
    if sizes.all():
        return
    # Slow to import, and the command line needs nothing else of it.
    from sklearn.exceptions import ConvergenceWarning

    message = (
        f"Number of distinct clusters ({np.count_nonzero(sizes)}) is smaller than n_clusters "
        f"({len(sizes)}): the data may have too few distinct rows"
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
