"""All that is known of the forms in which earlier releases stored models, pickles, checkpoints and run.json.

Each function brings what was read to today's form, so no other module needs to know that there was another.
The first release's pickles also name the module ``daskkm.storage.model``.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from daskkm.files.locations import Location

FINGERPRINT_VERSION = 2
"""Files without it may have another fingerprint for the same frame in memory, or the same kept columns."""

# Models had a list of labels for each of several kinds. These said most.
_LABEL_KINDS = ("name", "band name", "coordinate", "column", "band")


def model_fields(stored: Mapping[str, Any], n_features: int) -> dict[str, Any]:
    """The metadata of a model file, or the fields of a pickled model."""
    fields = dict(stored)
    # A result knows its model by the digest of its file, so the model is saved again as it was.
    as_stored = {
        key: stored[key] for key in ("feature_coords", "read_with") if isinstance(stored.get(key), dict)
    }
    fields["earlier_metadata"] = stored.get("earlier_metadata") or as_stored
    read_with, labels = fields.pop("read_with", None) or {}, fields.get("feature_coords")
    columns: Sequence[str] = ()
    if isinstance(labels, Mapping):
        columns = labels.get("vector column") or labels.get("column") or ()
        lists = (labels.get(kind) or () for kind in _LABEL_KINDS)
        found = next((each for each in lists if len(each) == n_features), None)
        fields["feature_coords"] = None if fields.get("feature_names") or not found else tuple(found)
        columns = () if len(columns) == n_features else columns
    if read_with or columns:
        array, decode = read_with.get("array"), read_with.get("decode")
        fields["choice"] = {
            "features": [array] if array else columns,
            "was_named": bool(array) or len(columns) > 1,
            "feature_dim": read_with.get("feature_dim") or (array and "dim_1"),
            "nodata": read_with.get("nodata"),
            "decode": decode and decode == "True",
        }
    return fields


def _adopt_default_tol(
    stored: Mapping[str, Any], parameters: dict[str, Any], wanted: Mapping[str, Any]
) -> None:
    """The default was 1e-4 in the releases whose files have no version of their fingerprints."""
    if "fingerprint_version" not in stored and (parameters.get("tol"), wanted.get("tol")) == (1e-4, "auto"):
        parameters["tol"] = "auto"


def checkpoint(metadata: dict[str, Any], identity: Mapping[str, Any], inputs: Sequence[Location]) -> None:
    """Amend the identity and state of a checkpoint that is about to be compared with ``identity``."""
    saved = metadata["identity"]
    _adopt_default_tol(metadata, saved, identity)
    if "default_init" in identity and "default_init" not in saved:  # written when the default was k-means++
        saved["default_init"] = identity["default_init"]
        if saved.get("init") == "k-means++" and identity["init"] == identity["default_init"]:
            saved["init"], metadata["state"]["began_with"] = identity["init"], "k-means++"
    if metadata.get("fingerprint_version") != FINGERPRINT_VERSION and "fingerprint" in identity:
        # A fingerprint ends in a checksum of what is in memory. Without weights, that is all rows or none.
        old, new = (str(each.get("fingerprint")) for each in (saved, identity))
        is_alike = not inputs and old[-8:] == new[-8:]
        is_proven = old == new or (is_alike and new[-8:] != "00000000" and not identity.get("weighted"))
        # A Dask frame had another name, so it may be other data. No scaling or score may carry over to that.
        if is_proven or (is_alike and not identity.get("standardize")):
            saved |= {name: identity[name] for name in ("fingerprint", "dtype") if name in identity}
            if not is_proven:
                _keep_only_a_start(metadata["state"], identity.get("max_iter", 0))


def _keep_only_a_start(state: dict[str, Any], max_iter: int) -> None:
    """The centres of an unfinished first run suit any data. From a later state, only the seed does."""
    run = state.get("run")
    if state.get("best") or (run and (run["converged"] or len(run["history"]) >= max_iter)):
        state |= {"restart": 0, "run": None, "best": None}
        state.pop("start", None)


def record(
    stored: dict[str, Any], request: Mapping[str, Any], file: Location, inputs: Sequence[Location]
) -> None:
    """Amend a run.json, or the request of an unfinished run, before it is compared with ``request``."""
    parameters, wanted = stored["parameters"], request["parameters"]
    _adopt_default_tol(stored, parameters, wanted)
    # Results without a list of files come from a release whose default start was k-means++.
    if "files" not in stored and (parameters.get("init"), wanted.get("init")) == ("k-means++", "auto"):
        parameters["init"] = "auto"
    old, new = stored["input"], request["input"]
    if stored.get("fingerprint_version") != FINGERPRINT_VERSION and old["fingerprint"] != new["fingerprint"]:
        is_alike = all(old.get(name) == new.get(name) for name in ("rows", "features"))
        if is_alike and _path(old["description"]) == _path(new["description"]) and _is_newest(file, inputs):
            old["fingerprint"] = new["fingerprint"]


def _path(description: str) -> str:
    return description.partition(" ('")[0]


def _is_newest(file: Location, inputs: Sequence[Location]) -> bool | None:
    """Whether no input was written after the file. None if a store does not say."""
    written, *others = (each.last_written() for each in (file, *inputs))
    if written is None or None in others:
        return None
    return all(each is not None and each <= written for each in others)
