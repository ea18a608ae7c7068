"""A fit from the first check to the last label, and labelling by a fitted model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from daskkm.engine import BaseEngine, open_engine
from daskkm.fitting.parameters import Parameters, require_choice
from daskkm.fitting.planning import check_features, check_fit, reserve_bytes
from daskkm.fitting.progress import Listener, Progress, ignore
from daskkm.fitting.state import Keeper, State, identity_of
from daskkm.fitting.subsample import draw_sample
from daskkm.fitting.training import train
from daskkm.passes.checks import Check
from daskkm.passes.labelling import Labelling, LabelRows, Observer, Writer
from daskkm.passes.sampling import Sample
from daskkm.passes.steps import score
from daskkm.passes.table import Table
from daskkm.protocols import Preparation
from daskkm.storage import ArraySource, Dataset, Location
from daskkm.storage.location import PathLike
from daskkm.storage.model import NAN_POLICIES, Model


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
    keeper = _keeper(engine, dataset, parameters, checkpoint)
    n_rows = engine.shape[0]

    stored = _table(engine, Preparation(dataset.nodata), parameters)
    sample = None
    if (n_sampled := parameters.sample_rows(n_rows)) is not None:
        tell(Progress("sampling"))
        sample = draw_sample(stored, n_sampled, keeper.state.seed)
    preparation = Preparation(dataset.nodata, unit_norm=parameters.metric == "cosine")
    if parameters.standardize:
        tell(Progress("checking"))
        statistics = stored.measure()
        preparation = replace(preparation, offset=statistics.mean, scale=statistics.scales)
    table = _table(engine, preparation, parameters)

    with keeper.saving_on_failure():
        if sample is None:
            rows = dataset.values.read(0, n_rows) if isinstance(dataset.values, ArraySource) else None
            run = train(table, parameters, keeper, tell, rows)
        else:
            with _sample_table(sample, table, parameters, engine.backend_name) as sampled:
                run = train(sampled, parameters, keeper, tell, sample.rows)
            run, table.census = replace(run, score=None), stored.census

    tell(Progress("labelling"))
    if write is None and observer is None:  # nobody wants the labels, so they stay where they are computed
        final = run.score if run.score is not None and table.census is not None else score(table, run.centers)
        assert table.census is not None
        n_labelled = int(final.sizes.sum())
        labelling = Labelling(
            final.inertia, final.sizes, n_rows - n_labelled, table.census.n_finite - n_labelled, []
        )
    else:
        labelling = engine.reduce(LabelRows(table.check, run.centers, write, observer))
    warn_of_zero_rows(labelling.n_zero_rows)
    _warn_of_empty_clusters(labelling.sizes)

    model = Model(
        centers=run.centers,
        sizes=labelling.sizes,
        inertia=float(labelling.inertia),
        converged=run.converged,
        history=list(run.history),
        parameters=parameters.to_json() | {"seed": keeper.state.seed},
        offset=preparation.offset,
        scale=preparation.scale,
        feature_names=None if dataset.feature_names is None else tuple(dataset.feature_names),
    )
    return Fit(model, labelling, keeper.state.seed, keeper.resumed)


def label(
    engine: BaseEngine,
    dataset: Dataset,
    model: Model,
    *,
    write: Writer | None = None,
    observer: Observer | None = None,
    nan_policy: str | None = None,
    on_progress: Listener | None = None,
) -> Labelling:
    """Check, label and score all rows in one read."""
    check_features(model, engine.shape[1], dataset.feature_names)
    (on_progress or ignore)(Progress("labelling"))
    labelling = engine.reduce(
        LabelRows(check_for(model, dataset, nan_policy), model.centers, write, observer)
    )
    warn_of_zero_rows(labelling.n_zero_rows)
    return labelling


def check_for(model: Model, dataset: Dataset, nan_policy: str | None = None) -> Check:
    """How the model prepares and checks the rows of this data set."""
    nan_policy = model.nan_policy if nan_policy is None else nan_policy
    require_choice("nan_policy", nan_policy, NAN_POLICIES)
    preparation = Preparation(dataset.nodata, model.offset, model.scale, model.metric == "cosine")
    return Check(preparation, nan_policy == "omit")


def warn_of_zero_rows(count: int) -> None:
    if count:
        message = f'{count} zero row(s) have no direction for metric "cosine", and get the label -1'
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _warn_of_empty_clusters(sizes: np.ndarray) -> None:
    if not sizes.all():
        from sklearn.exceptions import (
            ConvergenceWarning,
        )  # slow to import, and the command line needs no more

        message = (
            f"Number of distinct clusters ({np.count_nonzero(sizes)}) is smaller than n_clusters "
            f"({len(sizes)}): the data may have too few distinct rows"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def _table(
    engine: BaseEngine, preparation: Preparation, parameters: Parameters, name: str = "the data"
) -> Table:
    omit, needs_variance = parameters.nan_policy == "omit", parameters.tol > 0
    return Table(
        engine, preparation, parameters.n_clusters, omit=omit, needs_variance=needs_variance, name=name
    )


@contextmanager
def _sample_table(sample: Sample, whole: Table, parameters: Parameters, backend: str) -> Iterator[Table]:
    preparation = replace(whole.preparation, nodata=None)  # no such row was drawn
    weights = None if (sample.weights == 1).all() else ArraySource(sample.weights[:, None])
    with open_engine(
        ArraySource(sample.rows),
        weights,
        backend=backend,
        n_clusters=parameters.n_clusters,
        transient=not preparation.is_identity,
        reserve_bytes=reserve_bytes(
            replace(parameters, sample_size=None), len(sample), whole.n_features, sample.rows.dtype
        ),
    ) as engine:
        yield _table(engine, preparation, parameters, "the sample")


def _keeper(
    engine: BaseEngine, dataset: Dataset, parameters: Parameters, checkpoint: PathLike | None
) -> Keeper:
    # Without a seed, NumPy's global generator gives one, as in scikit-learn.
    seed = int(np.random.randint(2**31)) if parameters.seed is None else parameters.seed
    shape = (parameters.n_clusters, engine.shape[1])
    if checkpoint is None:
        return Keeper(State(seed), None, {}, shape)
    return Keeper(State(seed), Location(checkpoint), identity_of(engine, dataset, parameters), shape)
