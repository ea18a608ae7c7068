"""A fit from the first check to the last label."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from daskkm.engine import BaseEngine, open_engine
from daskkm.files.locations import Location, PathLike
from daskkm.fitting.labelling import locating_bad_rows, warn_of_zero_rows
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import check_fit, fit_footprints
from daskkm.fitting.progress import Listener, Progress, ignore
from daskkm.fitting.state import Checkpointer, State, identity_of
from daskkm.fitting.subsample import draw_sample
from daskkm.fitting.training import train
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import Dataset
from daskkm.lloyd import Run
from daskkm.outputs.model import Model
from daskkm.passes.base import centers_footprint
from daskkm.passes.labelling import Labelling, LabelRows, Observer, Writer
from daskkm.passes.prepared import PreparedData
from daskkm.passes.sampling import Sample
from daskkm.protocols import Preparation


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    labelling: Labelling
    seed: int
    resumed: bool


def fit(
    engine: BaseEngine,
    dataset: Dataset,
    parameters: Parameters,
    *,
    checkpoint: PathLike | None = None,
    on_progress: Listener | None = None,
    write: Writer | None = None,
    observer: Observer | None = None,
) -> Fit:
    """Fit, and score all rows against the result.

    The scoring pass hands each block's labels to ``write`` and ``observer``. The ``checkpoint`` is
    resumed from if it exists, and is left for the caller to remove.
    """
    check_fit(engine, parameters)
    tell = on_progress or ignore
    checkpointer = _checkpointer(engine, dataset, parameters, checkpoint)
    with locating_bad_rows(dataset), checkpointer.saving_on_failure():
        table, run = _find_centers(engine, dataset, parameters, checkpointer, tell)
        tell(Progress("labelling"))
        labelling = engine.reduce(LabelRows(table.check, run.centers, write, observer))
    warn_of_zero_rows(labelling.n_zero_rows)
    _warn_of_empty_clusters(labelling.sizes)

    model = Model(
        centers=run.centers.copy(),  # they may lie in a pinned buffer of the device's pool
        sizes=labelling.sizes,
        inertia=float(labelling.inertia),
        converged=run.converged,
        history=list(run.history),
        parameters=parameters.to_json() | {"seed": checkpointer.state.seed},
        weights=labelling.weights,
        inertias=labelling.inertias,
        lengths=labelling.lengths if parameters.metric == "cosine" else None,
        offset=table.preparation.offset,
        scale=table.preparation.scale,
        feature_names=None if dataset.feature_names is None else tuple(dataset.feature_names),
        feature_coords=dataset.feature_coords,
    )
    return Fit(model, labelling, checkpointer.state.seed, checkpointer.resumed)


def _checkpointer(
    engine: BaseEngine, dataset: Dataset, parameters: Parameters, checkpoint: PathLike | None
) -> Checkpointer:
    # Without a seed, NumPy's global generator gives one, as in scikit-learn.
    seed = int(np.random.randint(2**31)) if parameters.seed is None else parameters.seed
    shape = (parameters.n_clusters, engine.shape[1])
    if checkpoint is None:
        return Checkpointer(State(seed), None, {}, shape)
    return Checkpointer(State(seed), Location(checkpoint), identity_of(engine, dataset, parameters), shape)


def _find_centers(
    engine: BaseEngine, dataset: Dataset, parameters: Parameters, checkpointer: Checkpointer, tell: Listener
) -> tuple[PreparedData, Run]:
    """All rows as they are clustered, and the best run."""
    stored = _table(engine, Preparation(dataset.nodata), parameters)
    sample = None
    if (n_sampled := parameters.sample_rows(engine.shape[0])) is not None:
        tell(Progress("sampling"))
        sample = draw_sample(stored, n_sampled, checkpointer.state.seed)

    preparation = Preparation(dataset.nodata, unit_norm=parameters.metric == "cosine")
    if parameters.standardize:
        tell(Progress("checking"))
        statistics = stored.measure()
        preparation = replace(preparation, offset=statistics.mean, scale=statistics.scales)
    table = _table(engine, preparation, parameters)

    if sample is None:
        return table, train(table, parameters, checkpointer, tell, dataset.values)
    table.summary = stored.summary
    return table, _train_on_sample(sample, table, parameters, checkpointer, tell)


def _train_on_sample(
    sample: Sample, whole: PreparedData, parameters: Parameters, checkpointer: Checkpointer, tell: Listener
) -> Run:
    values = ArraySource(sample.rows)
    preparation = replace(whole.preparation, nodata=None)  # no such row was drawn
    with open_engine(
        values,
        None if (sample.weights == 1).all() else ArraySource(sample.weights),
        backend=whole.engine.backend_name,
        transient=not preparation.is_identity,
        footprints=fit_footprints(
            replace(parameters, sample_size=None),
            centers_footprint(parameters.n_clusters, values.shape[1], values.dtype),
            *values.shape,
            values.dtype,
        ),
    ) as engine:
        run = train(
            _table(engine, preparation, parameters, "the sample"), parameters, checkpointer, tell, values
        )
    return replace(run, score=None)  # that was the sample's


def _table(
    engine: BaseEngine, preparation: Preparation, parameters: Parameters, name: str = "the data"
) -> PreparedData:
    omit = parameters.nan_policy == "omit"
    return PreparedData(
        engine, preparation, parameters.n_clusters, omit=omit, needs_variance=parameters.tol > 0, name=name
    )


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
