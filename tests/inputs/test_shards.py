import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm.errors import InputError, StoreError
from daskkm.files.locations import Location
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import list_column, read_all, table, write_labels, write_parquet

X = table()
both_formats = pytest.mark.parametrize("suffix", ["npy", "parquet"])


def save(path, rows):
    if path.suffix == ".parquet":
        return write_parquet(path, {"vector": list_column(rows, "list")}, row_group_size=7)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, rows)
    return path


@settings(max_examples=40)
@given(
    st.sampled_from(["npy", "parquet"]),
    st.lists(st.integers(0, 100), max_size=12),
    st.sampled_from(["float16", "float32", "int8"]),
    st.integers(1, 60),
)
def test_any_sharding_gives_the_same_rows_and_blocks(tmp_path_factory, suffix, cuts, dtype, target_rows):
    folder, rows = tmp_path_factory.mktemp("shards"), table(100, 19, dtype)
    for number, shard in enumerate(np.split(rows, sorted(cuts))):
        save(folder / f"part-{number}.{suffix}", np.asfortranarray(shard) if number % 2 else shard)
    source = open_data(folder).values
    np.testing.assert_array_equal(read_all(source, target_rows), rows, strict=True)
    assert (
        source.block_edges(target_rows).tolist() == open_data(rows).values.block_edges(target_rows).tolist()
    )


@both_formats
def test_folders_and_globs_skip_markers_and_hidden_files(tmp_path, monkeypatch, suffix):
    folder = tmp_path / "données [v2] é"
    save(folder / f"day=2/part.{suffix}", X[:30])
    save(folder / f"day=10/part.{suffix}", X[30:])
    save(folder / f"_temporary/part.{suffix}", X)
    for name in (
        "_SUCCESS",
        "_metadata",
        "README.md",
        "LICENSE",
        f"day=2/._part.{suffix}",
        "day=2/.part.crc",
    ):
        (folder / name).write_text("not data")
    monkeypatch.setenv("HOME", str(tmp_path))
    sources = [
        open_data(path).values
        for path in (
            folder.as_uri(),
            f"{folder}/",
            f"~/{folder.name}",
            f"{folder}/*/*.{suffix}",
            f"{folder}/**/p*",
        )
    ]
    for source in sources:
        np.testing.assert_array_equal(read_all(source), X)
    assert len({source.fingerprint() for source in sources}) == 1
    assert open_data(f"{folder}/day=[12]/*").values.shape == (30, 6)
    assert open_data(folder).locate(31) == f"row 1 of {folder}/day=10/part.{suffix}"


@both_formats
def test_shards_of_different_types_are_widened(tmp_path, suffix):
    save(tmp_path / f"0.{suffix}", X.astype("float16"))
    save(tmp_path / f"1.{suffix}", X)
    expected = np.concatenate([X.astype("float16"), X])
    np.testing.assert_array_equal(read_all(open_data(tmp_path).values), expected, strict=True)


@both_formats
def test_a_shard_of_another_width_is_named(tmp_path, suffix):
    save(tmp_path / f"0.{suffix}", X)
    save(tmp_path / f"1.{suffix}", X[:, :5])
    with pytest.raises(InputError, match=rf"1\.{suffix} has 5 (features, but .* has|values instead of) 6"):
        read_all(open_data(tmp_path).values)


@both_formats
@pytest.mark.parametrize("length", [0, 5, 1000])
def test_a_truncated_file_is_named(tmp_path, suffix, length):
    save(tmp_path / f"0.{suffix}", X)
    file = save(tmp_path / f"1.{suffix}", X)
    opened = open_data(tmp_path).values
    os.truncate(file, length)
    for call in (lambda: open_data(tmp_path), lambda: read_all(opened)):
        with pytest.raises(StoreError, match=rf"1\.{suffix} is damaged"):
            call()


@both_formats
def test_a_later_change_is_an_error(tmp_path, suffix):
    file = save(tmp_path / f"0.{suffix}", X)
    source = open_data(tmp_path).values
    save(tmp_path / f"1.{suffix}", X)
    with pytest.raises(StoreError, match="has changed"):
        source.fingerprint()
    file.unlink()
    for call in (source.fingerprint, lambda: source.read(0, 1)):
        with pytest.raises(StoreError, match=rf"0\.{suffix} has vanished"):
            call()


def test_paths_that_hold_no_data_are_refused(tmp_path):
    (tmp_path / "x.json").write_text("1,2")
    save(tmp_path / "mixed/a.npy", X)
    save(tmp_path / "mixed/a.parquet", X)
    save(tmp_path / "delta/_delta_log/a.parquet", X)
    for marker in ("hudi/.hoodie/x", "iceberg/metadata/v1.metadata.json", "saved/dataset_dict.json"):
        save(tmp_path / f"{marker}.npy", X).rename(tmp_path / marker)
    (tmp_path / "x.nc").write_bytes(b"CDF\1" + bytes(28))
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.zip").write_text("no archive")
    for path, message in [
        ("missing.zarr", "missing.zarr does not exist"),
        ("x.json/deeper", "does not exist"),
        ("*.npy", "stands for no file in a format that is read: Zarr"),
        ("x.json", "is in no format that is read: Zarr; .npy; Parquet; CSV"),
        ("x.zip", "is no local zip file"),
        ("mixed", "both .npy and Parquet"),
        ("delta", "cannot read .*delta"),
        ("hudi", "Hudi table"),
        ("iceberg", "Iceberg table"),
        ("saved", "holds splits"),
        ("x.nc", "holds no array"),
        ("empty", "stands for no file"),
    ]:
        with pytest.raises(InputError, match=message):
            open_data(tmp_path / path)


def test_npy_oddities(tmp_path):
    np.save(tmp_path / "0.npy", np.array([]))
    with open(tmp_path / "1.NPY", "wb") as file:
        np.lib.format.write_array(file, X.astype(">f4"), version=(2, 0))
    np.testing.assert_array_equal(read_all(open_data(tmp_path).values), X, strict=True)
    with open(tmp_path / "1.NPY", "ab") as file:
        np.save(file, X)
    with pytest.raises(StoreError, match="calls for"):
        open_data(tmp_path)
    for rows, message in [(X.astype(object), "pickled"), (X[0], "2-D"), (X[:0], "0 sample")]:
        with pytest.raises(InputError, match=message):
            open_data(save(tmp_path / "odd.npy", rows))


def test_weights_and_ids_may_be_sharded_differently(tmp_path):
    ids = np.array([f"doc-{number}" for number in range(100)])
    save(tmp_path / "ids/0.npy", ids[:7])
    save(tmp_path / "ids/1.npy", ids[7:])
    write_parquet(tmp_path / "w.parquet", {"w": X[:, 0]})
    dataset = open_data(
        save(tmp_path / "x.npy", X), ids=f"{tmp_path}/ids/*.npy", weights=tmp_path / "w.parquet"
    )
    assert read_all(dataset.ids)[:, 0].tolist() == ids.tolist()
    np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
    assert len(dataset.locations) == 4


@pytest.mark.parametrize("kind", ["fixed", "list", "large", "tensor"])
def test_the_one_list_column_is_taken_with_its_ids(tmp_path, kind):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(X) if kind == "tensor" else list_column(X, kind)
    columns = {
        "meta": [{"a": 1, "b": [2, 3]}] * 100,
        "tags": [["a", "b"]] * 100,
        "id": pa.array(map(str, range(100))).dictionary_encode(),
        "w": X[:, 0],
        "vector.v1": column,
    }
    dataset = open_data(write_parquet(tmp_path / "000001_0", columns).parent, weights="w")
    assert dataset.feature_names is None
    np.testing.assert_array_equal(read_all(dataset.values), X, strict=True)
    np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
    assert read_all(dataset.ids)[:, 0].tolist() == list(map(str, range(100)))


def test_numeric_columns_are_chosen_by_name_in_any_file_order(tmp_path):
    frame = pd.DataFrame(
        {"a": [1.5, np.nan], "b": [2, 3], "c": [True, False]}, index=pd.Index([7, 3], name="key")
    )
    frame.to_parquet(tmp_path / "0.parquet")
    pd.DataFrame().to_parquet(tmp_path / "1.parquet")
    frame[["c", "b", "a"]].to_parquet(tmp_path / "2.parquet")
    with pytest.raises(InputError, match="several columns: 'a', 'b', 'c';"):
        open_data(tmp_path)
    dataset = open_data(tmp_path, columns=["c", "a"])
    assert dataset.feature_names == ("c", "a")
    np.testing.assert_array_equal(read_all(dataset.values), [[1, 1.5], [0, np.nan]] * 2)
    assert read_all(dataset.ids)[:, 0].tolist() == [7, 3, 7, 3]


def test_a_leftover_pandas_index_is_no_feature(tmp_path):
    pd.DataFrame({"a": [1.0, 2, 3]}, index=[5, 1, 9]).to_parquet(tmp_path / "x.parquet")
    dataset = open_data(tmp_path / "x.parquet")
    assert (dataset.feature_names, dataset.ids) == (("a",), None)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"v": [[1, 2], [3], [4, 5]]}, {}, "row 1 of .*x.parquet has 1 values instead of 2"),
        ({"v": [[1, 2], [3], [4, 5, 6]]}, {}, "row 1 of .*x.parquet has 1 values instead of 2"),
        (
            {"v": [[1], [2]], "id": ["a", None]},
            {"ids": "id"},
            "x.parquet has a null in column 'id'",
        ),
        ({"v": [[1]], "u": [[2]]}, {}, "several columns: 'v', 'u'"),
        ({"v": ["[1, 2]"], "label": [1]}, {}, "several columns: 'v', 'label'"),
        ({"v": [[[1]]], "label": [1]}, {}, "several columns: 'v', 'label'"),
        ({"v": ["a"]}, {}, "holds string, which cannot be features"),
        ({"v": [[1]], "s": ["a"]}, {"columns": "s"}, "'s' of .*x.parquet holds string"),
        ({"v": [[1.0]], "s": ["a"]}, {"weights": "s"}, "cannot be weights"),
        ({"v": [[1]]}, {"columns": ["w"]}, "no column 'w'; it has 'v'"),
        ({"v": [[1]]}, {"ids": "key"}, "ids 'key' are neither"),
        ({"v": [[1]]}, {"array": "v"}, "'array' does not apply to .*x.parquet; it takes 'columns'"),
        ({"v": []}, {}, "0 sample"),
    ],
)
def test_bad_parquet_is_refused(tmp_path, columns, options, message):
    with pytest.raises(InputError, match=message):
        read_all(open_data(write_parquet(tmp_path / "x.parquet", columns), **options).values)


def test_a_damaged_page_is_named(tmp_path):
    file = write_parquet(tmp_path / "x.parquet", {"v": list_column(X)}, write_page_checksum=True)
    content = bytearray(file.read_bytes())
    content[500] ^= 1
    file.write_bytes(content)
    with pytest.raises(StoreError, match=r"x\.parquet is damaged"):
        read_all(open_data(file).values)


@pytest.fixture(scope="module")
def one_huge_row_group(tmp_path_factory):
    rows = table(200_000, 96)
    path = tmp_path_factory.mktemp("huge") / "x.parquet"
    return write_parquet(path, {"v": list_column(rows, "list")}, row_group_size=len(rows)), rows


@pytest.mark.parametrize("threads", [1, 3])
def test_a_huge_row_group_is_streamed_and_not_decoded_for_every_block(
    one_huge_row_group, monkeypatch, threads
):
    path, rows = one_huge_row_group
    decoded, held, iterate = [], [], pq.ParquetFile.iter_batches

    def counting(*arguments, **options):
        for batch in iterate(*arguments, **options):
            decoded.append(len(batch))
            held.append(pa.total_allocated_bytes())
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    source, before = open_data(path).values, pa.total_allocated_bytes()
    with ThreadPoolExecutor(threads) as pool:
        blocks = list(pool.map(lambda span: source.read(*span), pairwise(source.block_edges(2000))))
    np.testing.assert_array_equal(np.concatenate(blocks), rows)
    assert sum(decoded) <= threads**2 * len(rows)
    assert max(held) - before < threads * rows.nbytes / 5
    source.close()
    assert pa.total_allocated_bytes() <= before


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("lance", "_versions", "lance"), ("deltalake", "_delta_log", "delta"), ("h5py", "x.h5", "hdf5")],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, module, name, extra):
    (tmp_path / name).write_text("content")
    name = name if "." in name else ""
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"daskkm\[{extra}\]"):
        open_data(tmp_path / name)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_dask_stack_with_files_that_an_earlier_one_left_is_read_through_dask(tmp_path, axis):
    da.to_npy_stack(tmp_path, da.ones((8, 8), chunks=2), axis)
    da.to_npy_stack(tmp_path, da.from_array(X[:4, :4], chunks=2), axis)
    with pytest.raises(InputError, match="from_npy_stack"):
        open_data(tmp_path)
    np.testing.assert_array_equal(open_data(da.from_npy_stack(tmp_path)).values.compute(), X[:4, :4])


def test_a_slice_is_refused_for_the_columns_that_only_later_shards_have(tmp_path):
    frame = pd.DataFrame(X[:4, :3], columns=["a", "b", "c"])
    frame[["a", "b"]].to_parquet(tmp_path / "0.parquet")
    frame[["a", "b"]].iloc[[3, 0, 1]].to_parquet(tmp_path / "1.parquet")  # its index is stored
    assert open_data(tmp_path, columns=slice(None)).feature_names == ("a", "b")
    frame.to_parquet(tmp_path / "2.parquet")
    assert open_data(tmp_path, columns=["a", "b"]).values.shape == (11, 2)
    with pytest.raises(InputError, match=r"0\.parquet has no column 'c'"):
        open_data(tmp_path, columns=slice(None))


def test_parts_that_the_metadata_file_does_not_list_is_refused(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0]})
    dd.from_pandas(frame, 4).to_parquet(tmp_path, write_metadata_file=True)
    open_data(tmp_path)
    dd.from_pandas(frame[:10], 2).to_parquet(tmp_path, write_metadata_file=True)
    with pytest.raises(InputError, match=r"hold 60 rows.*_metadata lists 10"):
        open_data(tmp_path)
    (tmp_path / "_metadata").write_text("another program's")
    open_data(tmp_path)


def test_an_index_that_is_the_range_of_a_whole_table_is_refused(tmp_path):
    whole = pa.table(pd.DataFrame({"a": X[:, 0], "n": range(100)}, pd.RangeIndex(1000, 1100, name="key")))
    pq.write_to_dataset(whole, tmp_path, max_rows_per_file=50, row_group_size=50)
    with pytest.raises(InputError, match=r"'key' .* only stored as the range"):
        open_data(tmp_path, columns="a")
    open_data(tmp_path, columns="a", ids="n")


def test_a_nodata_value_must_be_one_number_in_all_npy_files(tmp_path):
    for dtype in ("f4", "f8"):
        np.save(tmp_path / f"{dtype}.npy", X.astype(dtype))
    assert open_data(tmp_path, nodata=-999).nodata == -999
    with pytest.raises(InputError, match="store one type"):
        open_data(tmp_path, nodata=-999.9)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")])
@pytest.mark.parametrize("columns", ["v", "a", ["a", "b"]])
def test_a_nodata_value_must_be_one_number_in_all_parquet_files(tmp_path, dtypes, columns):
    for number, rows in enumerate(map(X.astype, dtypes)):
        write_parquet(
            tmp_path / f"{number}.parquet", {"v": list_column(rows), "a": rows[:, 0], "b": rows[:, 1]}
        )
    assert open_data(tmp_path, columns=columns, nodata=-999).nodata == -999
    with pytest.raises(InputError, match="is another number in 'float32', 'float64'"):
        open_data(tmp_path, columns=columns, nodata=-999.9)


@pytest.mark.slow
def test_periods_are_no_integers_in_a_process_that_has_not_met_one(tmp_path):
    months = pd.period_range("2020-01", periods=3, freq="M")
    pd.DataFrame({"a": [1.0, 2.0, 4.0], "month": months}).to_parquet(tmp_path / "x.parquet")
    command = "fit x.parquet -k 1 --keep month --label-format parquet -o out"
    subprocess.run([sys.executable, "-m", "daskkm", *command.split()], cwd=tmp_path, check=True)
    assert pd.read_parquet(tmp_path / "out/labels.parquet").month.tolist() == months.tolist()
    write_labels(Location(tmp_path), open_data(tmp_path / "x.parquet", keep="month"))
    assert zarr.open(tmp_path / "labels.zarr")["month"][:].tolist() == ["2020-01", "2020-02", "2020-03"]


def test_parts_that_polars_numbered_in_hexadecimal_keep_their_order(tmp_path):
    frame = pl.LazyFrame({"a": X[:12, 0], "key": range(12)})
    for count in (10, 12):
        frame.head(count).sink_parquet(pl.PartitionBy(tmp_path / str(count), max_rows_per_file=1), mkdir=True)
        np.testing.assert_array_equal(
            read_all(open_data(tmp_path / str(count), ids="key").values), X[:count, :1]
        )
