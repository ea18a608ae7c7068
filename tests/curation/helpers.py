"""Rows with duplicates, and the answer of comparing all pairs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskkm.protocols import center_dtype


def unit_rows(rows):
    """As the metric "cosine" prepares them. A row without a direction becomes NaN."""
    wide = rows.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        unit = wide / np.sqrt(np.cumsum(wide * wide, axis=1)[:, -1:])
    return unit.astype(center_dtype(rows.dtype)).astype(np.float64)


def brute_force(rows):
    """Each row's most similar earlier row, and that similarity, which is -inf if there is none."""
    unit = unit_rows(rows)
    earlier, similarity = np.zeros(len(rows), int), np.full(len(rows), -np.inf)
    for row in range(1, len(rows)):
        similarities = np.nan_to_num(
            1 - ((unit[:row] - unit[row]) ** 2).sum(axis=1) / 2, nan=-np.inf, neginf=-np.inf
        )
        earlier[row], similarity[row] = similarities.argmax(), similarities.max()
    return earlier, similarity


def assert_equals_brute_force(table, truth, threshold, ids=None):
    earlier, similarity = truth
    ids = list(range(len(earlier))) if ids is None else list(ids)
    if not isinstance(table, pa.Table):
        table = pa.Table.from_pandas(table)
    found = similarity >= threshold
    assert table["id"].to_pylist() == ids
    assert table["keep"].to_pylist() == (~found).tolist()
    assert table["duplicate_of"].to_pylist() == [
        ids[at] if hit else None for at, hit in zip(earlier, found, strict=True)
    ]
    assert table["similarity"].to_pylist() == np.where(found, similarity, None).tolist()


def awkward_rows(n_rows=1500, n_features=12, dtype=np.float32, seed=0):
    """Random rows mixed with chains, copies, scaled copies, near ties, exact ties and zero rows."""
    rng = np.random.default_rng(seed)
    part = max(1, n_rows // 6)
    plain = rng.standard_normal((n_rows, n_features))
    chain = np.cumsum(0.3 * rng.standard_normal((part, n_features)) * rng.random((part, 1)), axis=0)
    copies = plain[rng.integers(0, min(5, n_rows), part)] * rng.choice([1, 1, 2, 3], (part, 1))
    jittered = plain[0] + 1e-6 * rng.standard_normal((part, n_features))
    ties = 4.0 + np.eye(n_features)[rng.integers(0, n_features, part)] * rng.choice([-1, 1], (part, 1))
    rows = np.concatenate([chain, copies, jittered, ties, np.zeros((2, n_features)), plain])[:n_rows]
    return rng.permutation(rows).astype(dtype)


def write_shards(folder, rows, n_shards=3):
    """Parquet with text ids, a text column and a categorical one. Returns the table."""
    table = pa.table(
        {
            "id": [f"doc-{row}" for row in range(len(rows))],
            "embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]),
            "text": [None if row % 97 == 0 else f"<b>text {row}</b>" for row in range(len(rows))],
            "source": pa.array([f"site-{row % 3}" for row in range(len(rows))]).dictionary_encode(),
        }
    )
    Path(folder).mkdir()
    for shard, some in enumerate(np.array_split(np.arange(len(rows)), n_shards)):
        pq.write_table(table.take(some), f"{folder}/part-{shard}.parquet")
    return table


def saved(rows, name="rows.npy"):
    np.save(name, rows)
    return name


def sharded(rows, n_shards=6):
    Path("shards").mkdir()
    for shard, some in enumerate(np.array_split(rows, n_shards)):
        np.save(f"shards/part-{shard}.npy", some)
    return "shards"


def interrupt_at(monkeypatch, work, task):
    """Make one task of a stage stop the command once. Returns the list of the tasks that were completed."""
    perform, done, pending = work.perform, [], [task]

    def interrupted(self, backend, context, block, folder):
        if block.index in pending:
            pending.clear()
            raise MemoryError("interrupted")
        receipt = perform(self, backend, context, block, folder)
        done.append(block.index)
        return receipt

    monkeypatch.setattr(work, "perform", interrupted)
    return done
