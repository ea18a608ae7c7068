"""Whole fits on sparse rows, from each kind of input."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from daskkm import KMeans, open_data
from daskkm.errors import InputError
from daskkm.fitting.parameters import Parameters
from daskkm.fitting.planning import open_engine_for
from daskkm.seeding import METHODS
from tests import oracle


def documents(n_rows=900, n_features=200, per_row=8, n_topics=5, dtype=np.float32):
    """Unsorted and repeated indices, stored zeros, empty rows and 64-bit indices."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 2 * per_row, n_rows)
    topics = np.repeat(rng.integers(n_topics, size=n_rows), lengths)
    indices = (topics * (n_features // n_topics) + rng.zipf(1.5, len(topics))) % n_features
    values = rng.integers(0, 4, len(indices)).astype(dtype)
    return sp.csr_array((values, indices, np.append(0, np.cumsum(lengths))), (n_rows, n_features))


def assert_exact(model, dense):
    labels, distances = oracle.assign(dense, model.cluster_centers_)
    np.testing.assert_array_equal(np.asarray(model.labels_), labels)
    assert model.inertia_ == pytest.approx(np.nansum(distances), rel=1e-10)


X = documents()
DENSE = X.toarray()
START = DENSE[:5] + 0.01
# Without rows at equal distances, which either back end may rank first by its rounding.
UNTIED = DENSE * np.random.default_rng(1).uniform(1, 2, DENSE.shape).astype(np.float32)


@pytest.mark.parametrize("init", sorted({*METHODS, KMeans().init}))
def test_every_start(init):
    ours, theirs = (KMeans(5, init=init, random_state=0).fit(rows) for rows in (sp.csr_array(UNTIED), UNTIED))
    assert_exact(ours, UNTIED)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=0.02)


def test_a_callable_start_and_a_sparse_one(tmp_path):
    def first_rows(rows, n_clusters, random_state):
        assert sp.issparse(rows.compute() if isinstance(rows, da.Array) else rows)
        return rows[:n_clusters]

    expected = KMeans(5, init=DENSE[:5]).fit(X).cluster_centers_
    sp.save_npz(tmp_path / "x.npz", X)
    lazy = da.from_array(DENSE, -1).map_blocks(sp.csr_array)
    for init, rows in [(X[:5], X), (first_rows, X), (first_rows, tmp_path / "x.npz"), (first_rows, lazy)]:
        np.testing.assert_array_equal(KMeans(5, init=init).fit(rows).cluster_centers_, expected)


@pytest.mark.filterwarnings("ignore:.*zero row")
@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"sample_size": 300}])
def test_the_fit_is_that_of_the_dense_rows(options):
    weights = np.random.default_rng(0).random(len(DENSE))
    start = np.vstack([START, -100 * np.ones((1, 200), np.float32)])  # one cluster has to be relocated
    ours, theirs = (
        KMeans(6, init=start, random_state=0, **options).fit(rows, sample_weight=weights)
        for rows in (sp.csr_array(UNTIED), UNTIED)
    )
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-6)
    assert ours.n_iter_ == theirs.n_iter_
    np.testing.assert_array_equal(ours.predict(X[:50]), ours.predict(DENSE[:50]))
    np.testing.assert_allclose(ours.transform(X), ours.transform(DENSE), rtol=1e-6)
    np.testing.assert_array_equal(ours.nearest_centers(X, 3)[1], ours.nearest_centers(DENSE, 3)[1])
    assert ours.score(X) == pytest.approx(ours.score(DENSE))
    ours.partial_fit(X[:99]), theirs.partial_fit(DENSE[:99])
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Constructing a DIA")
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csr_array])
def test_every_format(form, kind):
    matrix = kind(X[:60], copy=True).asformat(form)
    np.testing.assert_array_equal(open_data(matrix).values.read(0, 60).toarray(), DENSE[:60])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float64])
def test_every_type_leaves_the_users_matrix_alone(dtype):
    matrix = documents(dtype=dtype)
    before = pickle.dumps((matrix.data, matrix.indices, matrix.indptr))
    assert_exact(KMeans(5, init=START).fit(matrix), matrix.toarray())
    assert pickle.dumps((matrix.data, matrix.indices, matrix.indptr)) == before


@pytest.mark.parametrize("chunks", [(250, 200), (250, 70)])
def test_dask_arrays_of_sparse_chunks(chunks):
    array = da.from_array(DENSE, chunks).map_blocks(sp.coo_matrix, meta=sp.csr_array((0, 0), dtype=X.dtype))
    model = KMeans(5, random_state=0).fit(array)
    assert isinstance(model.labels_, da.Array)
    assert_exact(model, DENSE)
    assert_exact(KMeans(5, random_state=0).fit(open_data(array, columns=slice(90))), DENSE[:, :90])


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("form", ["csr", "coo"])
def test_npz(tmp_path, compressed, form):
    sp.save_npz(tmp_path / "x.npz", X.asformat(form), compressed)
    assert open_data(tmp_path / "x.npz").in_memory == (form != "csr")
    assert_exact(KMeans(5, random_state=0).fit(tmp_path / "x.npz"), DENSE)


@pytest.fixture(scope="module")
def large_npz(tmp_path_factory):
    matrix, path = documents(40_000, 3000, 10), tmp_path_factory.mktemp("npz") / "x.npz"
    sp.save_npz(path, matrix)
    return matrix, path, open_data(path).values


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 40_000), st.integers(0, 9000)), max_size=4))
def test_compressed_rows_are_read_in_any_order(large_npz, ranges):
    matrix, _, source = large_npz
    for start, length in ranges:
        stop = min(start + length, 40_000)
        assert not (source.read(start, stop) != matrix[start:stop]).nnz


def test_a_flipped_bit_in_a_compressed_file_is_found(large_npz, tmp_path):
    content = bytearray(large_npz[1].read_bytes())
    content[-50_000] ^= 4
    (tmp_path / "x.npz").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        KMeans(2, init="random", max_iter=1).fit(tmp_path / "x.npz")


def test_a_large_file_of_another_format_is_refused(tmp_path, monkeypatch):
    sp.save_npz(tmp_path / "x.npz", X.tocsc())
    monkeypatch.setattr("daskkm.inputs.sources.csr._MOST_LOADED_BYTES", 1000)
    with pytest.raises(InputError, match=r"CSC format.*tocsr"):
        open_data(tmp_path / "x.npz")


def test_a_checkpoint_resumes_with_the_same_bits(tmp_path, monkeypatch):
    from daskkm.kernels.sparse.backend import SparseBackend

    options = {"init": START, "tol": 0, "checkpoint": tmp_path / "state.npz"}
    expected, update, calls = KMeans(5, **options).fit(X), SparseBackend.update, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(SparseBackend, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        KMeans(5, **options).fit(X)
    np.testing.assert_array_equal(KMeans(5, **options).fit(X).cluster_centers_, expected.cluster_centers_)
    assert len(calls) == expected.n_iter_ + 1


@pytest.mark.parametrize("init", sorted(METHODS))
def test_no_block_or_pool_becomes_dense(init):
    wide = documents(3000, 100_000)  # 1.2 GB if dense
    KMeans(5, init=init, max_iter=2, random_state=0).fit(X)
    tracemalloc.start()
    try:
        KMeans(5, init=init, max_iter=2, random_state=0).fit(wide)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_wide_rows_come_in_long_blocks():
    rows = documents(40_000, 100_000)
    with open_engine_for(open_data(rows), Parameters(100), backend="cpu") as engine:
        assert engine.layout.block_rows == 2**15


def test_rows_that_are_not_finite():
    matrix = sp.csr_array(DENSE)
    matrix.data[matrix.indptr[11]] = np.nan
    with pytest.raises(InputError, match="row 11 contains NaN"):
        KMeans(5).fit(matrix)
    assert_exact(KMeans(5, nan_policy="omit", random_state=0).fit(matrix), matrix.toarray())


def test_refusals():
    with pytest.raises(InputError, match=r"standardize.*dense"):
        KMeans(5, standardize=True).fit(X)
    with pytest.raises(InputError, match=r"standardize.*dense"):
        KMeans(5, standardize=True, max_iter=1).fit(DENSE).predict(X)
    with pytest.raises(InputError, match="nodata cannot be 0"):
        open_data(X, nodata=0)
    with pytest.raises(InputError, match="meta="):
        KMeans(5).fit(da.from_array(DENSE).map_blocks(sp.csr_array, meta=DENSE))
    with pytest.raises(InputError, match="2-D"):
        open_data(sp.coo_array(np.ones(5)))
    for broken in (X.copy(), X.tocsc()):
        broken.indices[5] = 10**6
        with pytest.raises(InputError, match=r"ind(ex|ices)"):
            open_data(broken)


def test_a_repeated_index_among_booleans_counts_once(tmp_path):
    flags = sp.csr_array((np.ones(3, bool), [0, 0, 1], [0, 2, 3]), shape=(2, 2))
    sp.save_npz(tmp_path / "x.npz", flags)
    for data in (flags, tmp_path / "x.npz"):
        assert open_data(data).values.read(0, 2).toarray().tolist() == [[1, 0], [0, 1]]
