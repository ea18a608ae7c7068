"""The scikit-learn face."""

from __future__ import annotations

import copy
import os
import warnings
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from daskkm.engine import current_client
from daskkm.errors import InputError
from daskkm.fitting import Parameters, Progress, fit, label, open_engine_for
from daskkm.fitting.labelling import check_for, locating_bad_rows, warn_of_zero_rows
from daskkm.inputs.dataset import Dataset, open_data
from daskkm.outputs.checkpoint import remove_checkpoint
from daskkm.outputs.model import Model, read_model, save_model
from daskkm.passes.labelling import Distances, Labels, fill_labels, keep_labels
from daskkm.protocols import OMITTED, center_dtype
from daskkm.seeding import METHODS

_LABELS = [(np.dtype(np.int32), ())]


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means with exact labels, for data of any size, on the current Dask cluster or in this process.

    ``X`` is a NumPy, CuPy, pandas, Dask, Zarr or xarray object, a path or URL, or what ``open_data``
    returned. Per-row output is in memory if ``X`` is, and otherwise a lazy Dask array.

    Parameters
    ----------
    n_clusters : int, default=8
    init : {"k-means++", "k-means||", "random"}, array or callable, default="k-means++"
        An array has the shape (n_clusters, n_features) and lies in the space of ``cluster_centers_``.
        A callable is called as ``init(rows, n_clusters, random_state=...)`` and returns such an array.
    n_init : int or "auto", default=1
        Runs from different starts, of which the one with the least inertia is kept. "auto" is 10 for
        "random" or a callable, and otherwise 1.
    max_iter : int, default=300
    tol : float, default=1e-4
        A run ends when the centres' squared movements sum to at most ``tol`` times the mean feature variance.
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
    checkpoint : path or URL, default=None
        A file that holds the state of an unfinished fit. ``fit`` resumes from it, and removes it when done.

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
    history_ : list of dict
        For each iteration: ``iteration``, ``inertia``, ``shift``, ``seconds`` and ``rechecked_share``.
    mean_, scale_ : ndarray of shape (n_features,), or None without ``standardize``
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if the input names its features.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        verbose: int = 0,
        backend: str = "auto",
        metric: str = "euclidean",
        nan_policy: str = "raise",
        standardize: bool = False,
        sample_size: int | float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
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
        self.checkpoint = checkpoint

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres. ``sample_weight`` is an array or a path, with one number for each row."""
        parameters = self._parameters()
        dataset = _open(X).with_weights(sample_weight)
        listener = _print_progress if self.verbose else None
        with open_engine_for(dataset, parameters, backend=self.backend) as engine:
            run = partial(fit, engine, dataset, parameters, checkpoint=self.checkpoint, on_progress=listener)
            if not dataset.in_memory or dataset.on_device:
                model = run().model
                (labels,) = engine.map(
                    Labels(check_for(model, dataset), model.centers, checked=True), _LABELS
                )
            elif current_client() is None:
                labels = np.empty(engine.shape[0], np.int32)
                model = run(observer=partial(fill_labels, labels)).model
            else:
                result = run(observer=keep_labels)
                model, labels = result.model, np.concatenate(result.labelling.observed)
        self._adopt(model)
        self.labels_ = dataset.shape_output(labels, "labels")
        if self.checkpoint is not None:
            remove_checkpoint(self.checkpoint)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """``fit``, then ``labels_``."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """``fit``, then ``transform``."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre: the lowest in a tie, and -1 for an omitted row."""
        model, dataset = self._model(), self._open_like_fitted(X)
        row_map = Labels(check_for(model, dataset), model.centers)
        with open_engine_for(dataset, model, backend=self.backend) as engine, locating_bad_rows(dataset):
            (labels,) = engine.map(row_map, _LABELS)
        if dataset.in_memory and model.metric == "cosine" and model.nan_policy == "raise":
            warn_of_zero_rows(int((labels == OMITTED).sum()), stacklevel=3)
        return dataset.shape_output(labels, "labels")

    def transform(self, X: Any) -> Any:
        """Each row's distance, not squared, to every centre. NaN for an omitted row."""
        model, dataset = self._model(), self._open_like_fitted(X)
        row_map = Distances(check_for(model, dataset), model.centers)
        with open_engine_for(dataset, model, backend=self.backend) as engine, locating_bad_rows(dataset):
            (distances,) = engine.map(row_map, [(center_dtype(engine.dtype), (len(model.centers),))])
        return dataset.shape_output(distances, "distances")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The inertia of ``X``, negated so that higher is better."""
        model, dataset = self._model(), self._open_like_fitted(X).with_weights(sample_weight)
        with open_engine_for(dataset, model, backend=self.backend) as engine:
            return -label(engine, dataset, model).inertia

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a path or URL, as an .npz file without pickle that ``load_model`` reads."""
        save_model(self._model(), path)

    def _parameters(self) -> Parameters:
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise InputError(f"checkpoint must be a path or URL, not {self.checkpoint!r}")
        n_init: Any = self.n_init
        if isinstance(n_init, str) and n_init == "auto":
            n_init = (
                10 if callable(self.init) or (isinstance(self.init, str) and self.init == "random") else 1
            )
        parameters = Parameters(
            self.n_clusters,
            init=self.init,
            n_init=n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            seed=_seed(self.random_state),
            metric=self.metric,
            nan_policy=self.nan_policy,
            standardize=self.standardize,
            sample_size=self.sample_size,
        )
        if parameters.n_restarts != n_init:
            message = (
                f"Explicit initial center position passed: performing only one init, not n_init={n_init}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return parameters

    def _adopt(self, model: Model) -> None:
        self._fitted = model
        self.cluster_centers_ = model.centers
        self.cluster_sizes_ = model.sizes
        self.inertia_ = model.inertia
        self.n_iter_ = model.n_iter
        self.history_ = model.history
        self.mean_, self.scale_ = model.offset, model.scale
        self._n_features_out, self.n_features_in_ = model.centers.shape
        if model.feature_names is None:
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)

    def _model(self) -> Model:
        """The fitted model. As in scikit-learn, centres that were assigned since take effect."""
        check_is_fitted(self, "cluster_centers_")
        centers = np.asarray(self.cluster_centers_)
        centers = np.ascontiguousarray(centers, center_dtype(centers.dtype))
        if centers.ndim != 2 or not centers.size or not np.isfinite(centers).all():
            raise InputError("cluster_centers_ must be a table of finite numbers")
        fitted = getattr(self, "_fitted", None)
        if fitted is None:
            if self.standardize:
                raise InputError("standardize needs the mean_ and scale_ of a fit, not only cluster_centers_")
            fitted = Model(centers, np.zeros(0, np.int64), 0.0, False, [], self._parameters().to_json())
        if fitted.standardize and centers.shape[1] != fitted.centers.shape[1]:
            raise InputError(f"cluster_centers_ must have the {fitted.centers.shape[1]} features of the fit")
        sizes = fitted.sizes if len(fitted.sizes) == len(centers) else np.zeros(len(centers), np.int64)
        # Unlike the metric, the policy is no part of what was learnt, so it may be set after the fit.
        parameters = fitted.parameters | {"nan_policy": self.nan_policy}
        return replace(fitted, centers=centers, sizes=sizes, parameters=parameters)

    def _open_like_fitted(self, X: Any) -> Dataset:
        dataset = _open(X)
        if (dataset.feature_names is None) == hasattr(self, "feature_names_in_"):
            has, was = (
                ("does not have valid", "with") if dataset.feature_names is None else ("has", "without")
            )
            message = f"X {has} feature names, but KMeans was fitted {was} feature names"
            warnings.warn(message, UserWarning, stacklevel=3)
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        # The labels grow with the data, and lazy ones would bring their input along.
        return {name: value for name, value in super().__getstate__().items() if name != "labels_"}

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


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


def _open(X: Any) -> Dataset:
    dataset = open_data(X)
    absent = dataset.survey()
    if absent.count:
        warnings.warn(
            f"{absent.count} chunk(s) of {dataset.description} are absent and read as the fill value; "
            f"the first is {absent.first_key}",
            UserWarning,
            stacklevel=3,
        )
    return dataset


def _seed(random_state: Any) -> Any:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if not isinstance(random_state, Integral | None):
        raise InputError(
            f"random_state must be a whole number, a NumPy generator or None, not {random_state!r}"
        )
    return random_state


def _print_progress(progress: Progress) -> None:
    if progress.inertia is not None:
        print(f"Iteration {progress.iteration}, inertia {progress.inertia:.9g}, shift {progress.shift:.3g}.")
    elif progress.phase == "seeding":
        print(f"Seeding: {progress.iteration} of {progress.total} centres.")
    elif progress.phase == "iterating":
        print("Initialization complete.")
