"""The line that a refusal offers really gets the rows in."""

import dask.dataframe
import numpy as np
import pandas as pd
import polars
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import sklearn.datasets

from daskkm import open_data
from daskkm.errors import InputError

ROWS = np.arange(1.0, 13.0, dtype=np.float32).reshape(4, 3)
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
LIBRARIES = {"numpy": np, "pandas": pd} | {
    each.__name__: each for each in (dask, polars, safetensors, scipy, sklearn)
}
WRITERS = {
    "it's.csv": lambda path: FRAME.to_csv(path, index=False),
    "x.CSV.gz": lambda path: FRAME.to_csv(path, index=False),
    "x.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "x.txt": lambda path: np.savetxt(path, ROWS),
    "x.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "x.json": FRAME.to_json,
    "x.feather": FRAME.to_feather,
    "x.orc": FRAME.to_orc,
    "x.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(ROWS)),
    "x.svm": lambda path: sklearn.datasets.dump_svmlight_file(ROWS, np.zeros(4), path),
    "x.mat": lambda path: scipy.io.savemat(path, {"NAME": ROWS}),
    "x.safetensors": lambda path: safetensors.numpy.save_file({"NAME": ROWS}, path),
    "x.pkl": FRAME.to_pickle,
    "x.fvecs": lambda path: np.insert(ROWS.view("i4"), 0, 3, axis=1).tofile(path),
    "x.npz": lambda path: np.savez(path, vectors=ROWS),
}


def converted(path, folder):
    with pytest.raises(InputError) as refusal:
        open_data(path)
    exec(str(refusal.value).partition("in Python: ")[2], dict(LIBRARIES))
    columns = list(FRAME) if "'columns'" in str(refusal.value) else None
    rows = open_data(next(folder.glob("rows.*")), columns=columns).values.read(0, 4)
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


@pytest.mark.parametrize("name", WRITERS)
def test_a_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    WRITERS[name](name)
    np.testing.assert_array_equal(converted(name, tmp_path), ROWS)


@pytest.mark.parametrize("path", ["parts", "parts/*.csv"])
def test_a_folder_and_a_glob(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/README.txt").write_text("two parts")
    FRAME[:2].to_csv("parts/a.csv", index=False)
    FRAME[2:].to_csv("parts/b.csv", index=False)
    np.testing.assert_array_equal(converted(path, tmp_path), ROWS)
