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


def brute_force(rows, threshold, references=(), preferred=None):
    """The rule, one row at a time: each row's match (-1 if it is kept) and their similarity.

    Matches count through the references and then the rows.
    """
    unit = np.concatenate([unit_rows(each) for each in (*references, rows)])
    first = len(unit) - len(rows)
    order = np.arange(len(rows)) if preferred is None else np.argsort(-preferred, kind="stable")
    kept, match, similarity = list(range(first)), np.full(len(rows), -1), np.full(len(rows), np.nan)
    for row in order:
        similarities = np.nan_to_num(1 - ((unit[kept] - unit[first + row]) ** 2).sum(axis=1) / 2, nan=-1)
        if kept and similarities.max() >= threshold:
            match[row], similarity[row] = kept[similarities.argmax()], similarities.max()
        else:
            kept.append(first + row)
    return match, similarity


def assert_equals_brute_force(table, truth, ids=None):
    """``ids`` are those of the references and then of the rows."""
    match, similarity = truth
    ids = list(range(len(match))) if ids is None else list(ids)
    if not isinstance(table, pa.Table):
        table = pa.Table.from_pandas(table)
    assert table["keep"].to_pylist() == (match < 0).tolist()
    assert table["id"].to_pylist() == ids[-len(match) :]
    assert table["duplicate_of"].to_pylist() == [ids[at] if at >= 0 else None for at in match]
    assert table["similarity"].to_pylist() == np.where(match >= 0, similarity, None).tolist()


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


def interrupt_at(monkeypatch, work, task, numbers_only=True):
    """Make one task of a stage stop the command once. Returns the list of the tasks that were completed."""
    perform, done, pending = work.perform, [], [task]

    def interrupted(self, backend, context, block, folder):
        if block.index in pending:
            pending.clear()
            raise MemoryError("interrupted")
        receipt = perform(self, backend, context, block, folder)
        done.append(block.index if numbers_only else (folder.name, block.index))
        return receipt

    monkeypatch.setattr(work, "perform", interrupted)
    return done
