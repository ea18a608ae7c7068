"""Lists of files, tables beside the rows, Hive's keys, lazy results, and what refusals say."""

import json

import h5py
import lance
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr

from daskkm import KMeans, find_duplicates, open_data
from daskkm.errors import InputError
from daskkm.files.failures import Verdict, judge
from daskkm.files.locations import Location
from tests import oracle
from tests.inputs.helpers import list_column, read_all, table, write_parquet
from tests.product.commands import centers, labels

X = table()


@pytest.mark.parametrize("suffix", ["npy", "parquet", "zarr"])
def test_several_paths_are_shards_in_the_order_given(command, tmp_path, suffix):
    paths = [tmp_path / f"{name}.{suffix}" for name in "bca"]
    for path, rows in zip(paths, np.split(X, [30, 45]), strict=True):
        if suffix == "parquet":
            write_parquet(path, {"v": list_column(rows)})
        else:
            np.save(path, rows) if suffix == "npy" else zarr.create_array(path, data=rows)
    np.testing.assert_array_equal(read_all(open_data(paths).values), X, strict=True)
    (tmp_path / "_SUCCESS").touch()
    command("fit", *paths, "_SUCCESS", "-k", 3, "-o", "out").succeeded()
    np.testing.assert_array_equal(labels("out"), oracle.assign(X, centers("out"))[0])
    (tmp_path / "job.yaml").write_text(
        json.dumps({"model": "out", "input": [each.name for each in paths], "output": "again"})
    )
    command("run", "job.yaml").succeeded()
    np.testing.assert_array_equal(labels("again"), labels("out"))
    with pytest.raises(InputError, match="in different formats"):
        open_data([paths[0], tmp_path / "out/model.npz"])


def test_metadata_lies_beside_the_rows(command, tmp_path):
    urls = [f"image-{row}.png" for row in range(100)]
    (tmp_path / "emb").mkdir()
    for number, part in enumerate(np.split(np.arange(100), [30])):
        np.save(f"emb/{number}.npy", X[part])
        write_parquet(
            tmp_path / f"meta/{number}.parquet", {"url": np.array(urls)[part], "w": X[part, 0], "label": part}
        )
    fit = (
        "fit",
        "emb",
        "-k",
        1,
        "--label-format",
        "parquet",
        "--ids",
        "url",
        "--weights",
        "w",
        "--keep",
        "label",
    )
    command(*fit, "--metadata", "meta", "-o", "out").succeeded()
    found = pd.read_parquet("out/labels.parquet")
    assert (found["id"].tolist(), found["label_input"].tolist()) == (urls, list(range(100)))
    np.testing.assert_allclose(centers("out")[0], np.average(X, 0, X[:, 0]), rtol=1e-6)
    command(*fit, "--metadata", "meta/0.parquet", "-o", "short").refused("30 rows in")
    command(*fit, "--metadata", "emb", "-o", "odd").refused("emb")
    command(*fit, "--metadata", "meta", "-o", "meta/out").refused("lies inside the input")
    dataset = open_data(
        pa.table({"v": list_column(X), "n": range(100)}), metadata="meta", keep=["url", "n", "w"]
    )
    assert dataset.row_columns.schema.names == ["id", "url", "n", "w"]
    assert open_data(X, metadata=pd.DataFrame({"key": urls}), ids="key").ids.read(3, 4).tolist() == [
        [urls[3]]
    ]


def test_the_keys_of_hive_folders_are_columns(tmp_path):
    folders = {
        "lang=de/year=2024": X[:2],
        "lang=pt%2FBR/year=2025": X[2:3],
        "lang=xx/year=__HIVE_DEFAULT_PARTITION__": X[3:4],
    }
    for folder, rows in folders.items():
        write_parquet(tmp_path / folder / "part.parquet", {"a": rows[:, 0]})
    for data in (tmp_path, sorted(tmp_path.rglob("*.parquet"))):
        dataset = open_data(data, keep=["lang", "year"])
        found = dataset.row_columns.read(1, 4).to_pydict()
        assert found == {"id": [1, 2, 3], "lang": ["de", "pt/BR", "xx"], "year": [2024, 2025, None]}
    assert open_data(tmp_path).feature_names == ("a",)
    assert open_data(write_parquet(tmp_path / "id=7/part.parquet", {"a": X[:, 0]})).ids is None


@pytest.mark.parametrize("make", ["duplicates", "labels"])
def test_a_lazy_result_is_an_input(tmp_path, make):
    rows = np.vstack([X - 50, X[:30] - 50])
    dataset = open_data(write_parquet(tmp_path / "x.parquet", {"e": list_column(rows)}), keep="e")
    if make == "duplicates":
        frame = find_duplicates(dataset, 0.999)
        chosen = frame[frame.keep]
    else:
        frame = KMeans(2, random_state=0).fit(dataset).predict_frame(dataset)
        chosen = frame[frame.id < 100]
    again = open_data(chosen, ids="id")
    model = KMeans(3, random_state=0).fit(again)
    found = model.predict_frame(again).compute()
    assert found["id"].tolist() == list(range(100))
    np.testing.assert_array_equal(found["label"], oracle.assign(rows[:100], model.cluster_centers_)[0])


def test_a_kept_list_of_string_views(tmp_path):
    tags = pa.array([["a", "b"], [], None] * 2, pa.list_(pa.string_view()))
    columns = {"v": list_column(X[:6]), "tags": tags}
    for data in (pa.table(columns), write_parquet(tmp_path / "x.parquet", columns)):
        found = KMeans(2).fit(X).predict_frame(open_data(data, keep="tags"))
        found = found if isinstance(found, pd.DataFrame) else found.compute()
        assert [None if each is None else list(each) for each in found["tags"]] == tags.to_pylist()


def test_nan_in_a_table_is_named_by_its_column_with_the_flag_to_type(command, tmp_path):
    frame = pd.DataFrame({"age": X[:, 0], "income": np.where(np.arange(100) == 7, np.nan, X[:, 1])})
    frame.to_csv("x.csv", index=False)
    command("fit", "x.csv", "-k", 2, "-o", "out").refused(
        "row 7 contains NaN in 'income'", "--nan-policy omit"
    )
    with pytest.raises(InputError, match=r"row 7 contains NaN in 'income'.*nan_policy=.omit"):
        KMeans(2).fit(frame)


def test_two_containers_of_one_azure_account_are_two_places():
    """Only their names are compared, so no request is made."""
    raw, results = (Location(f"abfs://{name}@account.dfs.core.windows.net/emb") for name in ("raw", "res"))
    assert not (results / "k4").resolved().startswith(raw.resolved())
    assert (raw / "k4").resolved().startswith(raw.resolved())
    assert str(raw).startswith("abfs://raw@account")
    assert "sesame" not in str(Location("abfs://raw:sesame@account/emb"))


def test_a_refusal_by_gcsfs_is_not_tried_again():
    assert judge(OSError("Forbidden: b/bucket/o/x.npy\nno storage.objects.get access")) is Verdict.FAIL
    assert judge(OSError("Connection lost")) is Verdict.RETRY


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (10**15, 6), "chunks": (10**6, 6), "fillvalue": np.nan},
        {"shape": (10**11, 6), "chunks": (1, 6), "fillvalue": np.nan},
        {"shape": (10, 10**13), "chunks": (1, 10**6)},
        {"shape": (10**11, 6)},
    ],
)
def test_an_hdf5_header_with_a_huge_shape_is_refused(command, options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", dtype="f4", **options)
    for flags in ([], ["--absent", "fill"]):
        command("fit", "x.h5", "-k", 2, *flags, "-o", "out").refused("x.h5")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["distinct", "repeated", "arrow", "lance"])
def test_long_kept_texts_make_the_blocks_short_wherever_they_lie(command, tmp_path, form):
    n_rows, rng = 1200, np.random.default_rng(0)
    long = [rng.bytes(50_000).hex() for _ in range(2 if form == "repeated" else 600)]
    texts = ["short"] * 600 + [long[row % len(long)] for row in range(600)]
    content, path = pa.table({"v": list_column(table(n_rows)), "text": texts}), tmp_path / f"x.{form}"
    if form == "lance":
        lance.write_dataset(content, path)
    elif form == "arrow":
        pyarrow.feather.write_feather(content, path, chunksize=300)
    else:
        path = write_parquet(
            tmp_path / "x.parquet", content, row_group_size=n_rows if form == "repeated" else 300
        )
    np.save("centers.npy", X[:3])
    command(
        "predict", "centers.npy", path, "--keep", "text", "--label-format", "parquet", "-o", "out"
    ).succeeded()
    blocks = [pq.read_table(part) for part in sorted((tmp_path / "out/labels.parquet").iterdir())]
    assert pa.concat_tables(blocks)["text"].to_pylist() == texts
    assert max(block.nbytes for block in blocks) < 2**25 < content.nbytes
