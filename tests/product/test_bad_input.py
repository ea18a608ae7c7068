import numpy as np
import pytest
import scipy.sparse
import zarr

from daskkm.kernels.cuda import why_unavailable
from tests.product.commands import COMMAND, contents, names_in, run_process, store


@pytest.fixture
def no_cluster(command, monkeypatch):
    """Runs a command that must be refused before any worker is started."""
    monkeypatch.setattr("daskkm.commands.workers.started_workers", lambda *_: pytest.fail("workers started"))
    return command


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fit data.zarr -o out", ["-k"]),
        ("fit data.zarr -k 2", ["--output"]),
        ("fit data.zarr -k 2 -o out --max-itr 3", ["--max-itr", "--max-iter"]),
        ("fit part-0.npy part-1.npy part-2.npy -k 2 -o out", ["part-0.npy does not exist"]),
        ("fitt", ["fitt"]),
        ("fit data.zarr -k many -o out", ["n_clusters", "many"]),
        ("fit data.zarr -k 0 -o out", ["n_clusters"]),
        ("fit data.zarr -k 2.5 -o out", ["n_clusters", "2.5"]),
        ("fit data.zarr -k 3001 -o out", ["3001", "3000"]),
        ("fit data.zarr -k 9 -o out --sample-size 5", ["9", "5 rows"]),
        ("fit data.zarr -k 2 -o out --sample-size 1.5", ["sample_size"]),
        ("fit data.zarr -k 2 -o out --sample-size 10k", ["sample_size"]),
        ("fit data.zarr -k 2 -o out --tol -1", ["tol"]),
        ("fit data.zarr -k 2 -o out --tol nan", ["tol"]),
        ("fit data.zarr -k 2 -o out --seed -1", ["seed"]),
        ("fit data.zarr -k 2 -o out --metric manhattan", ["metric", "cosine"]),
        ("fit data.zarr -k 2 -o out --init kmeans++", ["k-means++", "kmeans++"]),
        ("fit data.zarr -k 2 -o out --init data.zarr", ["init", "(3000, 5)", "(2, 5)"]),
        ("fit data.zarr -k 2 -o out --columns a", ["columns"]),
        ("fit data.zarr -k 2 -o out --memory-limit lots", ["memory_limit", "lots"]),
        ("fit data.zarr -k 2 -o out --workers 0", ["workers"]),
        ("fit data.zarr -k 2 -o out --workers 2 --cluster c.yaml", ["cluster", "workers"]),
        ("fit data.zarr -k 2 -o out --cluster c.yaml", ["c.yaml"]),
        ("fit data.zarr -k 2 -o out --weights w.npy", ["w.npy"]),
        ("fit missing.zarr -k 2 -o out", ["missing.zarr"]),
        ("fit data.zarr -k 2 -o data.zarr --overwrite", ["is the input"]),
        ("fit data.zarr -k 2 -o . --overwrite", ["holds the input"]),
        ("fit data.zarr -k 2 -o data.zarr/out", ["inside the input"]),
        ("predict model.npz data.zarr -o out", ["model.npz"]),
        ("predict data.zarr/zarr.json data.zarr -o out", ["not a daskkm model"]),
        ("run job.yaml", ["job.yaml"]),
    ],
)
def test_bad_usage(no_cluster, data, tmp_path, arguments, words):
    before = contents(tmp_path)
    no_cluster(*arguments.split()).refused(*words)
    assert (names_in(tmp_path), contents(tmp_path)) == (["data.zarr"], before)


@pytest.mark.parametrize(
    ("array", "word"),
    [
        (np.zeros(9), "(9,)"),
        (np.zeros((9, 2, 2)), "(9, 2, 2)"),
        (np.zeros((0, 2)), "0 sample"),
        (np.zeros((9, 2), complex), "complex"),
        (np.full((9, 2), "text"), "<U4"),
        (np.full((9, 2), None), "object"),
    ],
)
def test_wrong_shape_or_type(no_cluster, array, word):
    np.save("rows.npy", array)
    no_cluster("fit", "rows.npy", "-k", 2, "-o", "out").refused(word)


def test_sparse_input_cannot_be_standardised(command):
    scipy.sparse.save_npz("rows.npz", scipy.sparse.eye_array(9, format="csr"))
    command("fit", "rows.npz", "-k", 2, "-o", "out", "--standardize").refused("sparse")


def test_a_group_with_several_arrays_lists_them(no_cluster, rows):
    group = zarr.create_group("group.zarr")
    group["train"], group["test"] = rows, rows
    no_cluster("fit", "group.zarr", "-k", 2, "-o", "out").refused("'train'", "'test'")


@pytest.mark.skipif(why_unavailable() is None, reason="there is a GPU")
def test_cuda_without_a_gpu(no_cluster, data):
    no_cluster("fit", data, "-k", 2, "-o", "out", "--backend", "cuda").refused("needs a GPU")


@pytest.mark.skipif(why_unavailable() is None, reason="there is a GPU")
def test_cuda_on_workers_without_a_gpu(on_cluster, data):
    on_cluster("fit", data, "-k", 2, "-o", "out", "--backend", "cuda").refused("needs a GPU")


def test_an_output_that_cannot_be_made(no_cluster, data, tmp_path):
    (tmp_path / "file").touch()
    no_cluster("fit", data, "-k", 2, "-o", "file").refused("is a file")
    no_cluster("fit", data, "-k", 2, "-o", "file/out").refused("cannot write")


@pytest.mark.slow
def test_nan_gives_one_line_from_the_whole_process_tree(tmp_path, rows):
    rows[[1700, 2900], 2] = np.nan
    data = store(tmp_path / "data.zarr", rows)
    run_process(*COMMAND, "fit", data, "-k", 2, "-o", "out", "--workers", 2, cwd=tmp_path).refused("row 1700")
    assert names_in(tmp_path) == ["data.zarr"]


@pytest.mark.parametrize(
    "flags", ["", "--init random", "--init start.npy", "--sample-size 100", "--standardize"]
)
def test_infinity_names_the_first_row(command, tmp_path, rows, flags):
    np.save("start.npy", rows[:2])
    rows[[2999, 600], 0] = -np.inf
    command("fit", store(tmp_path / "data.zarr", rows), "-k", 2, "-o", "out", *flags.split()).refused(
        "row 600"
    )
    assert not (tmp_path / "out").exists()


def test_negative_weights(command, data):
    np.save("weights.npy", np.where(np.arange(3000) == 1234, -1, 1))
    command("fit", data, "-k", 2, "-o", "out", "--weights", "weights.npy").refused("negative", "1234")


def test_a_damaged_chunk_is_named(on_cluster, data):
    (data / "c/3/0").write_bytes((data / "c/3/0").read_bytes()[:-9])
    on_cluster("fit", data, "-k", 2, "-o", "out").refused("c/3/0")


def test_a_job_that_cannot_fit(on_cluster, tmp_path):
    zarr.create_array(
        "wide.zarr", shape=(200_000, 4096), chunks=(200_000, 4096), dtype="f4", fill_value=np.nan
    )
    outcome = on_cluster("fit", "wide.zarr", "-k", 100_000, "-o", "out", "--init", "random")
    assert outcome.status == 2
    assert "GB" in outcome.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_wrong_feature_count_in_predict(command, data, rows):
    command("fit", data, "-k", 2, "-o", "fitted").succeeded()
    np.save("narrow.npy", rows[:, :3])
    command("predict", "fitted/model.npz", "narrow.npy", "-o", "out").refused("3 features", "5 features")
