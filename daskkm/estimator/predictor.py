"""Per-row output of a fitted model. A few rows are labelled on the calling thread, without an engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from daskkm.engine.arrays.lazy import Outputs
from daskkm.engine.cache import NoMemo
from daskkm.errors import InputError
from daskkm.fitting import check_features, open_engine_for
from daskkm.fitting.prediction import check_for, locating_bad_rows, pricing_of
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.choice import Fitted
from daskkm.inputs.dataset import open_data
from daskkm.inputs.opened import Dataset
from daskkm.kernels import create_backend
from daskkm.outputs.model import PRICE_ARRAYS, Model
from daskkm.passes.checks import Check
from daskkm.passes.labelling import ranking_footprint
from daskkm.protocols import Array, Backend, Block, center_dtype
from daskkm.protocols.rows import is_sparse

# Up to both limits, one thread is done in about the time that an engine takes to start.
MAX_SMALL_VALUES = 2**18  # rows × features
MAX_SMALL_PRODUCTS = 2**28  # rows × features × clusters
FEW_ROWS = 256  # an engine would spend longer on laying out the centres, however many they are


class Predictor:
    """A fitted model with a copy of the centres as they were at one moment, kept between calls."""

    def __init__(self, fitted: Model, centers: np.ndarray, nan_policy: str) -> None:
        if centers.ndim != 2 or not centers.size or not np.isfinite(centers).all():
            raise InputError("cluster_centers_ must be a table of finite numbers")
        if fitted.standardize and centers.shape[1] != fitted.centers.shape[1]:
            raise InputError(f"cluster_centers_ must have the {fitted.centers.shape[1]} features of the fit")
        if len(centers) != len(fitted.sizes):
            sizes = np.zeros(len(centers), np.int64)
            unknown: dict[str, Any] = dict.fromkeys(
                ("weights", "inertias", "lengths", "ancestors", *PRICE_ARRAYS)
            )
            fitted = replace(fitted, sizes=sizes, inertia=0.0, **unknown)
        self._bytes = bytearray(centers.data)
        copied = np.frombuffer(self._bytes, centers.dtype).reshape(centers.shape)
        # Unlike the metric, the policy is no part of what was learnt, so it may be set after the fit.
        self.model = replace(
            fitted, centers=copied, parameters=fitted.parameters | {"nan_policy": nan_policy}
        )
        self.pricing = pricing_of(self.model)
        self._loaded: dict[tuple[np.dtype, bool], tuple[Backend, object]] = {}

    def is_current(self, centers: np.ndarray, metric: str, nan_policy: str) -> bool:
        """Every byte is compared, since users may edit the centres in place."""
        model = self.model
        own = model.centers.shape, model.centers.dtype, model.metric, model.nan_policy
        # A bytearray compares by memcmp, with no temporary array.
        return own == (centers.shape, centers.dtype, metric, nan_policy) and self._bytes == centers.data

    def map(
        self,
        dataset: Dataset,
        make_row_map: Callable[[Check, np.ndarray], Any],
        outputs: Outputs,
        backend: str,
        n_ranked: int = 0,
    ) -> tuple[Array, ...]:
        """As ``engine.map``: in memory if the rows are, and otherwise lazy."""
        row_map = make_row_map(check_for(self.model, dataset), self.model.centers)
        with locating_bad_rows(dataset):
            if backend in ("auto", "cpu") and self._is_small(dataset):
                results = self._map_here(dataset, row_map)
                return tuple(
                    each.astype(dtype, copy=False) for each, (dtype, _) in zip(results, outputs, strict=True)
                )
            with open_engine_for(
                dataset, self.model, backend=backend, labelling=ranking_footprint(n_ranked)
            ) as engine:
                return engine.map(row_map, outputs)

    def _is_small(self, dataset: Dataset) -> bool:
        if not dataset.in_memory or dataset.on_device or is_sparse(dataset.values):
            return False
        n_rows = dataset.values.shape[0]
        is_quick = n_rows * self.model.centers.size <= MAX_SMALL_PRODUCTS or n_rows <= FEW_ROWS
        return is_quick and 0 < n_rows * dataset.n_features <= MAX_SMALL_VALUES

    def _map_here(self, dataset: Dataset, row_map: Any) -> tuple[np.ndarray, ...]:
        check_features(self.model, dataset)
        rows = dataset.values.read(0, dataset.values.shape[0])
        if (key := (rows.dtype, row_map.pricing is None)) not in self._loaded:
            backend = create_backend("cpu")
            self._loaded[key] = backend, row_map.begin(backend, rows.dtype)
        backend, loaded = self._loaded[key]
        return row_map.apply(backend, loaded, Block(0, 0, rows, None, NoMemo()))


def as_table(centers: object) -> np.ndarray:
    """Centres as the user left them, in C order and in float32 or float64. Usually that takes no copy."""
    array = np.asarray(centers)
    return np.ascontiguousarray(array, center_dtype(array.dtype))


def open_rows(X: object, fitted: Fitted | None = None) -> Dataset:
    is_plain = fitted is None or (fitted.choice.nodata is None and fitted.choice.positions is None)
    if is_plain and type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f":
        return Dataset(ArraySource(X), "NumPy array")  # open_data would take longer than a one-row call
    return open_data(X, _fitted=fitted)
