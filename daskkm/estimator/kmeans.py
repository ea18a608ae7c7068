"""The estimator."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from daskkm.errors import InputError
from daskkm.estimator.keywords import (
    accepts_foreign_keywords,
    check_call_keywords,
    check_foreign_keywords,
    is_foreign,
    parameters_of,
    print_progress,
)
from daskkm.estimator.labels import LABELS, KeptLabels
from daskkm.estimator.predictor import Predictor, as_table, open_rows
from daskkm.fitting import fit, label, open_engine_for
from daskkm.fitting.frames import label_frame, to_pandas, with_index
from daskkm.fitting.incremental import add_rows
from daskkm.fitting.parameters import require_choice
from daskkm.fitting.prediction import check_top, warn_of_zero_rows
from daskkm.fitting.summary import summary_table
from daskkm.inputs.opened import Dataset
from daskkm.outputs.checkpoint import remove_checkpoint
from daskkm.outputs.model import METRICS, Model, bare_model, read_model, save_model
from daskkm.passes.labelling import Distances, Labels, NearestCenters
from daskkm.passes.prices import Pricing
from daskkm.passes.steps import totals_footprint
from daskkm.protocols import OMITTED, Array, center_dtype
from daskkm.seeding import METHODS

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    from sklearn.utils import Tags

Data: TypeAlias = object
"""Whatever ``open_data`` takes."""

# Kept beside the estimators, because a prediction must not change an estimator, its copies or its pickle.
_predictors: WeakKeyDictionary[KMeans, Predictor] = WeakKeyDictionary()


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means with exact labels, for data of any size, on the current Dask cluster or in this process.

    ``X`` is a NumPy, SciPy, CuPy, pandas, Dask, Zarr or xarray object, a path or URL, or what ``open_data``
    returned. Per-row output is in memory if ``X`` is, and otherwise a lazy Dask array.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"auto", "k-means++", "hierarchical", "k-means||", "random"}, array or callable, default="auto"
        "auto" is k-means++ where that is cheap, and otherwise hierarchical.
        An array has the shape (n_clusters, n_features) and lies in the space of ``cluster_centers_``.
        A callable is called as ``init(rows, n_clusters, random_state=...)`` and returns such an array.
    n_init : int or "auto", default=1
        Runs from different starts, of which the one with the least inertia is kept. "auto" is 10 for
        "random" or a callable, and otherwise 1.
    max_iter : int, default=300
        With 0, the start gives the centres.
    tol : float or "auto", default="auto"
        "auto" ends a run when an iteration no longer pays. With a number, it ends when the centres' squared
        movements sum to at most ``tol`` times the mean feature variance, as in scikit-learn.
    random_state : int, RandomState, Generator or None, default=None
    verbose : int, default=0
        If not 0, print a line for each iteration.
    backend : {"auto", "cpu", "cuda"}, default="auto"
        "auto" takes the GPU if the workers have one.
    metric : {"euclidean", "cosine"}, default="euclidean"
        "cosine" scales rows and centres to unit length. A zero row gets the label -1, with a warning.
    nan_policy : {"raise", "omit"}, default="raise"
        For a row with NaN, infinity or the no-data value: name it in an error, or give it the label -1.
    standardize : bool, default=False
        Cluster ``(X - mean_) / scale_``, here and in ``predict``. Centres and distances are in that space.
    sample_size : int, float or None, default=None
        Fit on a uniform sample of so many rows, or of this share of them, and then label every row.
    balance : float, default=None
        With m = rows / n_clusters, every cluster gets from ⌊m / balance⌋ to ⌈m × balance⌉ rows. 1 gives equal
        sizes. ``predict`` then takes the centre with the least squared distance + ``prices_``.
    levels : sequence of int, default=None
        The falling numbers of clusters of coarser levels. ``summary()`` has each cluster's ancestors.
    checkpoint : path or URL, default=None
        A file that holds the state of an unfinished fit. ``fit`` resumes from it, and removes it when done.
    algorithm, copy_x, oversampling_factor
        Have no effect, and are there for scripts written for scikit-learn, dask-ml or cuML. Their other
        keywords are accepted too if they change nothing here; for the rest, the error says what to use.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        float32 for float16, float32 and 8- or 16-bit integers; otherwise float64.
    labels_ : int32 array of shape (n_samples,)
        Not saved or pickled with the model: ``predict`` gives them again.
    inertia_ : float
        The weighted sum of squared distances from all rows to their centres.
    cluster_sizes_ : int64 ndarray of shape (n_clusters,)
        Rows, not weight.
    n_iter_ : int
    init_method_ : str
        The start that was used.
    history_ : list of dict
        For each iteration: ``iteration``, ``inertia``, ``shift``, ``seconds`` and ``rechecked_share``.
    mean_, scale_ : ndarray of shape (n_features,), or None without ``standardize``
    prices_ : ndarray of shape (n_clusters,), or None without ``balance``
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if the input names its features.
    """

    __module__ = "daskkm"  # so that pickles hold only the public name

    @accepts_foreign_keywords
    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: str | ArrayLike | Callable[..., ArrayLike] = "auto",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | str = "auto",
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        verbose: int = 0,
        backend: str = "auto",
        metric: str = "euclidean",
        nan_policy: str = "raise",
        standardize: bool = False,
        sample_size: int | float | None = None,
        balance: float | None = None,
        levels: Sequence[int] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        algorithm: str = "lloyd",
        copy_x: bool = True,
        oversampling_factor: float = 2.0,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.backend = backend
        self.metric = metric
        self.nan_policy = nan_policy
        self.standardize = standardize
        self.sample_size = sample_size
        self.balance = balance
        self.levels = levels
        self.checkpoint = checkpoint
        self.algorithm = algorithm
        self.copy_x = copy_x
        self.oversampling_factor = oversampling_factor

    def set_params(self, **params: object) -> Self:
        """Set any keywords that the constructor takes."""
        foreign = {name: params.pop(name) for name in params.keys() - self.get_params() if is_foreign(name)}
        check_foreign_keywords(foreign, _DEFAULTS)
        return super().set_params(**params)

    def fit(self, X: Data, y: object = None, sample_weight: Data = None, **foreign: object) -> Self:
        """Find the centres. ``sample_weight`` is an array or a path, with one number for each row."""
        check_call_keywords(foreign)
        parameters = parameters_of(vars(self))
        dataset = open_rows(X).with_weights(sample_weight)
        if dataset.omits_rows:
            parameters = replace(parameters, nan_policy="omit")
        listener = print_progress if self.verbose else None
        with open_engine_for(dataset, parameters, backend=self.backend) as engine:
            kept = KeptLabels(engine, dataset)
            result = fit(
                engine,
                dataset,
                parameters,
                checkpoint=self.checkpoint,
                on_progress=listener,
                observer=kept.observer,
            )
            labels = kept.collect(result.model, result.labelling)
        self._adopt(result.model)
        self.labels_ = labels
        if self.checkpoint is not None:
            remove_checkpoint(self.checkpoint)
        return self

    def partial_fit(self, X: Data, y: object = None, sample_weight: Data = None) -> Self:
        """Label ``X`` once, and move each centre to the weighted mean of all rows it has been given so far.

        ``labels_`` are then those of ``X`` before the centres moved. On an unfitted model this is ``fit``.
        """
        if self.balance is not None or getattr(self, "prices_", None) is not None:
            raise InputError("partial_fit cannot keep the bounds of balance; use fit on all rows")
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        model = self._predictor().model
        dataset = self._open_like(model, X).with_weights(sample_weight)
        sums = totals_footprint(len(model.centers), dataset.values)
        with open_engine_for(dataset, model, backend=self.backend, labelling=sums) as engine:
            kept = KeptLabels(engine, dataset)
            moved, labelling = add_rows(engine, dataset, model, kept.observer)
            labels = kept.collect(model, labelling)
        self._adopt(moved)
        self.labels_ = labels
        return self

    def fit_predict(self, X: Data, y: object = None, sample_weight: Data = None, **foreign: object) -> Array:
        """``fit``, then ``labels_``."""
        return self.fit(X, sample_weight=sample_weight, **foreign).labels_

    def fit_transform(
        self, X: Data, y: object = None, sample_weight: Data = None, **foreign: object
    ) -> Array:
        """``fit``, then ``transform``."""
        return self.fit(X, sample_weight=sample_weight, **foreign).transform(X)

    def predict(self, X: Data, **foreign: object) -> Array:
        """The index of each row's nearest centre: the lowest in a tie, and -1 for an omitted row."""
        check_call_keywords(foreign)
        predictor = self._predictor()
        dataset = self._open_like(predictor.model, X)
        (labels,) = predictor.map(dataset, partial(Labels, pricing=predictor.pricing), LABELS, self.backend)
        _warn_of_zero_rows(predictor.model, dataset, labels)
        return dataset.shape_output(labels, "labels")

    def nearest_centers(self, X: Data, n: int = 1) -> tuple[Array, Array]:
        """``(distances, labels)`` of each row's ``n`` nearest centres, nearest first.

        Both have the shape (n_samples, n). Distances are not squared. An omitted row gets NaN and -1.
        """
        predictor = self._predictor()
        check_top("n", n, predictor.model)
        dataset = self._open_like(predictor.model, X)
        found = self._nearest(predictor, dataset, int(n))
        distances, labels = map(dataset.shape_output, found, ("distances", "labels"))
        if dataset.cube is not None:
            return distances.rename(cluster="rank"), labels.rename(cluster="rank")
        return distances, labels

    def predict_frame(self, X: Data) -> pd.DataFrame | dd.DataFrame:
        """A frame of ``id``, ``label``, ``distance`` and the columns of ``open_data(keep=...)``.

        It is a pandas frame if ``X`` is in memory, and otherwise a lazy Dask frame. Without ids, ``id`` is
        the row's number.
        """
        predictor = self._predictor()
        dataset = self._open_like(predictor.model, X)
        frame = label_frame(dataset.row_columns, *self._nearest(predictor, dataset, 1, predictor.pricing))
        return with_index(frame, dataset.index)

    def transform(self, X: Data, **foreign: object) -> Array:
        """Each row's distance, not squared, to every centre. NaN for an omitted row."""
        check_call_keywords(foreign)
        predictor = self._predictor()
        dataset = self._open_like(predictor.model, X)
        outputs = [(center_dtype(dataset.values.dtype), (len(predictor.model.centers),))]
        (distances,) = predictor.map(dataset, Distances, outputs, self.backend)
        return dataset.shape_output(distances, "distances")

    def score(self, X: Data, y: object = None, sample_weight: Data = None, **foreign: object) -> float:
        """The inertia of ``X``, negated so that higher is better."""
        check_call_keywords(foreign)
        model = self._predictor().model
        dataset = self._open_like(model, X).with_weights(sample_weight)
        with open_engine_for(dataset, model, backend=self.backend) as engine:
            return -label(engine, dataset, model).inertia

    def summary(self) -> pd.DataFrame:
        """One row for each cluster: ``label``, ``size``, ``inertia``, and the centre in the input's units.

        Up to 256 named features get a column each. Otherwise the centre is the list column ``center``.
        """
        model = self._predictor().model
        return to_pandas(summary_table(model, model.sizes, model.inertias, model.feature_names))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a path or URL, as an .npz file without pickle that ``load_model`` reads."""
        save_model(self._predictor().model, path)

    def _adopt(self, model: Model) -> None:
        _predictors.pop(self, None)
        self._fitted = model
        self.cluster_centers_ = model.centers
        self.cluster_sizes_ = model.sizes
        self.inertia_ = model.inertia
        self.n_iter_ = model.n_iter
        self.init_method_ = model.init_method
        self.history_ = model.history
        self.mean_, self.scale_ = model.offset, model.scale
        self.prices_ = model.prices
        self._n_features_out, self.n_features_in_ = model.centers.shape
        if model.feature_names is None:
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)

    def _predictor(self) -> Predictor:
        """The fitted model. As in scikit-learn, centres that were assigned or edited since take effect."""
        if not hasattr(self, "cluster_centers_"):
            check_is_fitted(self, "cluster_centers_")  # raises; it is too slow for every call
        centers = as_table(self.cluster_centers_)
        fitted = getattr(self, "_fitted", None)
        if fitted is None:
            if self.standardize:
                raise InputError("standardize needs the mean_ and scale_ of a fit, not only cluster_centers_")
            require_choice("metric", self.metric, METRICS)
            fitted = bare_model(centers, self.metric)
        predictor = _predictors.get(self)
        if predictor is None or not predictor.is_current(centers, fitted.metric, self.nan_policy):
            predictor = _predictors[self] = Predictor(fitted, centers, self.nan_policy)
        return predictor

    def _open_like(self, model: Model, X: Data) -> Dataset:
        dataset = open_rows(X, model.features)
        if (dataset.feature_names is None) == hasattr(self, "feature_names_in_"):
            has, was = (
                ("does not have valid", "with") if dataset.feature_names is None else ("has", "without")
            )
            message = f"X {has} feature names, but KMeans was fitted {was} feature names"
            warnings.warn(message, UserWarning, stacklevel=3)
        return dataset

    def _nearest(
        self, predictor: Predictor, dataset: Dataset, n: int, pricing: Pricing | None = None
    ) -> tuple[Array, Array]:
        outputs = [(center_dtype(dataset.values.dtype), (n,)), (np.dtype(np.int32), (n,))]
        distances, labels = predictor.map(
            dataset, partial(NearestCenters, n=n, pricing=pricing), outputs, self.backend, n
        )
        _warn_of_zero_rows(predictor.model, dataset, labels[:, 0], stacklevel=5)
        return distances, labels

    def __getstate__(self) -> dict[str, Any]:
        # The labels grow with the data, and lazy ones would bring their input along.
        state = {name: value for name, value in super().__getstate__().items() if name != "labels_"}
        if "_fitted" in state:
            state["_fitted"] = self._fitted.to_fields()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What a pickle lacks has its default."""
        state = _DEFAULTS | state
        if (fitted := state.get("_fitted")) is not None:
            state["_fitted"] = Model.from_fields(fitted if isinstance(fitted, dict) else vars(fitted))
            state.setdefault("init_method_", state["_fitted"].init_method)
            state.setdefault("prices_", None)
        super().__setstate__(state)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        tags.input_tags.sparse = not self.standardize
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(KMeans).parameters.items()
    if parameter.default is not parameter.empty
}


def load_model(path: str | os.PathLike[str]) -> KMeans:
    """The model that ``KMeans.save`` or ``daskkm fit`` wrote, given its file or output folder.

    It has no ``labels_``. If it began from an array or a callable, its ``init`` is its own centres.
    """
    model = read_model(path)
    saved = model.parameters | {"random_state": model.parameters.get("seed")}
    estimator = KMeans()
    estimator.set_params(**{name: saved[name] for name in estimator.get_params() if name in saved})
    if estimator.init not in list(METHODS):
        estimator.set_params(init=model.centers, n_init=1)
    estimator._adopt(model)
    return estimator


def _warn_of_zero_rows(model: Model, dataset: Dataset, labels: Array, stacklevel: int = 4) -> None:
    if model.metric == "cosine" and model.nan_policy == "raise" and dataset.in_memory:
        warn_of_zero_rows(int((labels == OMITTED).sum()), stacklevel)
