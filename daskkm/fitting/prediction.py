"""Labelling by a fitted model, and what users are told of rows that get no label."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from daskkm.errors import InputError
from daskkm.fitting.parameters import require_choice
from daskkm.fitting.planning import check_features
from daskkm.fitting.progress import Listener, Progress, ignore
from daskkm.inputs.opened import Dataset
from daskkm.outputs.model import NAN_POLICIES, PRICE_ARRAYS, Model
from daskkm.passes.checks import BadRowError, Check
from daskkm.passes.labelling import Labelling, LabelRows, Observer, OpenWriter
from daskkm.passes.prices import Pricing
from daskkm.protocols import Engine, Preparation


def label(
    engine: Engine,
    dataset: Dataset,
    model: Model,
    *,
    open_writer: OpenWriter | None = None,
    observer: Observer | None = None,
    nan_policy: str | None = None,
    on_progress: Listener | None = None,
    top: int = 0,
) -> Labelling:
    """Check, label and score all rows in one read. With ``top``, the writer gets so many nearest centres."""
    if top:
        check_top("top", top, model)
    check_features(model, dataset)
    write, receipts = open_writer() if open_writer else (None, None)
    job = LabelRows(
        check_for(model, dataset, nan_policy),
        model.centers,
        write,
        observer,
        top,
        receipts,
        pricing=pricing_of(model),
    )
    (on_progress or ignore)(Progress("labelling"))
    with locating_bad_rows(dataset):
        labelling = engine.reduce(job)
    warn_of_zero_rows(labelling.n_zero_rows)
    return labelling


def pricing_of(model: Model, *, with_moves: bool = False) -> Pricing | None:
    """With the moves, the fitted rows get the labels of the fit, and other rows still go by the prices."""
    if model.prices is None:
        return None
    return Pricing(*(getattr(model, name) for name in PRICE_ARRAYS[: None if with_moves else 1]))


def check_top(name: str, count: object, model: Model) -> None:
    """Refuse a number of nearest centres that the model cannot give."""
    n_clusters = len(model.centers)
    if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= int(count) <= n_clusters:
        raise InputError(f"{name} must be a whole number from 1 to the {n_clusters} clusters, not {count!r}")


def check_for(model: Model, dataset: Dataset, nan_policy: str | None = None) -> Check:
    """How the model prepares and checks the rows of this data set."""
    nan_policy = model.nan_policy if nan_policy is None else nan_policy
    require_choice("nan_policy", nan_policy, NAN_POLICIES)
    preparation = Preparation(dataset.nodata, model.offset, model.scale, model.metric == "cosine")
    return Check(preparation, nan_policy == "omit" or dataset.omits_rows)


@contextmanager
def locating_bad_rows(dataset: Dataset) -> Iterator[None]:
    """Add the column, and the shard or the pixel, which a pass does not know, to its error."""
    try:
        yield
    except BadRowError as error:
        name = dataset.missing_in(error.position)
        cause = f"{error.cause} in {name!r}" if name else error.cause
        raise BadRowError(error.position, cause, dataset.locate(error.position)) from None


def warn_of_zero_rows(count: int, stacklevel: int = 4) -> None:
    if count:
        message = f'{count} zero row(s) have no direction for metric "cosine", and get the label -1'
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
