"""Delimited text as people save it gives the clean file's rows, or a message that names the cause."""

import gzip
import shutil
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, open_data
from daskkm.errors import InputError, StoreError
from tests import oracle
from tests.inputs.helpers import read_all, table
from tests.product.commands import centers, labels

CLEAN = 'id,town,age,income\n007,Zürich,31,1.5\n12,"Bern, BE",45,-2.25\n3,NA,27,1e3\n'
SEMICOLONS = "id;town;age;income\n007;Zürich;31;1,5\n12;Bern, BE;45;-2,25\n3;NA;27;1e3\n"
ROWS = [[31, 1.5], [45, -2.25], [27, 1000]]
BESIDE = {"id": ["007", "12", "3"], "town": ["Zürich", "Bern, BE", "NA"]}


def saved(folder, content, name="x.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace("\n", "\r\n", 2).rstrip(), {}),
        ("\ufeff" + CLEAN, {}),
        ("\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        (CLEAN.replace("\n", "\n  \n"), {}),
        (SEMICOLONS.replace(";", "; "), {"decimal": ","}),
        (CLEAN.replace("age,", " age , ").replace("31,", " 31 , "), {}),
        (SEMICOLONS.replace("1,5", "1.5").replace("2,25", "2.25"), {}),
        (SEMICOLONS.replace(";", "\t"), {"decimal": ","}),
        (SEMICOLONS, {"decimal": ","}),
        ("Customers, by town\n\n" + CLEAN, {"skip_rows": 1}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_the_same_table_however_it_was_saved(tmp_path, content, options):
    dataset = open_data(saved(tmp_path, content), keep="town", **options)
    assert dataset.feature_names == ("age", "income")
    assert read_all(dataset.values).tolist() == ROWS
    assert dataset.row_columns.read(0, 3).to_pydict() == BESIDE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SEMICOLONS, "'income' .* '1,5' is no number.*--decimal ,"),
        (CLEAN.replace("45", "4S"), "'age' .* '4S' is no number"),
        (CLEAN + CLEAN, "'age' .* 'age' is no number"),
        ("Customers\n" + CLEAN, r"line 2 of .*x\.csv.*--skip-rows"),
        ("Customers,,,\n" + CLEAN, "'Customers,,,'.*--skip-rows"),
        (CLEAN + "4,Sion,50\n", r"line 5 of .*x\.csv has a stray quote, or not the 4 cell"),
        (CLEAN.encode("cp1252"), "not text in UTF-8.*--encoding"),
        (CLEAN.encode("utf-16"), "not text in UTF-8.*--encoding"),
        (CLEAN.encode("utf-16-le").replace(b"\xfc", b"u"), "not text in UTF-8.*--encoding"),
        ("town,400,410,420\nSion,0.5,0.25,0.75\n", "may be names or data.*--header"),
        ("1.5,oops,2.5\n1.5,2.5,3.5\n", "may be names or data.*--no-header"),
        ("id,town,age\n", "0 sample"),
        ("\n\n", "has no rows"),
    ],
)
def test_what_cannot_be_read_as_it_is_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        open_data(saved(tmp_path, content), keep="town")
    assert "\n" not in str(refusal.value)


def test_a_point_is_no_decimal_mark_beside_a_decimal_comma(tmp_path):
    with pytest.raises(InputError, match=r"'1\.234' is no number"):
        open_data(saved(tmp_path, "a;b\n1.234;2,5\n"), decimal=",")


@settings(max_examples=25)
@given(
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from(",;\t| "),
    st.sampled_from(["f8", "i8"]),
    st.booleans(),
)
def test_a_file_without_a_header_loses_no_row(tmp_path_factory, n_rows, width, delimiter, dtype, packed):
    rows, path = table(n_rows, width, dtype), tmp_path_factory.mktemp("text") / ("x.csv" + ".gz" * packed)
    np.savetxt(path, rows, "%d" if dtype == "i8" else "%.18e", delimiter)
    dataset = open_data(path)
    np.testing.assert_array_equal(read_all(dataset.values), rows, strict=True)
    assert dataset.feature_names is None


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("columns", [None, list("abcdef")])
def test_what_pandas_writes(tmp_path, index, columns):
    rows = table(dtype="f8")
    pd.DataFrame(rows, np.arange(100) * 2, columns).to_csv(tmp_path / "x.csv", index=index)
    dataset = open_data(tmp_path / "x.csv")
    np.testing.assert_array_equal(read_all(dataset.values), rows)
    assert dataset.row_columns.read(1, 2)["id"].to_pylist() == [2 if index else 1]


def test_types_follow_every_row_and_not_the_first(tmp_path):
    text = "a,b,c,d\n" + "1,2,true,01\n" * 50_000 + "0.5,n/a,False,3\n"
    rows = read_all(open_data(saved(tmp_path, text)).values, 10_000)
    np.testing.assert_array_equal(rows[-2:], [[1, 2, 1, 1], [0.5, np.nan, 0, 3]])
    with pytest.raises(InputError, match=r"'a' .* 'oops' is no number"):
        open_data(saved(tmp_path, text + "oops,1,true,1\n"))


def test_shards_are_matched_by_their_headers(tmp_path):
    saved(tmp_path, gzip.compress(b"a\tb\n1\t2\n"), "part-2.tsv.gz")
    saved(tmp_path, "b,a\n4.5,3\n", "part-10.csv")
    dataset = open_data(tmp_path)
    assert read_all(dataset.values).tolist() == [[1, 2], [3, 4.5]]
    assert dataset.locate(1) == f"row 0 of {tmp_path}/part-10.csv"
    saved(tmp_path, "a,b,c\n1,2,3\n", "part-11.csv")
    with pytest.raises(InputError, match=r"part-2\.tsv\.gz has no column 'c'"):
        open_data(tmp_path)


def test_the_commands_read_it_and_a_model_chooses_its_columns(command, tmp_path):
    frame = pd.DataFrame(table(dtype="f8")[:, :3], columns=["a", "b", "c"])
    frame.to_csv("x.csv", sep=";", decimal=",", index=False)
    frame.assign(note="x")[["c", "note", "a", "b"]].to_csv("later.csv", index=False)
    command("fit", "x.csv", "-k", 3, "--decimal", ",", "-o", "fit").succeeded()
    command("predict", "fit", "later.csv", "-o", "out").refused("--decimal .")
    command(
        "predict", "fit", "later.csv", "--decimal", ".", "--label-format=parquet", "-o", "out"
    ).succeeded()
    command("predict", "fit", "x.csv", "-o", "again").succeeded()
    expected = oracle.assign(frame.to_numpy(), centers("fit"))[0]
    np.testing.assert_array_equal(pd.read_parquet("out/labels.parquet")["label"], expected)
    np.testing.assert_array_equal(labels("again"), expected)
    np.save("x.npy", frame)
    command("fit", "x.npy", "-k", 3, "--skip-rows", 1, "-o", "other").refused("is for delimited text")


def test_the_scratch_copy_is_made_once_and_goes_with_the_process(tmp_path):
    path, scratch = saved(tmp_path, "a,b\n1,2\n3,4\n"), tmp_path / "scratch"
    script = "import daskkm, dask, os, sys; dask.config.set({'daskkm.scratch': sys.argv[2]})\n"
    script += (
        "daskkm.open_data(sys.argv[1]); daskkm.open_data(sys.argv[1]); print(len(os.listdir(sys.argv[2])))"
    )
    run = subprocess.run([sys.executable, "-c", script, path, scratch], capture_output=True, check=True)
    assert (run.stdout.split(), list(scratch.iterdir())) == ([b"1"], [])


def test_a_changed_file_and_a_copy_that_a_worker_cannot_see_are_errors(tmp_path):
    path = saved(tmp_path, "a,b\n1,2\n3,4\n")
    with dask.config.set({"daskkm.scratch": str(tmp_path / "scratch")}):
        model = KMeans(2).fit(path)
        saved(tmp_path, "a,b\n1,2\n3,4\n5,6\n")
        with pytest.raises(StoreError, match="has changed"):
            model.labels_.compute()
        dataset = open_data(path)
    shutil.rmtree(tmp_path / "scratch")
    with pytest.raises(StoreError, match=r"set daskkm\.scratch"):
        KMeans(2).fit(dataset)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        ([2019, 2020, 2021], "i8"),
        ([2019, 2021, 2025], "i8"),
        ([2021, 2020, 2019], "f8"),
        ([2020, 2021], "f8"),
        ([40.0, 40.5, 41.0, 41.5], "f8"),
    ],
)
def test_a_header_of_numbers_is_never_a_row(tmp_path, names, dtype, index):
    rows, path = table(40, len(names), dtype), tmp_path / "x.csv"
    pd.DataFrame(rows, columns=names).to_csv(path, index=index)
    with pytest.raises(InputError, match="may be names or data"):
        open_data(path)
    model = KMeans(3, random_state=0).fit(open_data(path, header=True))
    np.testing.assert_array_equal(model.predict(path), oracle.assign(rows, model.cluster_centers_)[0])


@pytest.mark.parametrize("content", ["0,1\n0.5,0.25\n2.5,1.5\n", "0,1,2\n7,0,3\n1,9,4\n"])
def test_a_first_row_that_counts_from_zero_may_be_either(tmp_path, content):
    with pytest.raises(InputError, match="may be names or data"):
        open_data(saved(tmp_path, content))


@pytest.mark.parametrize(
    "ids",
    [
        [-8123456789012345678, -8123456789012345679],
        ["-18123456789012345678", "-18123456789012345679"],
        ["2101.00010", "2101.10000"],
        ["1e5", "100000"],
        ["+4912", "4912"],
    ],
)
def test_ids_are_as_they_were_written(tmp_path, ids):
    rows = "{},+1,2.5\n{},3,4.5\n".format(*ids)
    apart = saved(tmp_path, "key\n{}\n{}\n".format(*ids), "ids.csv")
    for dataset in (
        open_data(saved(tmp_path, "id,a,b\n" + rows)),
        open_data(saved(tmp_path, "key,a,b\n" + rows, "y.csv"), ids="key"),
        open_data(np.array([[1, 2.5], [3, 4.5]]), ids=apart),
    ):
        assert dataset.row_columns.read(0, 2)["id"].to_pylist() == ids
        assert dataset.values.read(0, 2).tolist() == [[1, 2.5], [3, 4.5]]


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("\ufeffid,a\n7,1.5\n8,2.5\n", {"encoding": "utf-8"}, [[1.5], [2.5]]),
        ("1,5\n2,5\n", {"decimal": ","}, [[1.5], [2.5]]),
        ("a b\n1,5 3,5\n2,5 4,5\n", {"decimal": ","}, [[1.5, 3.5], [2.5, 4.5]]),
        ('a,b\n"1,5",3\n"2,5",4\n', {"decimal": ","}, [[1.5, 3], [2.5, 4]]),
        ("   1.500  -13.500\n 102.500    4.500\n", {}, [[1.5, -13.5], [102.5, 4.5]]),
        (",Unnamed: 0,a\n0,0,1.5\n1,1,2.5\n", {}, [[1.5], [2.5]]),
        ("Unnamed: 0.1,Unnamed: 0,a\n0,0,1.5\n1,1,2.5\n", {}, [[1.5], [2.5]]),
    ],
)
def test_only_the_features_are_read_as_features(tmp_path, content, options, rows):
    assert read_all(open_data(saved(tmp_path, content), **options).values).tolist() == rows


@pytest.mark.parametrize(
    "ids",
    [
        ["doc-1", "doc-2", "doc-3"],
        ["a red fox, 1.png", "a grey owl, 2.png", "an old dog, 3.png"],
        ['"x" 1', "y; 2", "z\t3"],
        ["007", "12", "3"],
        [0, 1, 2],
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_txt_of_ids_has_one_on_each_line(tmp_path, ids, end):
    path = saved(tmp_path, "".join(f"{each}{end}" for each in ids), "ids.txt")
    assert open_data(table(3), ids=path).row_columns.read(0, 3)["id"].to_pylist() == ids
    with pytest.raises(InputError, match=r"3 ids in .*ids\.txt.* for 2 rows"):
        open_data(table(2), ids=path)


def test_a_csv_of_ids_without_a_header_names_the_option(tmp_path):
    path = saved(tmp_path, "a\nb\nc\n")
    with pytest.raises(InputError, match=r"2 ids in .*--no-header.* for 3 rows"):
        open_data(table(3), ids=path)
    assert open_data(table(3), ids=path, header=False).ids.read(0, 3)[:, 0].tolist() == ["a", "b", "c"]


def test_one_column_of_words_is_not_cut_at_its_spaces(tmp_path):
    captions = saved(tmp_path, "caption\na red fox\na grey owl\n")
    dataset = open_data(table(2), metadata=captions, keep="caption")
    assert dataset.row_columns.read(0, 2)["caption"].to_pylist() == ["a red fox", "a grey owl"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", 'a,v\n1,"[0.1, 0.2]"\n', "Vectors in one cell"),
        ("x.csv.zip", b"PK\3\4", "no format that is read"),
        ("x.nc", b"CDF\5\0\0\0\0", "no format that is read"),
    ],
)
def test_what_is_not_read_is_not_called_damaged(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_data(saved(tmp_path, content, name))


def test_a_key_in_the_name_of_a_folder_can_be_kept(tmp_path):
    for lang in ("de", "en"):
        (tmp_path / f"lang={lang}").mkdir()
        saved(tmp_path / f"lang={lang}", "a,b\n1,2\n")
    assert open_data(tmp_path).feature_names == ("a", "b")
    assert open_data(tmp_path, keep="lang").row_columns.read(0, 2)["lang"].to_pylist() == ["de", "en"]
