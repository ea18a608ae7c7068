"""A fitted model, and model.npz."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location, PathLike, write_atomic
from daskkm.inputs.choice import Choice, Fitted
from daskkm.outputs import earlier
from daskkm.outputs.archive import pack, unpack

FORMAT_VERSION = 2  # only for a model with prices, with which a reader of version 1 would mislabel
METRICS = ("euclidean", "cosine")
NAN_POLICIES = ("raise", "omit")
_CLUSTER_ARRAYS = ("weights", "inertias", "lengths")
PRICE_ARRAYS = ("prices", "moved_rows", "moved_labels", "moved_costs")
# A reader skips arrays that it does not know, so adding one needs no new format version.
_OPTIONAL_ARRAYS = ("offset", "scale", *_CLUSTER_ARRAYS, "ancestors", *PRICE_ARRAYS)


@dataclass(frozen=True, eq=False)
class Model:
    centers: np.ndarray  # (n_clusters, n_features), in the space of the prepared rows
    sizes: np.ndarray  # (n_clusters,) int64
    inertia: float
    converged: bool
    history: list[dict[str, Any]]
    parameters: dict[str, Any]  # JSON values, with the seed that was used
    offset: np.ndarray | None = None  # (n_features,) float64, if features are standardised
    scale: np.ndarray | None = None
    feature_names: tuple[str, ...] | None = None
    # (n_clusters,) float64 each, if they are known
    weights: np.ndarray | None = None
    inertias: np.ndarray | None = None
    lengths: np.ndarray | None = None  # for cosine, of each cluster's weighted sum of unit rows
    feature_coords: tuple[str, ...] | None = None  # labels that are no names, such as wavelengths
    choice: Choice = Choice()  # noqa: RUF009 (it is immutable)
    earlier_metadata: dict[str, Any] | None = None  # which the last two were made from
    ancestors: np.ndarray | None = None  # (n_clusters, n_levels) int32
    # With bounds on the sizes, as in ``Pricing``
    prices: np.ndarray | None = None
    moved_rows: np.ndarray | None = None
    moved_labels: np.ndarray | None = None
    moved_costs: np.ndarray | None = None

    @property
    def features(self) -> Fitted:
        return Fitted(self.choice, self.centers.shape[1], self.feature_names, self.feature_coords)

    def to_fields(self) -> dict[str, Any]:
        """As plain values, so that a pickle names no private class."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "choice": self.choice.to_json()
        }

    @classmethod
    def from_fields(cls, stored: Mapping[str, Any]) -> Model:
        values = earlier.model_fields(stored, stored["centers"].shape[-1])
        values["choice"] = Choice.from_json(values.get("choice", {}))
        return cls(**values)

    @property
    def n_iter(self) -> int:
        return len(self.history)

    @property
    def metric(self) -> str:
        return self.parameters["metric"]

    @property
    def nan_policy(self) -> str:
        return self.parameters["nan_policy"]

    @property
    def standardize(self) -> bool:
        return self.offset is not None

    @property
    def balance(self) -> float | None:
        return None if self.prices is None else self.parameters["balance"]

    @property
    def init_method(self) -> str | None:
        """The start that was used, which ``init="auto"`` does not say."""
        return self.parameters.get("init_method", self.parameters.get("init"))

    @property
    def known_weights(self) -> np.ndarray:
        """The clusters' weights, or their sizes if the model was saved without."""
        return self.sizes.astype(np.float64) if self.weights is None else self.weights

    def in_input_units(self, centers: np.ndarray) -> np.ndarray:
        return centers if self.offset is None else centers * self.scale + self.offset


def bare_model(centers: np.ndarray, metric: str = "euclidean") -> Model:
    """A model of float32 or float64 centres that come from elsewhere, and that have seen no rows."""
    parameters = {
        "n_clusters": len(centers),
        "init": "array",
        "metric": metric,
        "nan_policy": "raise",
        "standardize": False,
    }
    return Model(centers, np.zeros(len(centers), np.int64), 0.0, False, [], parameters)


def model_bytes(model: Model) -> bytes:
    arrays = {"centers": model.centers, "sizes": model.sizes}
    arrays |= {name: values for name in _OPTIONAL_ARRAYS if (values := getattr(model, name)) is not None}
    metadata = {
        "parameters": model.parameters,
        "inertia": model.inertia,
        "n_iter": model.n_iter,
        "converged": model.converged,
        "feature_names": model.feature_names,
        "history": model.history,
    }
    reading = {
        "feature_coords": model.feature_coords,
        "choice": model.choice != Choice() and model.choice.to_json(),
    }
    metadata |= model.earlier_metadata or {key: value for key, value in reading.items() if value}
    return pack("model", 1 if model.prices is None else FORMAT_VERSION, metadata, arrays)


def centers_bytes(model: Model) -> bytes:
    """A .npy file of the centres alone, for other libraries."""
    buffer = io.BytesIO()
    np.save(buffer, model.centers)
    return buffer.getvalue()


def save_model(model: Model, path: PathLike) -> None:
    write_atomic(path, model_bytes(model))


def read_model(path: PathLike) -> Model:
    """From a model file, or from an output folder that holds one."""
    location = Location(path)
    if location.stat() is None and (location / "model.npz").stat() is not None:
        location = location / "model.npz"
    try:
        content = location.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise InputError(f"there is no model file at {location}") from None
    metadata, arrays = unpack(
        "model", FORMAT_VERSION, content, str(location), {"centers", "sizes", *_OPTIONAL_ARRAYS}.__contains__
    )
    try:
        metadata = earlier.model_fields(metadata, np.atleast_1d(arrays["centers"]).shape[-1])
        names, coords = metadata["feature_names"], metadata.get("feature_coords")
        model = Model(
            centers=np.ascontiguousarray(arrays["centers"]),
            sizes=arrays["sizes"],
            inertia=float(metadata["inertia"]),
            converged=bool(metadata["converged"]),
            history=list(metadata["history"]),
            parameters=dict(metadata["parameters"]),
            feature_names=None if names is None else tuple(names),
            feature_coords=tuple(map(str, coords)) if coords else None,
            choice=Choice.from_json(metadata.get("choice", {})),
            earlier_metadata=metadata["earlier_metadata"],
            **{name: arrays.get(name) for name in _OPTIONAL_ARRAYS},
        )
        _verify(model)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the model {location} is damaged: {cause}") from None
    return model


def _verify(model: Model) -> None:
    """The kernels trust these shapes and types."""
    centers = model.centers
    if centers.ndim != 2 or not centers.size or centers.dtype not in (np.float32, np.float64):
        raise ValueError("the centres are not a table of float32 or float64")
    if not np.isfinite(centers).all():
        raise ValueError("the centres contain NaN or infinity")
    n_clusters, n_features = centers.shape
    if model.sizes.shape != (n_clusters,):
        raise ValueError(f"there are {model.sizes.size} sizes for {n_clusters} centres")
    for name in (*_CLUSTER_ARRAYS, "prices"):
        values = getattr(model, name)
        if values is not None and not (
            values.shape == (n_clusters,) and values.dtype == np.float64 and (values >= 0).all()
        ):
            raise ValueError(f"the {name} are not one float64 of at least 0 for each cluster")
    for name in ("ancestors", "moved_labels"):
        labels = getattr(model, name)
        if labels is not None and (labels.dtype != np.int32 or ((labels < 0) | (labels >= n_clusters)).any()):
            raise ValueError(f"the {name} are not labels")
    if model.ancestors is not None and model.ancestors.shape != (n_clusters, len(model.parameters["levels"])):
        raise ValueError("the ancestors are not one for each cluster and level")
    if model.balance and len({getattr(model, name).shape for name in PRICE_ARRAYS[1:]}) > 1:
        raise ValueError("the moves differ in length")
    if model.feature_names is not None and len(model.feature_names) != n_features:
        raise ValueError(f"there are {len(model.feature_names)} names for {n_features} features")
    if model.metric not in METRICS or model.nan_policy not in NAN_POLICIES:
        raise ValueError(f"metric {model.metric!r} or nan_policy {model.nan_policy!r} is unknown")
    if model.parameters["standardize"] or model.offset is not None or model.scale is not None:
        for name, values in (("offset", model.offset), ("scale", model.scale)):
            fits = values is not None and values.shape == (n_features,) and values.dtype == np.float64
            if (
                values is None
                or not fits
                or not np.isfinite(values).all()
                or (name == "scale" and not values.all())
            ):
                raise ValueError(f"the {name} is not one usable float64 for each feature")
