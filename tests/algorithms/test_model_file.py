import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from daskkm import KMeans, load_model
from daskkm.errors import InputError
from tests.algorithms.helpers import blobs

FRAME = pd.DataFrame(blobs(200, 2, 3, dtype=np.float32), columns=["größe", "<b>"])
VERSION_1 = Path(__file__).parent / "files" / "model-v1.npz"


@pytest.mark.parametrize("options", [{}, {"metric": "cosine", "standardize": True, "nan_policy": "omit"}])
@pytest.mark.parametrize("name", ["model.npz", "new földer/model [1]"])
def test_a_loaded_model_is_the_saved_one(options, name, tmp_path):
    model = KMeans(3, random_state=4, max_iter=7, **options).fit(FRAME)
    model.save(tmp_path / name)
    loaded = load_model(tmp_path / name)
    assert loaded.get_params() == model.get_params()
    for attribute in set(vars(model)) - {"labels_", "_fitted"}:
        np.testing.assert_equal(getattr(loaded, attribute), getattr(model, attribute))
    np.testing.assert_array_equal(loaded.predict(FRAME), model.labels_)
    np.testing.assert_array_equal(loaded.transform(FRAME), model.transform(FRAME))


def test_urls_and_output_folders(tmp_path):
    model = KMeans(3, init=FRAME[:3]).fit(FRAME)
    for path, source in [("memory://models/a.npz",) * 2, (tmp_path / "model.npz", tmp_path)]:
        model.save(path)
        np.testing.assert_array_equal(load_model(source).fit(FRAME).labels_, model.labels_)


def test_plain_numpy_opens_it(tmp_path):
    model = KMeans(3).fit(FRAME)
    model.save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz", allow_pickle=False) as file:
        assert sorted(file) == ["centers", "inertias", "metadata", "sizes", "weights"]
        np.testing.assert_array_equal(file["centers"], model.cluster_centers_)
        assert file["sizes"].tolist() == np.bincount(model.labels_).tolist()
        metadata = json.loads(str(file["metadata"]))
    assert metadata["format_version"] == 1
    # The seed that was drawn is kept, so the fit can be repeated.
    assert (
        KMeans(3, random_state=metadata["parameters"]["seed"]).fit(FRAME).history_[0]["inertia"]
        == (model.history_[0]["inertia"])
    )


def test_a_version_1_file_opens():
    model = load_model(VERSION_1)
    np.testing.assert_allclose(model.cluster_centers_ * model.scale_ + model.mean_, [[1, 100], [11, 300]])
    assert model.cluster_sizes_.tolist() == [2, 2]
    assert model.predict(pd.DataFrame({"x": [11, 1], "y": [120, 340]})).tolist() == [1, 1]
    assert model.predict(pd.DataFrame({"x": [9], "y": [100]})).tolist() == [0]


@pytest.mark.parametrize("name", ["model-v1-weights.npz", "kmeans-plain.pickle"])
def test_a_stored_model_keeps_its_weights_and_lengths(name):
    """Of a cosine fit on (2, 0) with weight 1, and (3, 4) and (-3, 4) with weight 5 each."""
    path = VERSION_1.with_name(name)
    model = load_model(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    assert model.summary().inertia.tolist() == pytest.approx([0, 4])
    model.partial_fit(pd.DataFrame({"x": [3], "y": [4]}), sample_weight=[5])
    np.testing.assert_allclose(model.cluster_centers_, [[1, 0], np.array([3, 12]) / np.hypot(3, 12)])


def altered(path, metadata=None, **arrays):
    with np.load(VERSION_1) as file:
        content = dict(file)
    content["metadata"] = json.dumps(json.loads(str(content["metadata"])) | (metadata or {}))
    np.savez(path, **{name: array for name, array in (content | arrays).items() if array is not None})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no model file"),
        (lambda path: path.mkdir(), "no model file"),
        (lambda path: path.write_bytes(b""), "not a daskkm model"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-30]), "not a daskkm model"),
        (lambda path: path.write_bytes(pickle.dumps(KMeans())), "not a daskkm model"),
        (lambda path: np.savez(path, centers=np.eye(2)), "lacks 'metadata'"),
        (lambda path: altered(path, {"format_version": 3}), "version 3; upgrade"),
        (lambda path: altered(path, {"feature_names": ["x"]}), "1 names for 2 features"),
        (lambda path: altered(path, centers=np.array([{}, {}])), "not a daskkm model"),
        (lambda path: altered(path, centers=np.full((2, 2), np.nan)), "NaN"),
        (lambda path: altered(path, centers=np.zeros(2)), "not a table"),
        (lambda path: altered(path, sizes=None), "lacks 'sizes'"),
        (lambda path: altered(path, weights=np.ones(3)), "weights"),
        (lambda path: altered(path, inertias=np.array([1, np.nan])), "inertias"),
        (lambda path: altered(path, scale=None), "scale"),
        (lambda path: altered(path, offset=np.zeros(3)), "offset"),
    ],
)
def test_a_bad_file_is_refused(write, cause, tmp_path):
    write(tmp_path / "model.npz")
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path / "model.npz")


def test_only_a_fitted_model_is_saved(tmp_path):
    with pytest.raises(NotFittedError):
        KMeans().save(tmp_path / "model.npz")


def with_member(path, name, shape, n_bytes):
    """A sound model, in which the header of one deflated member claims this shape of bytes."""
    with (
        zipfile.ZipFile(VERSION_1) as sound,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for other in set(sound.namelist()) - {f"{name}.npy"}:
            archive.writestr(other, sound.read(other))
        with archive.open(f"{name}.npy", "w") as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "|u1", "fortran_order": False, "shape": shape}
            )
            for _ in range(n_bytes // 2**20):
                member.write(bytes(2**20))
    return path


@pytest.mark.parametrize("name", ["centers", "metadata"])
@pytest.mark.parametrize(
    ("shape", "n_bytes", "cause"), [((10**9, 10**6), 0, "do not make"), ((2**29,), 2**29, "would take")]
)
def test_a_huge_member_is_refused_by_its_header(tmp_path, name, shape, n_bytes, cause):
    with pytest.raises(InputError, match=f"its {name} .*{cause}"):
        load_model(with_member(tmp_path / "model.npz", name, shape, n_bytes))


def test_an_unused_member_is_not_inflated(tmp_path):
    path, expected = with_member(tmp_path / "model.npz", "notes", (2**30,), 2**30), load_model(VERSION_1)
    tracemalloc.start()
    model = load_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    assert peak < 2**25
