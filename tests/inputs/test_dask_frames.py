"""Dask frames stay lazy, and their weights, ids and kept columns stay with their rows."""

from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from daskkm import KMeans, open_data
from daskkm.errors import InputError, StoreError
from tests.inputs.helpers import rows_of, table
from tests.oracle import assign

X = table(600, 3)
NUMBERED = pd.DataFrame({"a": np.arange(40.0), "b": np.arange(40) % 7, "key": np.arange(40).astype(str)})


def test_a_shuffled_dask_frame_cannot_part_from_its_ids():
    frame = dd.from_pandas(NUMBERED, npartitions=3)
    for method in ("disk", "p2p", "tasks"):
        with dask.config.set({"dataframe.shuffle.method": method}):
            shuffled = frame.shuffle("b")
            for options in ({}, {"ids": "key"}, {"keep": "key"}, {"weights": "b"}):
                with pytest.raises(InputError, match="persist"):
                    open_data(shuffled, columns="a", **options)


@pytest.mark.slow
def test_a_dask_frame_on_a_cluster_keeps_each_id_with_its_row():
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        frame = dd.from_pandas(NUMBERED, npartitions=3)
        for held in (frame, frame.shuffle("b").persist()):
            dataset = open_data(held, columns="a", ids="key", keep="b")
            fitted = KMeans(2, random_state=0).fit(dataset)
            found = fitted.predict_frame(dataset).compute()
            rows = found["id"].astype(float).to_numpy()
            assert sorted(rows) == list(range(40))
            np.testing.assert_array_equal(found["label"], assign(rows[:, None], fitted.cluster_centers_)[0])
            np.testing.assert_array_equal(found["b"], rows % 7)


@pytest.mark.parametrize("columns", [None, ["a", "b", "c"]])
def test_the_columns_of_each_dask_partition_are_taken_by_name(columns):
    whole = pd.DataFrame(X[:5], columns=["a", "b", "c"]).assign(d=0.0)

    def opened(*parts):
        return open_data(dd.from_map(lambda names: whole[list(names)], parts), columns=columns)

    np.testing.assert_array_equal(rows_of(opened("abc", "cab", "dbca")), np.tile(X[:5], (3, 1)))
    with pytest.raises(InputError, match="partition of the Dask frame has no column 'c'"):
        rows_of(opened("abc", "abd"))


def test_a_dask_frame_of_plain_columns_is_not_computed_when_opened():
    def explode(partition):
        raise AssertionError("computed")

    frame = dd.from_pandas(pd.DataFrame({"a": [1, 2], "w": 1.0, "key": "k"}), npartitions=2)
    dataset = open_data(frame.map_partitions(explode, meta=frame.head(0)), weights="w", ids="key")
    assert (dataset.feature_names, dataset.in_memory) == (("a",), False)


GROUPS = pd.DataFrame({"group": [4, 2, 0, 1, 3], "size": 1})
STEPS = {
    "drop_duplicates": lambda frame: frame.drop_duplicates("key"),
    "merge": lambda frame: dd.from_pandas(GROUPS, 1).merge(frame, on="group"),
    "broadcast": lambda frame: frame.merge(dd.from_pandas(GROUPS, 2), on="group", broadcast=True),
    "sort": lambda frame: frame.sort_values("group"),
    "by size": lambda frame: frame.repartition(partition_size="10kB").merge(GROUPS, on="group", how="right"),
    "groupby": lambda frame: frame.groupby(["group", "key"]).first().reset_index(),
    "sample": lambda frame: frame.sample(frac=0.5, random_state=0),
    "split": lambda frame: frame.random_split([0.5, 0.5], random_state=0, shuffle=True)[0],
}
FEATURES = list("abcdefgh")


@pytest.fixture
def stored(tmp_path):
    keys = np.arange(400)
    whole = pd.DataFrame(dict.fromkeys([*FEATURES, "w"], keys * 1.0))
    dd.from_pandas(whole.assign(key=keys, group=keys % 5, name="x"), npartitions=10).to_parquet(tmp_path)
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        yield dd.read_parquet(tmp_path)


@pytest.mark.parametrize("step", STEPS)
def test_a_reordered_frame_is_read_once_it_is_persisted(stored, step):
    """Dask reads each choice of columns in partitions of its own."""
    with pytest.raises(InputError, match="another order each time; persist"):
        open_data(STEPS[step](stored), columns=FEATURES)
    frame = STEPS[step](stored).persist()
    expected = frame.compute()
    dataset = open_data(frame, columns=FEATURES, weights="w", ids="key", keep="group")
    beside = dataset.row_columns.read(0, len(expected))
    for column in (rows_of(dataset)[:, 0], dataset.weights.compute(), beside["id"]):
        np.testing.assert_array_equal(column, expected.key)
    np.testing.assert_array_equal(beside["group"], expected.group)


def test_frames_that_are_appended_or_mapped_keep_each_id_with_its_row(stored):
    turned = stored.map_partitions(lambda partition: partition[::-1])
    for frame in (turned, dd.concat([stored, turned]), stored.reset_index(drop=True).fillna(0)):
        dataset = open_data(frame, columns=FEATURES, weights="w", ids="key")
        rows = rows_of(dataset)[:, 0]
        np.testing.assert_array_equal(dataset.weights.compute(), rows)
        np.testing.assert_array_equal(dataset.row_columns.read(0, len(rows))["id"], rows)
        assert sorted(rows) == sorted(frame.key.compute())


@pytest.mark.parametrize("step", ["drop_duplicates", "merge", "by size", "groupby"])
def test_a_series_that_may_have_its_own_order_is_refused(stored, step):
    frame = STEPS[step](stored)
    with pytest.raises(InputError, match="another order each time"):
        open_data(frame[FEATURES].persist(), weights=frame.w)


def test_a_series_that_keeps_its_order_is_matched(stored):
    for frame in (stored[stored.group > 1].dropna(), STEPS["merge"](stored).persist()):
        apart = open_data(frame[FEATURES], weights=frame.w)
        np.testing.assert_array_equal(apart.weights.compute(), rows_of(apart)[:, 0])


def test_a_filtered_frame_is_read_without_its_other_columns(stored):
    def unreadable(name):
        raise AssertionError("an unchosen column was computed")

    frame = stored.assign(text=stored["name"].map(unreadable, meta=("name", "int64")))
    assert len(rows_of(open_data(frame[frame.a >= 100], columns=FEATURES))) == 300


def kept_from(*partitions):
    frames = [pd.DataFrame({"a": 1.0, "z": pd.Series(each)}) for each in partitions]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(pd.DataFrame, frames, enforce_metadata=False)
        columns = open_data(frame, columns="a", keep="z").row_columns
    return columns.read(0, sum(map(len, frames)))["z"].to_pylist()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([True], [False], [False]),
        (["a"], ["b", None], ["b", None]),
        ([1], [2.0], [2]),
        ([1.5], [2], [2]),
        (np.array([1], "u8"), np.array([2**64 - 1], "u8"), [2**64 - 1]),
        (np.array([1], "M8[ns]"), np.array([2], "M8[ns]"), [pd.Timestamp(2)]),
        ([Decimal("1.50")], [Decimal("123.25")], ["123.25"]),
        (np.array([1], "m8[s]"), np.array([2], "m8[s]"), [pd.Timedelta(2, "s")]),
    ],
)
def test_kept_values_of_a_later_partition_stay_what_they_are(first, second, expected):
    assert kept_from(first, second)[1:] == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], [0.5]),
        ([True], [2.0]),
        (np.ones(1, "f4"), [0.1]),
        ([True], [False, None]),
        ([1], [2.0, np.nan]),
        ([1], ["a"]),
        ([1], ["007"]),
    ],
)
def test_kept_values_that_the_declared_type_cannot_hold_are_refused(first, second):
    with pytest.raises(StoreError, match=r"holds .* that its declared type"):
        kept_from(first, second)


@pytest.mark.parametrize("cells", [[[1.5]], [{"a": 1}]])
def test_lists_and_records_are_not_kept(cells):
    with pytest.raises(InputError, match="only numbers, text and times are kept"):
        kept_from(cells)


def test_ids_beside_some_columns_of_a_groupby_is_refused(tmp_path):
    frame = pd.DataFrame(table(600, 8), columns=list("abcdefgh")).assign(user=np.arange(600) * 7 % 450)
    dd.from_pandas(frame, 8).to_parquet(tmp_path)
    means = dd.read_parquet(tmp_path).groupby("user").mean()
    for options in ({"ids": means.index}, {"weights": means.abs().sum(axis=1)}):
        with pytest.raises(InputError, match="may come in another order"):
            open_data(means[["a", "b"]].persist(), **options)
    dataset = open_data(means[["a", "b"]].persist(), ids="user")
    users = dataset.row_columns.read(0, 450)["id"].to_pylist()
    np.testing.assert_allclose(rows_of(dataset), frame.groupby("user").mean().loc[users, ["a", "b"]], 1e-6)


def test_ids_of_another_count_are_refused_once_the_rows_are_counted():
    frame = dd.from_pandas(NUMBERED, 3)
    model, some = KMeans(2, random_state=0).fit(NUMBERED[["a"]]), frame[frame.a > 0]
    for rows, ids in ((some[["a"]], frame.b), (some[["a"]], np.arange(40)), (NUMBERED[["a"]][1:], frame.b)):
        with pytest.raises(InputError, match="40 ids for 39 rows"):
            model.predict_frame(open_data(rows, ids=ids))
    with pytest.raises(InputError, match="39 ids for 40 rows"):
        model.predict_frame(open_data(frame[["a"]], ids=some.b))
    assert model.predict_frame(open_data(some[["a"]], ids=some.a)).id.compute().tolist() == list(range(1, 40))


def test_weights_that_are_shuffled_between_workers_is_refused():
    frame = dd.from_pandas(NUMBERED, 3)
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        counts = frame.groupby("b").a.transform("count", meta=("a", "f8"))
        with pytest.raises(InputError, match="another order each time"):
            open_data(frame[["a"]], weights=counts)


def test_ids_and_kept_columns_after_isin(stored):
    dataset = open_data(stored[stored.group.isin([1, 2])], columns=FEATURES, ids="key", keep="group")
    found = KMeans(2, random_state=0).fit(dataset).predict_frame(dataset).compute()
    assert found.id.tolist() == [key for key in range(400) if key % 5 in (1, 2)]
    assert found.group.tolist() == [1, 2] * 80


def test_standardising_or_isin_keeps_the_order_of_weights(stored):
    some, both = stored[stored.group.isin([1, 2])], stored[["a", "b"]]
    dataset = open_data(some[["a", "b"]], weights=some.w)
    np.testing.assert_array_equal(dataset.weights.compute(), rows_of(dataset)[:, 0])
    dataset = open_data((both - both.mean()) / both.std(), weights=stored.w / stored.w.sum())
    assert np.corrcoef(dataset.weights.compute(), rows_of(dataset)[:, 0])[0, 1] == pytest.approx(1)
