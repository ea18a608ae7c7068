"""Lance, Delta and Arrow IPC, as their own libraries write and read them."""

import json
import pickle
import shutil
import struct

import datasets
import deltalake
import duckdb
import lance
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, open_data, start_cluster
from daskkm.errors import InputError, StoreError
from tests import oracle
from tests.inputs.helpers import list_column, read_all, table, write_parquet
from tests.inputs.s3 import s3_server  # noqa: F401

X = table()
TABLE = pa.table({"key": range(100), "lang": ["de", "e n%"] * 50, "vector": list_column(X, "list")})


def keys_of(dataset, block_rows=32):
    """Checks that each row has the vector and the language of its key."""
    columns = pickle.loads(pickle.dumps(dataset.row_columns)).read(0, dataset.values.shape[0])
    keys = columns["id"].to_pylist()
    np.testing.assert_array_equal(read_all(dataset.values, block_rows), X[keys], strict=True)
    assert columns["lang"].to_pylist() == TABLE["lang"].take(keys).to_pylist()
    return keys


def opened(data, **options):
    return open_data(data, ids="key", keep="lang", **options)


@settings(max_examples=15)
@given(st.sets(st.integers(0, 99), min_size=1, max_size=60), st.integers(1, 60))
def test_deleted_rows_of_lance_are_gone(tmp_path_factory, deleted, block_rows):
    path = tmp_path_factory.mktemp("lance")
    stored = lance.write_dataset(TABLE, path, max_rows_per_file=30)
    stored.delete(f"key IN ({', '.join(map(str, deleted))})")
    for data in (path, stored):
        assert keys_of(opened(data), block_rows) == sorted(set(range(100)) - deleted)


def test_the_ids_of_lance_are_its_column_or_its_row_ids(tmp_path):
    stored = lance.write_dataset(TABLE, tmp_path / "a", max_rows_per_file=30)
    stored.delete("key = 3")
    expected = stored.to_table(columns=[], with_row_id=True)["_rowid"]
    assert open_data(tmp_path / "a").row_columns.read(0, 99)["id"].to_pylist() == expected.to_pylist()
    lance.write_dataset(pa.table({"id": [7, 5], "a b": list_column(X[:2])}), tmp_path / "b")
    assert open_data(tmp_path / "b").row_columns.read(0, 2)["id"].to_pylist() == [7, 5]
    lance.write_dataset(pa.table({"id": [7, None], "v": list_column(X[:2])}), tmp_path / "c")
    with pytest.raises(InputError, match="has a null in column 'id'"):
        open_data(tmp_path / "c")


def test_lance_stays_at_the_version_that_was_opened(tmp_path):
    stored = lance.write_dataset(TABLE, tmp_path / "x")
    dataset = opened(tmp_path / "x")
    before = dataset.values.fingerprint()
    stored.delete("key < 50")
    assert (keys_of(dataset), dataset.values.fingerprint()) == (list(range(100)), before)
    assert keys_of(opened(lance.dataset(tmp_path / "x", version=1))) == list(range(100))
    assert opened(tmp_path / "x").values.fingerprint() != before
    shutil.rmtree(tmp_path / "x")
    lance.write_dataset(TABLE, tmp_path / "x")
    with pytest.raises(StoreError, match="has changed"):
        dataset.values.fingerprint()


def test_delta_is_read_at_its_current_snapshot(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE[:60], partition_by=["lang"])
    first = opened(tmp_path)
    deltalake.write_deltalake(
        tmp_path, TABLE[60:].append_column("note", [["new"] * 40]), mode="append", schema_mode="merge"
    )
    deltalake.DeltaTable(tmp_path).delete("key % 7 = 0")
    expected = deltalake.DeltaTable(tmp_path).to_pyarrow_dataset().to_table()
    for data in (tmp_path, deltalake.DeltaTable(tmp_path)):
        assert keys_of(opened(data)) == expected["key"].to_pylist()
    assert (
        open_data(tmp_path, keep="note").row_columns.read(0, len(expected))["note"].to_pylist()
        == expected["note"].to_pylist()
    )
    first.values.fingerprint()
    for dataset in (first, opened(deltalake.DeltaTable(tmp_path, version=0))):
        assert sorted(keys_of(dataset)) == list(range(60))


def z85(content):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = np.frombuffer(content + bytes(-len(content) % 4), ">u4").tolist()
    return "".join(digits[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def write_as_databricks(folder, deleted, mapping="none"):
    """With a deletion vector or column mapping, by the Delta protocol, since deltalake writes neither."""
    prefix = "col-" if mapping == "name" else ""
    file = write_parquet(
        folder / "part 0.parquet",
        {prefix + name: TABLE[name] for name in TABLE.column_names},
        row_group_size=16,
    )
    vector = {"type": "array", "elementType": "float", "containsNull": True}
    fields = [
        {"name": name, "type": kind, "nullable": True, "metadata": {}}
        | (
            {"metadata": {"delta.columnMapping.id": at, "delta.columnMapping.physicalName": prefix + name}}
            if prefix
            else {}
        )
        for at, (name, kind) in enumerate({"key": "long", "lang": "string", "vector": vector}.items(), 1)
    ]
    # One roaring bitmap of one container, which lists its values.
    bitmap = struct.pack(
        f"<IQIIIHHI{len(deleted)}H", 1681511377, 1, 0, 12346, 1, 0, len(deleted) - 1, 16, *sorted(deleted)
    )
    features = ["deletionVectors", "columnMapping"]
    actions = {
        "protocol": {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": features,
            "writerFeatures": features,
        },
        "metaData": {
            "id": "table",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": [],
            "configuration": {"delta.columnMapping.mode": mapping, "delta.columnMapping.maxColumnId": "3"},
        },
        "add": {
            "path": "part%200.parquet",
            "partitionValues": {},
            "size": file.stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": json.dumps({"numRecords": 100}),
            "deletionVector": {
                "storageType": "i",
                "pathOrInlineDv": z85(bitmap),
                "sizeInBytes": len(bitmap),
                "cardinality": len(deleted),
            },
        },
    }
    (folder / "_delta_log").mkdir()
    (folder / f"_delta_log/{0:020}.json").write_text(
        "\n".join(json.dumps({key: actions[key]}) for key in actions)
    )
    return folder


@settings(max_examples=15)
@given(st.sets(st.integers(0, 99), min_size=1, max_size=60), st.integers(1, 60))
def test_the_deletion_vectors_of_delta_apply(tmp_path_factory, deleted, block_rows):
    folder = write_as_databricks(tmp_path_factory.mktemp("delta"), deleted)
    assert keys_of(opened(folder), block_rows) == sorted(set(range(100)) - deleted)


def test_column_mapping_is_refused(tmp_path):
    with pytest.raises(InputError, match="has column mapping"):
        open_data(write_as_databricks(tmp_path, {1}, "name"))


def write_stream(path, content):
    with pa.ipc.new_stream(path, content.schema) as writer:
        writer.write_table(content, 7)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=45),
        lambda path: pyarrow.feather.write_feather(TABLE, path, compression="uncompressed", chunksize=7),
        lambda path: pl.from_arrow(TABLE).write_ipc(path),
        lambda path: write_stream(path, TABLE),
        lambda path: write_stream(path, TABLE.set_column(1, "lang", TABLE["lang"].dictionary_encode())),
    ],
)
def test_arrow_ipc(tmp_path, write):
    write(str(tmp_path / "x.arrow"))
    assert keys_of(opened(tmp_path / "x.arrow")) == list(range(100))
    (tmp_path / "x.arrow").write_bytes((tmp_path / "x.arrow").read_bytes()[:-100])
    with pytest.raises(StoreError, match=r"x\.arrow is damaged"):
        open_data(tmp_path)


def test_hugging_face_datasets_keep_their_order(tmp_path):
    shuffled = datasets.Dataset(TABLE).shuffle(seed=0)
    datasets.DatasetDict(train=shuffled, test=shuffled.select(range(5))).save_to_disk(
        tmp_path, num_shards={"train": 3, "test": 1}
    )
    shutil.copy(next((tmp_path / "test").glob("*.arrow")), tmp_path / "train/cache-1.arrow")
    for data in (shuffled, tmp_path / "train", datasets.load_from_disk(str(tmp_path / "train"))):
        assert keys_of(opened(data)) == list(shuffled["key"])
    for data in (tmp_path, datasets.load_from_disk(str(tmp_path))):
        with pytest.raises(InputError, match=r"folder of one: 'test', 'train'|dataset of one split"):
            open_data(data)


def test_whatever_has_arrows_stream_interface_is_a_frame():
    with duckdb.connect() as connection:
        for data in (TABLE.to_reader(), connection.from_arrow(TABLE)):
            assert keys_of(opened(data)) == list(range(100))


def write_all(folder):
    lance.write_dataset(TABLE, folder / "lance", max_rows_per_file=30).delete("key = 4")
    write_as_databricks(folder / "delta", {4})
    live = TABLE.filter(np.arange(100) != 4)
    write_stream(str(folder / "x.arrow"), live)
    pd.DataFrame(np.delete(X, 4, 0).astype(float)).assign(key=live["key"], lang=live["lang"]).to_csv(
        folder / "x.csv", header=[*"abcdef", "key", "lang"], index=False
    )
    return ["lance", "delta", "x.arrow", "x.csv"]


def check_fit(dataset):
    model = KMeans(4, random_state=0).fit(dataset)
    found = model.predict_frame(dataset).compute()
    assert found["id"].tolist() == [key for key in range(100) if key != 4]
    np.testing.assert_array_equal(found["label"], oracle.assign(X[found["id"]], model.cluster_centers_)[0])


@pytest.mark.slow
def test_workers_read_them_for_themselves(tmp_path):
    names = write_all(tmp_path)
    with start_cluster({"kind": "local", "workers": 2, "threads": 1, "memory_limit": "1GB"}):
        for name in names:
            check_fit(opened(tmp_path / name))


@pytest.mark.slow
def test_they_are_read_from_s3(tmp_path, s3_server):  # noqa: F811
    names = write_all(tmp_path)
    root, options = (
        s3_server.upload(tmp_path, "tables"),
        s3_server.options | {"client_kwargs": {"region_name": "us-east-1"}},
    )
    for name in names:
        check_fit(opened(f"{root}/{name}", storage_options=options))
