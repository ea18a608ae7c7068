import json
import shutil

import h5py
import numpy as np
import pytest
import zarr

from daskkm.errors import InputError
from daskkm.inputs.dataset import open_data
from tests.inputs.helpers import list_column, read_all, table, write_parquet
from tests.inputs.s3 import s3_server  # noqa: F401

X = table()
MARKS = {
    "Delta": "_delta_log/0.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/v1.metadata.json",
}
INTO_A_TABLE = [
    "",
    "t/day=a",
    "t/**/*.parquet",
    "t/day=*",
    "*/day=a/*.parquet",
    "t/day=a/*",
    "**/*.parquet",
]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, rows) if path.suffix == ".npy" else write_parquet(path, {"v": list_column(rows)})


def write_lake(folder, kind):
    for name in ("t/day=a/old.parquet", "t/day=a/new.parquet", "two/plain.parquet"):
        save(folder / name, X)
    (folder / "t" / MARKS[kind]).parent.mkdir()
    (folder / "t" / MARKS[kind]).write_text("{}")
    return folder


@pytest.mark.parametrize("kind", MARKS)
def test_every_way_into_a_table_format_is_refused(tmp_path, kind):
    lake = write_lake(tmp_path / "lake", kind)
    (tmp_path / "link").symlink_to(lake / "t/day=a")
    for path in [
        *(f"{lake}/{name}" for name in INTO_A_TABLE),
        tmp_path / "link",
        sorted(lake.glob("t/*/*.parquet")),
    ]:
        with pytest.raises(InputError, match=f"lake/t is an? {kind} table"):
            open_data(path)
    for name in ("two", "*/plain.parquet", "**/plain.parquet", "t/day=a/new.parquet"):
        np.testing.assert_array_equal(read_all(open_data(f"{lake}/{name}").values), X)


def test_a_table_format_on_s3_is_refused(tmp_path, s3_server):  # noqa: F811
    lake = s3_server.upload(write_lake(tmp_path, "Delta"), "lake")
    for name in INTO_A_TABLE[:4]:
        with pytest.raises(InputError, match="lake/t is a Delta table"):
            open_data(f"{lake}/{name}", storage_options=s3_server.options)


@pytest.mark.parametrize("pattern", ["", "*/*.npy", "**/*.npy"])
def test_a_file_is_read_once_however_many_links_lead_to_it(tmp_path, pattern):
    save(tmp_path / "v1/a.npy", X[:50])
    save(tmp_path / "v1/b.npy", X[50:])
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/0.npy").symlink_to("b.npy")
    (tmp_path / "v1/up").symlink_to("..")
    np.testing.assert_array_equal(read_all(open_data(f"{tmp_path}/{pattern}").values), X)


def test_equal_files_are_both_read(tmp_path):
    save(tmp_path / "a.npy", X)
    shutil.copy2(tmp_path / "a.npy", tmp_path / "b.npy")
    assert open_data(tmp_path).values.shape == (200, 6)


def test_files_of_one_vector_each_are_rows(tmp_path):
    for number, row in enumerate(X[:12]):
        save(tmp_path / f"{number}.npy", row if number != 3 else row[None])
    for path in (tmp_path, tmp_path / "*.npy"):
        np.testing.assert_array_equal(read_all(open_data(path).values, 5), X[:12])
    save(tmp_path / "12.npy", X[0, :5])
    with pytest.raises(InputError, match=r"12\.npy has 5 features"):
        open_data(tmp_path)
    save(tmp_path / "12.npy", X[:6])  # the others may now be a label for each of its rows
    with pytest.raises(InputError, match=r"0\.npy must be 2-D"):
        open_data(tmp_path)


def test_id_shards_are_not_widened_to_floats(tmp_path):
    save(tmp_path / "0.npy", np.arange(50, dtype=np.int64) + 2**62)
    save(tmp_path / "1.npy", np.arange(50, dtype=np.uint64) + 2**63)
    with pytest.raises(InputError, match=r"ids are .*int64 in .*\.npy and .*no type holds them all"):
        open_data(X, ids=tmp_path)


def test_folder_markers_of_emr_are_passed_over(tmp_path):
    save(tmp_path / "2024_01/part.parquet", X)
    (tmp_path / "2024_01_$folder$").touch()
    np.testing.assert_array_equal(read_all(open_data(tmp_path).values), X)


def test_a_path_leads_into_a_file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.update({"obsm/X_pca": X, "obsm/spatial": X[:, :2], "one/x": X, "w": X[:, 0]})
    for name, options in [("obsm/X_pca", {}), ("obsm", {"array": "X_pca"}), ("one/", {})]:
        dataset = open_data(f"{tmp_path}/x.h5/{name}", weights=f"{tmp_path}/x.h5/w", **options)
        np.testing.assert_array_equal(read_all(dataset.values), X)
        np.testing.assert_array_equal(read_all(dataset.weights), X[:, :1])
    with pytest.raises(InputError, match="has no array 'obsm/X_umap'"):
        open_data(f"{tmp_path}/x.h5/obsm/X_umap")
    save(tmp_path / "x.npy", X)
    with pytest.raises(InputError, match="does not exist"):
        open_data(f"{tmp_path}/x.npy/a")


def test_types_that_numpy_lacks_may_lie_elsewhere_in_the_file(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
        # What PyTables writes for a table with a Time64Col.
        record, space = h5py.h5t.create(h5py.h5t.COMPOUND, 8), h5py.h5s.create_simple((3,))
        record.insert(b"when", 0, h5py.h5t.UNIX_D64LE)
        h5py.h5d.create(file.id, b"log", record, space)
        h5py.h5a.create(file["x"].id, b"made", h5py.h5t.UNIX_D64LE, space)
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "x.h5").values), X)


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((4, 2), (0, 2), "no length can be 0"),
        ((10**15, 2), (1, 2), "past the limit"),
        ((10**11, 2), (1, 2), "more than"),
    ],
)
def test_impossible_chunks_are_refused(tmp_path, shape, chunks, message):
    zarr.create_array(tmp_path, shape=shape, chunks=(1, 2), dtype="f4", zarr_format=2)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps({**metadata, "chunks": chunks}))
    with pytest.raises(InputError, match=message):
        open_data(tmp_path)
