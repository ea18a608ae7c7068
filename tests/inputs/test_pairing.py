"""No file is dropped, paired with another's rows, or taken in place of the one that a fit named."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from daskkm import KMeans, open_data
from daskkm.errors import InputError
from tests import oracle
from tests.inputs.helpers import list_column, read_all, table, write_parquet


def test_shards_that_are_sorted_unlike_those_beside_them_are_refused(tmp_path):
    for folder in ("rows", "weights"):
        (tmp_path / folder).mkdir()
    for at in range(12):
        np.save(tmp_path / f"rows/{at}.npy", np.full((2, 3), at))
        np.save(tmp_path / f"weights/{at}.npy", np.full(2, at))
        write_parquet(tmp_path / f"meta/{at}.parquet", {"key": [at, at]})
    rows, meta = (sorted((tmp_path / folder).iterdir()) for folder in ("rows", "meta"))  # as a shell does
    for data, beside in (
        (rows, {"metadata": tmp_path / "meta"}),
        (rows, {"weights": tmp_path / "weights"}),
        (tmp_path / "rows", {"metadata": meta}),
    ):
        with pytest.raises(InputError, match="not in the same order"):
            open_data(data, **beside)
    for data, metadata in ((rows, meta), (tmp_path / "rows/*.npy", tmp_path / "meta")):
        dataset = open_data(data, metadata=metadata, ids="key")
        assert dataset.row_columns.read(0, 24)["id"].to_pylist() == read_all(dataset.values)[:, 0].tolist()


def test_no_file_of_rows_is_passed_over_in_silence(tmp_path):
    paths = [tmp_path / name for name in ("a.csv", "_b.csv", "_SUCCESS")]
    for path in paths:
        path.write_text("x,y\n1,2\n")
    assert open_data(paths).values.shape == (2, 2)
    np.save(tmp_path / "mean.npy", np.ones(2))
    with pytest.raises(InputError, match="choose with a glob"):
        open_data(tmp_path)


def test_no_other_column_or_array_stands_in_for_the_one_that_a_fit_named(tmp_path):
    rows, other = table(), table(seed=1)
    write_parquet(tmp_path / "both.parquet", {"x": list_column(other), "y": list_column(rows)})
    write_parquet(tmp_path / "one.parquet", {"x": list_column(other)})
    np.savez(tmp_path / "both.npz", x=other, y=rows)
    np.savez(tmp_path / "one.npz", x=other)
    for suffix, option in (("parquet", "columns"), ("npz", "array")):
        model = KMeans(3).fit(open_data(tmp_path / f"both.{suffix}", **{option: "y"}))
        with pytest.raises(InputError, match=f"fitted on 'y'.*--{option}"):
            model.predict(tmp_path / f"one.{suffix}")
        expected = oracle.assign(other, model.cluster_centers_)[0]
        for data in (open_data(tmp_path / f"one.{suffix}", **{option: "x"}), other, pd.Series(list(other))):
            np.testing.assert_array_equal(model.predict(data), expected)


def test_nan_sets_aside_the_nodata_of_a_fit():
    rows = table()
    model = KMeans(3).fit(open_data(rows, nodata=0))
    labels = model.predict(open_data(scipy.sparse.csr_array(rows), nodata=np.nan))
    np.testing.assert_array_equal(labels, oracle.assign(rows, model.cluster_centers_)[0])


def test_options_for_text_do_not_apply_to_an_opened_dataset():
    with pytest.raises(InputError, match="apply to an opened dataset"):
        open_data(open_data(table()), decimal=",")
