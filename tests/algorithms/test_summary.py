import dask.array as da
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskkm import open_data
from daskkm.fitting import label, open_engine_for
from daskkm.fitting.summary import cluster_table
from daskkm.outputs.model import bare_model
from daskkm.passes.extremes import (
    MAX_DESCRIBED_CLUSTERS,
    MAX_TEXT_LENGTH,
    ROWS_PER_CLUSTER,
    Contenders,
    Extremes,
)
from daskkm.passes.labelling import BlockLabelling, LabelRows
from tests import oracle
from tests.algorithms.helpers import blobs


def merged(n_clusters, first, *rest):
    contenders = Contenders(first, n_clusters)
    for part in rest:
        contenders.add(part)
    return contenders.merged()


def extreme_rows(labels, keys, cluster):
    members = np.flatnonzero(labels == cluster)
    return members[np.unique(keys[members], return_index=True)[1][:ROWS_PER_CLUSTER]].tolist()


@given(
    st.integers(0, 99),
    st.sampled_from([1, 3, 40]),
    st.sampled_from([2, 20, 10**9]),
    st.lists(st.sampled_from([1, 7, 600, 20_000]), min_size=1, max_size=3),
    st.sampled_from([1, -1]),
)
def test_extremes_do_not_depend_on_the_blocks(seed, n_clusters, n_values, lengths, sign):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, n_clusters, sum(lengths)).astype(np.int32)
    distances = np.where(labels < 0, np.nan, rng.integers(0, n_values, len(labels)))
    first, *rest = (
        Extremes.of_block(sign, ids[0], labels[ids], distances[ids], pa.table({"id": ids}), n_clusters)
        for ids in np.split(np.arange(len(labels)), np.cumsum(lengths)[:-1])
    )
    expected = [
        row for cluster in range(n_clusters) for row in extreme_rows(labels, sign * distances, cluster)
    ]
    assert merged(n_clusters, first, *rest).rows["id"].to_pylist() == expected


def test_kept_text_is_bounded_at_any_k():
    n = 10 * MAX_DESCRIBED_CLUSTERS
    columns = pa.table({"id": np.arange(n), "text": ["é" * 1000] * n, "image": [b"\xff"] * n})
    rows = Extremes.of_block(1, 0, np.arange(n), np.ones(n), columns, n).rows
    assert rows.column_names == ["id", "text"]
    assert rows["id"].to_pylist() == list(range(n))
    assert rows["text"].drop_null().to_pylist() == ["é" * MAX_TEXT_LENGTH] * MAX_DESCRIBED_CLUSTERS


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", "b"], pa.string_view()),
        pa.array(["a", "b"]).dictionary_encode(),
        pa.array([True, False]),
        pa.array([0, 10**9], pa.timestamp("s")),
        pa.array([1, 2**64 - 1], pa.uint64()),
    ],
)
def test_ids_and_kept_columns_of_any_plain_type(column):
    part = Extremes.of_block(
        -1, 0, np.zeros(2, int), np.arange(2.0), pa.table({"id": column, "kept": column}), 1
    )
    rows = merged(1, part, part).rows
    assert rows["id"].to_pylist() == column.to_pylist()[::-1]
    assert [text.lower() for text in rows["kept"].to_pylist()] == [
        str(v).lower() for v in column.to_pylist()[::-1]
    ]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_cluster_table_equals_the_oracle(weighted):
    rows = blobs(3000, 3, 5)
    rows[::97] = np.nan
    weights = np.random.default_rng(0).random(len(rows)) if weighted else np.ones(len(rows))
    model = bare_model(np.vstack([rows[1:5], [[1e3, 0, 0]], rows[5:7]]))
    dataset = open_data(da.from_array(rows, chunks=(700, 3)), weights=weights if weighted else None)

    def write(start, labels, distances):
        return pa.table({"id": [f"row {start + offset}" for offset in range(len(labels))]})

    with open_engine_for(dataset, model) as engine:
        labelling = label(engine, dataset, model, open_writer=lambda: (write, None), nan_policy="omit")
    table = cluster_table(model, labelling, ["size", "size_input", "c"]).to_pydict()
    labels, distances = oracle.assign(rows, model.centers)
    assert list(table) == [
        *("label", "size", "inertia", "size_input_input", "size_input", "c", "nearest_ids", "farthest_ids")
    ]
    assert table["size_input"] == model.centers[:, 1].tolist()
    for cluster in range(7):
        members = labels == cluster
        assert table["size"][cluster] == members.sum()
        assert table["inertia"][cluster] == pytest.approx(weights[members] @ distances[members])
        assert labelling.weights[cluster] == pytest.approx(weights[members].sum())
        for name, keys in (("nearest_ids", distances), ("farthest_ids", -distances)):
            assert table[name][cluster] == [f"row {row}" for row in extreme_rows(labels, keys, cluster)]


def test_counts_do_not_overflow_32_bits():
    part = BlockLabelling(np.array([1]), np.full((1, 3), 2.0**31), 0.0, 2**31, 0, [], ())
    job = LabelRows(None, np.eye(2))
    labelling = job.finish(None, None, job.add(None, job.add(None, None, 0, part), 1, part))
    assert (labelling.sizes.tolist(), labelling.n_omitted) == ([0, 2**32], 2**32)
