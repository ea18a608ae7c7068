"""Every kind of table is read by the same rules."""

import pickle
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, open_data
from daskkm.errors import InputError
from tests.inputs.helpers import list_column, read_all, rows_of, table, write_parquet
from tests.oracle import assign

X = table(600, 3)
KINDS = ["pandas", "polars", "arrow", "parquet", "dask", "dask parquet"]


def held_as(kind, columns, folder):
    """The table as its library gives it. Where it has parts, they are uneven and the first is empty."""
    whole = pa.table(columns)
    parts = [whole[:0], whole[: len(whole) // 3], whole[len(whole) // 3 :]]
    if kind == "pandas":
        return whole.to_pandas()
    if kind in ("arrow", "polars"):
        return pa.concat_tables(parts) if kind == "arrow" else pl.from_arrow(whole)
    if kind == "dask":
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_map(pa.Table.to_pandas, parts, enforce_metadata=False)
    for number, part in enumerate(parts):
        write_parquet(folder / f"{number}.parquet", part)
    return folder if kind == "parquet" else dd.read_parquet(folder)


@pytest.fixture(params=KINDS)
def hold(request, tmp_path_factory):
    return lambda columns: held_as(request.param, columns, tmp_path_factory.mktemp("table"))


def on_worker(dataset):
    return pickle.loads(pickle.dumps(dataset.row_columns))


def test_the_same_table_gives_the_same_fit(hold):
    counts = np.floor(X[:, 1]).astype("int64")
    gaps = np.arange(600) % 60 == 59
    keys = [f"doc {row}" for row in range(600)]
    columns = {"key": keys, "a": X[:, 0], "w": X[:, 2], "b": pa.array(counts, mask=gaps), "c": X[:, 2] > 50}
    rows = np.column_stack([X[:, 2] > 50, X[:, 0], np.where(gaps, np.nan, counts)])
    options = {"init": rows[:4], "nan_policy": "omit", "max_iter": 5, "tol": 0}
    expected = KMeans(4, **options).fit(rows, sample_weight=X[:, 2])

    dataset = open_data(hold(columns), columns=["c", "a", "b"], weights="w", ids="key")
    fitted = KMeans(4, **options).fit(dataset)
    np.testing.assert_allclose(fitted.cluster_centers_, expected.cluster_centers_, rtol=1e-12, strict=True)
    labels = np.asarray(fitted.labels_)
    assert np.flatnonzero(labels == -1).tolist() == np.flatnonzero(gaps).tolist()
    np.testing.assert_array_equal(labels[~gaps], assign(rows[~gaps], fitted.cluster_centers_)[0])
    assert fitted.feature_names_in_.tolist() == ["c", "a", "b"]
    assert on_worker(dataset).read(150, 600).to_pydict() == {"id": keys[150:]}
    with pytest.raises(InputError, match="feature 0 is 'a', not 'c'"):
        fitted.predict(open_data(hold(columns), columns=["a", "b", "c"]))


def test_nulls_in_a_dask_frame_of_integers_are_omitted(tmp_path):
    """Dask declares int64, and gives floats for the partition that has the nulls."""
    counts, gaps = X[:, :2].astype("int64"), np.arange(600) % 60 == 59
    file = write_parquet(tmp_path / "x.parquet", {"a": counts[:, 0], "b": pa.array(counts[:, 1], mask=gaps)})
    fitted = KMeans(3, nan_policy="omit", random_state=0).fit(dd.read_parquet(file))
    assert fitted.cluster_centers_.min() >= 1
    expected = np.where(gaps, -1, assign(counts, fitted.cluster_centers_)[0])
    np.testing.assert_array_equal(fitted.labels_, expected)


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dask", "dask parquet"])
def test_the_columns_of_a_frame_must_stand_where_they_did_in_the_fit(kind, tmp_path_factory):
    def frame(names):
        columns = {name: X[:, "abc".index(name)] for name in names}
        return held_as(kind, columns, tmp_path_factory.mktemp("table"))

    fitted = KMeans(3, random_state=0).fit(frame("abc"))
    np.testing.assert_array_equal(fitted.predict(frame("abc")), assign(X, fitted.cluster_centers_)[0])
    with pytest.raises(InputError, match="feature 0 is 'c', not 'a'"):
        fitted.predict(frame("cab"))


@pytest.mark.parametrize("lists", ["fixed", "list", "large"])
def test_a_table_of_nothing_but_vectors_has_a_row_for_each(hold, lists):
    np.testing.assert_array_equal(rows_of(open_data(hold({"v": list_column(X, lists)}))), X, strict=True)


def test_the_one_column_of_vectors_is_taken_and_a_missing_vector_is_a_gap(hold):
    vectors = pa.array([None if row in (0, 7) else X[row] for row in range(9)], pa.list_(pa.float32()))
    dataset = open_data(hold({"text": list("abcdefghi"), "n": range(9), "v": vectors}))
    expected = np.where(np.isin(np.arange(9), (0, 7))[:, None], np.float32("nan"), X[:9])
    np.testing.assert_array_equal(rows_of(dataset, 4), expected, strict=True)
    assert dataset.feature_names is None


def test_categories_and_decimals_of_numbers_are_the_numbers(hold):
    columns = {
        "grade": pa.array([30, 10, None, 30]).dictionary_encode(),
        "price": [Decimal("1.25"), Decimal("0.10"), None, Decimal(7)],
        "flag": [True, None, False, True],
    }
    dataset = open_data(hold(columns), columns=list(columns))
    expected = [[30, 1.25, 1], [10, 0.1, np.nan], [np.nan, np.nan, 0], [30, 7, 1]]
    np.testing.assert_array_equal(rows_of(dataset), expected)


@pytest.mark.parametrize(
    "cells",
    [
        [datetime(2024, 1, 1)] * 3,
        [date(2024, 1, 1)] * 3,
        ["1", "2", "3"],
        pa.array([1, 2, 3], pa.duration("us")),
    ],
)
def test_times_and_text_are_no_features(hold, cells):
    with pytest.raises(InputError, match=r"column 'odd'.* cannot be features"):
        open_data(hold({"a": X[:3, 0], "odd": cells}), columns=["a", "odd"])


def test_kept_columns_and_ids_keep_their_values(hold):
    columns = {
        "when": [datetime(2024, 1, day, tzinfo=UTC) for day in range(1, 7)],
        "v": list_column(X[:6]),
        "label": ["é", None, "<b>", "", "x", "y"],
        "label_input": [1, 2, 3, None, 5, 6],
        "vector": [["a"], [], None, ["b", "c"], ["d"], ["e"]],
    }
    if isinstance(hold(columns), dd.DataFrame):  # it keeps no lists, nor integers with nulls
        columns |= {"label_input": [1.5, 2, 3, None, 5, 6], "vector": list("abcdef")}
    dataset = open_data(hold(columns), ids="when", keep=["label", "label_input", "vector"])
    reader = on_worker(dataset).avoiding("vector")
    assert reader.schema.names == ["id", "label_input_input", "label_input", "vector_input"]
    expected = [columns[name] for name in ("when", "label", "label_input", "vector")]
    assert list(reader.read(1, 5).to_pydict().values()) == [cells[1:5] for cells in expected]
    assert reader.read(0, 6).take([5, 0, 5])["label_input_input"].to_pylist() == ["y", "é", "y"]
    np.testing.assert_array_equal(rows_of(dataset), X[:6])
    with pytest.raises(InputError, match="no column 'url'; it has 'when'"):
        open_data(hold(columns), keep="url")


@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow, pa.Table.to_pandas])
def test_text_of_any_layout_reaches_the_output_of_a_long_frame(convert):
    keys = pa.array(map(str, range(600)))
    texts = {"key": keys.cast(pa.string_view()), "large": keys.cast(pa.large_string())}
    frame = convert(pa.table({"v": list_column(X), "coded": keys.dictionary_encode(), **texts}))
    for name in ("coded", *texts):
        columns = on_worker(open_data(frame, ids=name, keep=name))
        assert columns.read(0, 600).take([599, 7]).to_pydict() == {"id": ["599", "7"], name: ["599", "7"]}
        assert columns.fingerprint() != open_data(frame[1:], ids=name, keep=name).row_columns.fingerprint()


def test_vectors_of_bytes_stay_narrow():
    rows = X.astype("uint8")
    np.testing.assert_array_equal(rows_of(open_data(pd.DataFrame({"v": list(rows)}))), rows, strict=True)


@pytest.mark.parametrize("extra", [1.0, "text", list(X[::-1]), [[1, 2]] * 600])
def test_a_model_passes_over_a_further_column_of_a_frame(extra):
    for frame in (pd.DataFrame(X, columns=["a", "b", "c"]), pd.DataFrame({"v": list(X)})):
        model = KMeans(3, random_state=0).fit(frame)
        found = model.predict(frame.assign(extra=extra))
        np.testing.assert_array_equal(found, assign(X, model.cluster_centers_)[0])


def test_a_slice_takes_columns_or_the_values_of_a_vector(hold):
    scalars = open_data(hold({"a": X[:, 0], "b": X[:, 1], "name": ["x"] * 600}), columns=slice(2))
    vectors = open_data(hold({"n": X[:, 2], "v": list_column(X)}), columns=slice(2))
    assert scalars.feature_names == ("a", "b")
    for dataset in (scalars, vectors):
        np.testing.assert_array_equal(rows_of(dataset), X[:, :2])


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dask"])
def test_by_default_a_frame_is_all_features(kind):
    frame = held_as(kind, {"id": range(4), "a": X[:4, 0], "truth": range(4)}, None)
    assert open_data(frame).feature_names == ("id", "a", "truth")
    dataset = open_data(frame, keep="truth")
    assert dataset.feature_names == ("id", "a")
    assert dataset.row_columns.read(2, 4).to_pydict() == {"id": [2, 3], "truth": [2, 3]}


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dask"])
def test_a_time_column_that_nobody_chose_is_refused(kind):
    with pytest.raises(InputError, match=r"column 'day' of .* holds"):
        open_data(held_as(kind, {"a": [1.0], "day": [datetime(2024, 1, 1)]}, None))


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["i1", "u2", "i4", "i8", "f4", "f8", "?"]), min_size=1, max_size=3), st.data()
)
def test_any_types_and_nulls_give_the_same_rows(tmp_path_factory, dtypes, data):
    masks = [np.array(data.draw(st.lists(st.booleans(), min_size=6, max_size=6))) for _ in dtypes]
    values = [X[:6, at].astype(dtype) for at, dtype in enumerate(dtypes)]
    columns = {f"x{at}": pa.array(each, mask=masks[at]) for at, each in enumerate(values)}
    expected = np.where(np.column_stack(masks), np.nan, np.column_stack(values).astype("float64"))
    for kind in ("pandas", "polars", "arrow", "parquet", "dask"):
        held = held_as(kind, columns, tmp_path_factory.mktemp("table"))
        np.testing.assert_array_equal(rows_of(open_data(held, columns=list(columns)), 4), expected)


def test_pandas_own_types():
    frame = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray([0, 2, 0], fill_value=0),
            "holes": pd.arrays.SparseArray([1, np.nan, 3]),
            "nullable": pd.array([1, None, 3], "UInt8"),
            "arrow": pd.array([0.5, 1, None], "float32[pyarrow]"),
            "boxed": np.array([1, None, 2.5], object),
            "swapped": np.array([1, 2, 3], ">i4"),
        },
        index=pd.Index(["p", "q", "r"], name="key"),
    )
    dataset = open_data(frame, ids="key")
    expected = [[0, 1, 1, 0.5, 1, 1], [2, np.nan, np.nan, 1, np.nan, 2], [0, 3, 3, np.nan, 2.5, 3]]
    np.testing.assert_array_equal(read_all(dataset.values, 2), expected)
    assert dataset.row_columns.read(0, 3)["id"].to_pylist() == ["p", "q", "r"]
    for odd in (pd.period_range("2024", periods=3), pd.cut([1, 2, 3], 2), pd.Categorical(["1", "2", "1"])):
        with pytest.raises(InputError, match=r"column 'odd' of .* holds"):
            open_data(frame.assign(odd=odd))
    with pytest.raises(InputError, match=r"'a' .* is one of several columns of that name"):
        open_data(pd.DataFrame(X, columns=["a", "a", "b"]), columns="a")


def test_a_saved_index_is_no_feature(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).query("a > 50")
    frame.to_parquet(tmp_path / "x.parquet")
    for held in (pa.Table.from_pandas(frame), pl.read_parquet(tmp_path / "x.parquet")):
        np.testing.assert_array_equal(rows_of(open_data(held)), frame)


def test_numbered_columns_may_shift_but_not_change_places():
    fitted = KMeans(3, random_state=0).fit(pd.DataFrame(X))
    np.testing.assert_array_equal(fitted.predict(pd.DataFrame(X, columns=[1, 2, 3])), fitted.labels_)
    with pytest.raises(InputError, match="feature 0 is '2', not '0'"):
        fitted.predict(pd.DataFrame(X)[[2, 0, 1]])


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_numbered_columns_keep_their_places_through_arrow():
    frame = pd.DataFrame(X)
    with pytest.raises(InputError, match="feature 0 is '2', not '0'"):
        KMeans(3).fit(frame).predict(pa.table(frame[[2, 0, 1]]))
    with pytest.raises(InputError, match="feature 0 is '2', not '0'"):
        KMeans(3).fit(pa.table(frame)).predict(frame[[2, 0, 1]])


def test_a_shard_whose_column_is_all_null_is_a_gap(tmp_path):
    pd.DataFrame({"v": [None, None], "n": [None, None]}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame({"v": list(X[:2]), "n": [1, 2]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"v": [np.nan], "n": pd.array([None], "string")}).to_parquet(tmp_path / "2.parquet")
    gap = [np.nan] * 3
    np.testing.assert_array_equal(rows_of(open_data(tmp_path)), [gap, gap, *X[:2], gap])
    dataset = open_data(tmp_path, columns="n", keep="n")
    np.testing.assert_array_equal(rows_of(dataset)[:, 0], [np.nan, np.nan, 1, 2, np.nan])
    assert dataset.row_columns.read(0, 5)["n"].to_pylist() == [None, None, 1, 2, None]
    with pytest.raises(InputError, match=r"row 0 of .*0\.parquet"):
        KMeans(2).fit(tmp_path)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, None], [[1], [np.nan]]),
        ([[1, 2], None], [[1, 2], [np.nan, np.nan]]),
        ([[1, 2, 3], None], [[1, 2, 3], [np.nan] * 3]),
        ([[1, 2], [3, None]], [[1, 2], [3, np.nan]]),
        (pa.array([None, [1, 2]], pa.list_(pa.int8(), 2)), [[np.nan, np.nan], [1, 2]]),
    ],
)
@pytest.mark.parametrize("statistics", [True, False])
def test_null_integers_in_parquet_are_gaps(tmp_path, cells, expected, statistics):
    file = write_parquet(tmp_path / "x.parquet", {"v": cells}, write_statistics=statistics)
    np.testing.assert_array_equal(rows_of(open_data(file)), expected)


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_a_tensor_is_read_in_c_order_or_refused(tmp_path, kind):
    def rows(images):
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
        return rows_of(open_data(held_as(kind, {"v": column}, tmp_path)))

    images = X.reshape(300, 2, 3)
    for same in (images, images[:, None]):
        np.testing.assert_array_equal(rows(same), X.reshape(300, 6))
    with pytest.raises(InputError, match="not in C order"):
        rows(images.transpose(0, 2, 1))


def test_columns_beside_vectors_must_stand_where_they_did(hold):
    columns = {"text": list_column(X), "image": list_column(X * 2), "age": X[:, 0]}
    fitted = KMeans(3, random_state=0).fit(open_data(hold(columns), columns=list(columns)))
    np.testing.assert_array_equal(
        fitted.predict(open_data(hold(columns), columns=list(columns))), fitted.labels_
    )
    with pytest.raises(InputError, match="column or variable 0 is 'image'"):
        fitted.predict(open_data(hold(columns), columns=["image", "text", "age"]))


def test_a_model_chooses_its_columns_from_parquet(tmp_path):
    file = write_parquet(tmp_path / "x.parquet", {"b": X[:, 1], "extra": X[:, 2], "a": X[:, 0]})
    fitted = KMeans(3, random_state=0).fit(open_data(file, columns=["a", "b"]))
    np.testing.assert_array_equal(fitted.predict(file), assign(X[:, :2], fitted.cluster_centers_)[0])
    with pytest.raises(InputError, match="no column 'b'"):
        fitted.predict(write_parquet(tmp_path / "y.parquet", {"a": X[:, 0], "extra": X[:, 2]}))


def test_ids_are_never_merged(tmp_path):
    ids = [-1, 2**53, 2**53 + 1, 2**63 + 1]
    write_parquet(tmp_path / "0.parquet", {"v": list_column(X[:2]), "key": pa.array(ids[:2], pa.int64())})
    write_parquet(tmp_path / "1.parquet", {"v": list_column(X[:2]), "key": pa.array(ids[2:], pa.uint64())})
    with pytest.raises(InputError, match=r"int64 in .*parquet"):
        open_data(tmp_path, ids="key")
    assert open_data(X[:4], ids=ids).row_columns.read(0, 4)["id"].to_pylist() == list(map(str, ids))
    with pytest.raises(InputError, match="has a null in column 'ids'"):
        open_data(X[:2], ids=pl.Series([2**53 + 1, None])).row_columns.read(0, 2)


@pytest.mark.parametrize("chunks", [(3, 2), (3, 1)])
@pytest.mark.parametrize(
    ("declared", "value"), [("int64", np.nan), ("uint8", 300), ("float32", 0.1), ("?", 0.5)]
)
def test_a_dask_chunk_that_its_declared_type_cannot_hold_is_refused(declared, value, chunks):
    def spoil(block, block_id=None):
        return np.full(block.shape, value) if block_id == (1, 2 // chunks[1] - 1) else block

    honest = da.ones((6, 2), dtype=declared, chunks=chunks)
    with pytest.raises(InputError, match="declared type"):
        KMeans(1).fit(honest.map_blocks(spoil, dtype=declared))
    wider = honest.map_blocks(lambda block: block.astype("float64"), dtype=declared)
    assert KMeans(1).fit(wider).cluster_centers_.tolist() == [[1, 1]]


def test_arrays_beside_the_features_are_kept_and_any_input_is_sliced(tmp_path):
    group = zarr.create_group(tmp_path / "x.zarr")
    group["x"], group["year"], group["ids"] = X, np.arange(600), np.arange(600) * 2
    np.save(tmp_path / "x.npy", X)
    for data in (tmp_path / "x.zarr", tmp_path / "x.npy", X, da.from_array(X)):
        np.testing.assert_array_equal(rows_of(open_data(data, columns=slice(1, None))), X[:, 1:])
    for path in (tmp_path / "x.zarr", tmp_path / "x.zarr/x"):
        assert on_worker(open_data(path, keep="year")).read(3, 4).to_pydict() == {"id": [6], "year": [3]}
    for options, message in [
        ({"keep": "year"}, "'keep' does not apply"),
        ({"columns": slice(5, 9)}, "0 feature"),
        ({"columns": slice("a", "b")}, "takes positions"),
    ]:
        with pytest.raises(InputError, match=message):
            open_data(X, **options)


def test_a_named_range_index_gives_the_ids(tmp_path):
    indexes = [pd.RangeIndex(10, 16, 2, name="key"), pd.Index([5, 1, 3], name="key")]
    for number, index in enumerate(indexes):
        pd.DataFrame({"a": X[:3, 0]}, index).to_parquet(tmp_path / f"{number}.parquet", row_group_size=2)
    found = on_worker(open_data(tmp_path, keep="key")).read(1, 6)
    assert found.to_pydict() == {"id": [12, 14, 5, 1, 3], "key": [12, 14, 5, 1, 3]}


def test_a_nodata_value_that_columns_round_differently_is_refused():
    frame = pd.DataFrame({"a": np.float32([1, -9999.9]), "b": [1.0, 2.0]})
    assert open_data(frame, nodata=-9999).nodata == -9999
    with pytest.raises(InputError, match="another number in 'float32', 'float64'"):
        open_data(frame, nodata=-9999.9)


def test_a_decimal_is_the_nearest_float(hold):
    prices = [Decimal(tenths) / 10 for tenths in range(-99, 100)] + [Decimal("1E-9")]
    for cells in (prices, prices[:-1]):
        dataset = open_data(hold({"price": cells}), columns="price")
        assert rows_of(dataset)[:, 0].tolist() == list(map(float, cells))


def test_a_big_endian_kept_column_stays_numbers():
    frame = pd.DataFrame({"a": [1.0, 2.0], "size": np.array([3, 4], ">i4")})
    assert on_worker(open_data(frame, keep="size")).read(0, 2)["size"].to_pylist() == [3, 4]


@pytest.mark.parametrize("cells", [[True, 0.5, 3], [2**70, 1, None], [0.5, np.True_, Decimal("0.1")]])
def test_an_object_column_of_numbers_without_one_type_is_refused(cells):
    with pytest.raises(InputError, match=r"column 'a' .* cannot be features"):
        open_data(pd.DataFrame({"a": pd.Series(cells, dtype=object), "b": [1.0, 2.0, 3.0]}))


@pytest.mark.parametrize("ids", [[1, "1"], [uuid.UUID(int=1), uuid.UUID(int=2)], [(1,), (2, 3)]])
@pytest.mark.parametrize("wrap", [list, pd.Series])
def test_ids_that_are_not_all_numbers_or_all_text_are_refused(wrap, ids):
    with pytest.raises(InputError, match="all numbers, all text or all times"):
        open_data(X[:2], ids=wrap(ids))


def test_bins_and_periods_are_kept():
    months = pd.period_range("2024-11", periods=3, freq="M")
    frame = pd.DataFrame({"a": [1.0, 2.0, 9.0], "month": months, "due": months.where([True, False, True])})
    frame["bin"] = pd.cut(frame.a, [0, 1, 5])
    found = on_worker(open_data(frame, columns="a", keep=["bin", "due"])).read(0, 3).to_pandas()
    assert found["bin"].tolist() == ["(0, 1]", "(1, 5]", None]
    assert found["due"].map(str, na_action="ignore").dropna().to_dict() == {0: "2024-11", 2: "2025-01"}
    with pytest.raises(InputError, match="cannot be ids"):
        open_data(frame, columns="a", ids="month")


def test_a_number_as_weights_or_ids_of_numbered_columns():
    frame = pd.DataFrame(X)
    with pytest.raises(InputError, match=r"may be a column or one weight.*weights='2'"):
        open_data(frame, weights=2)
    assert set(read_all(open_data(frame, weights=2.0).weights).flat) == {2}
    np.testing.assert_array_equal(read_all(open_data(frame, weights="2").weights), X[:, 2:])
    np.testing.assert_array_equal(read_all(open_data(frame, ids=2).ids), X[:, 2:])


def test_a_column_of_sparse_rows_is_refused():
    with pytest.raises(InputError, match="cannot be features"):
        open_data(pd.Series(list(sp.csr_matrix(X[:3]))))


def test_a_slice_does_not_count_the_ids(hold):
    data = hold({"key": range(600), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
    assert open_data(data, columns=slice(2), ids="key").feature_names == ("a", "b")
    assert open_data(data, columns=slice(1, 3), ids="key").feature_names == ("b", "c")
    assert open_data(data, columns=slice(-1), ids="key", keep="c").feature_names == ("a",)


def test_a_model_chooses_its_column_of_vectors(hold):
    data = hold({"title": list_column(X), "body": list_column(X[::-1].copy())})
    model = KMeans(2, random_state=0).fit(open_data(data, columns="title"))
    opened = [] if isinstance(data, dd.DataFrame) else [open_data(data, keep="title")]  # Dask keeps no lists
    for rows in (data, *opened, pd.Series(list(X))):
        np.testing.assert_array_equal(model.predict(rows), assign(X, model.cluster_centers_)[0])
    other = model.predict(open_data(data, columns="body"))
    np.testing.assert_array_equal(other, assign(X[::-1], model.cluster_centers_)[0])


def test_labels_align_with_an_opened_pandas_frame_or_series():
    frame = pd.DataFrame({"v": list(X), "w": 1.0}).sample(frac=1, random_state=0)
    model = KMeans(3, random_state=0).fit(X)
    for rows in (open_data(frame, weights="w"), frame.v):
        np.testing.assert_array_equal(model.predict_frame(rows).label.sort_index(), model.labels_)
    with pytest.raises(InputError, match=r"open_data\(..., weights='w'\)"):
        model.score(frame, sample_weight="w")


@pytest.mark.parametrize(("cell", "kind"), [(uuid.UUID(int=1), pl.Object), (2**127, pl.UInt128)])
def test_polars_types_that_arrow_lacks_are_refused(cell, kind):
    with pytest.raises(InputError, match="no type for column 'key' of the Polars frame"):
        open_data(pl.DataFrame({"key": pl.Series([cell], dtype=kind), "a": [1.0]}), keep="key")


def test_a_null_in_a_kept_list_from_duckdb_stays_a_null():
    frame = duckdb.sql("SELECT i::DOUBLE a, [nullif(i, 1), 7] z FROM range(2) t(i)").df()
    found = open_data(frame, columns="a", keep="z").row_columns.read(0, 2)
    assert found["z"].to_pylist() == [[0, 7], [None, 7]]


def test_labels_of_a_frame_whose_index_is_called_id_can_be_merged():
    frame = pd.DataFrame(X).rename_axis("id")
    labels = KMeans(2, random_state=0).fit(X).predict_frame(open_data(frame, ids="id"))
    assert len(frame.reset_index().merge(labels, on="id")) == 600


def test_nodata_must_be_one_number_in_vectors_and_numbers():
    with pytest.raises(InputError, match="is another number in 'float32', 'float64'"):
        open_data(pd.DataFrame({"v": list(X), "z": 1.0}), columns=["v", "z"], nodata=-999.9)
