"""A fitted model, and model.npz."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskkm.errors import InputError
from daskkm.files.locations import Location, PathLike, write_atomic
from daskkm.outputs.archive import pack, unpack

FORMAT_VERSION = 1
METRICS = ("euclidean", "cosine")
NAN_POLICIES = ("raise", "omit")
_CLUSTER_ARRAYS = ("weights", "inertias", "lengths")
# A reader skips arrays that it does not know, so adding one needs no new format version.
_OPTIONAL_ARRAYS = ("offset", "scale", *_CLUSTER_ARRAYS)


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
    # (n_clusters,) float64 each. Models saved by earlier releases lack them.
    weights: np.ndarray | None = None
    inertias: np.ndarray | None = None
    lengths: np.ndarray | None = None  # for cosine, of each cluster's weighted sum of unit rows
    feature_coords: dict[str, list[str]] | None = None  # see OpenedInput
    read_with: dict[str, str] | None = None  # see Dataset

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
    if model.feature_coords:
        metadata["feature_coords"] = model.feature_coords
    if model.read_with:
        metadata["read_with"] = model.read_with
    return pack("model", FORMAT_VERSION, metadata, arrays)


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
    metadata, arrays = unpack("model", FORMAT_VERSION, content, str(location))
    try:
        names, coords = metadata["feature_names"], dict(metadata.get("feature_coords", {}))
        model = Model(
            centers=np.ascontiguousarray(arrays["centers"]),
            sizes=arrays["sizes"],
            inertia=float(metadata["inertia"]),
            converged=bool(metadata["converged"]),
            history=list(metadata["history"]),
            parameters=dict(metadata["parameters"]),
            feature_names=None if names is None else tuple(names),
            feature_coords={kind: list(map(str, each)) for kind, each in coords.items()} or None,
            read_with={key: str(each) for key, each in dict(metadata.get("read_with", {})).items()} or None,
            **{name: arrays.get(name) for name in _OPTIONAL_ARRAYS},
        )
        _verify(model)
    except (KeyError, TypeError, ValueError) as error:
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
    for name in _CLUSTER_ARRAYS:
        values = getattr(model, name)
        if values is not None and not (
            values.shape == (n_clusters,) and values.dtype == np.float64 and (values >= 0).all()
        ):
            raise ValueError(f"the {name} are not one float64 of at least 0 for each cluster")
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
