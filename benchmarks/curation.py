"""dedup, partition, sample and export on real embeddings, on two one-thread workers of 1 GB.

python -m benchmarks.curation TOKENS.npy [--glosses GLOSSES.npy] [--rows N] [--parts ...] [--folder DIR]

exact    dedup against a float64 brute force, at three thresholds, with and without a reference and precedence
dedup    its time beside that of a blocked product of all pairs, and what a search within clusters misses
against  the time of checking the last 5% of the rows against the others
clumps   the time of near copies of one row, alone and as 30% of the first 300,000 rows
scaling  the time and peak memory of partition and sample
export   the time and peak memory of export from Parquet with text: plain, and into 2,000 partitions
scratch  the scratch files of dedup at three thresholds, and of a sample of 2,000 from 30 million labels

dedup, scaling and export run on a tenth of the rows and on all. It needs Linux, and disk for five copies.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

THRESHOLD = 0.98
WORKERS = ("--workers", 2, "--memory-limit", "1GB")
EXACT_ROWS, CHECKED_ROWS = 20_000, 300
PRODUCT_ROWS, PRODUCT_TILE = 49_152, 4096
LISTS, PARTITIONS = 256, 2000
SHARD_ROWS = 100_000
SAMPLED_LABELS = 30_000_000


def daskkm(*arguments, output, watch_scratch=False):
    """Run a command. Returns its run.json, the wall time, and the peaks of a process and of the scratch."""
    shutil.rmtree(output, ignore_errors=True)
    began, peak, scratch = time.perf_counter(), 0, 0
    command = [sys.executable, "-m", "daskkm", *map(str, arguments), "-o", output]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for each in (process, *process.children(recursive=True)):
                found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{each.pid}/status").read_text())
                peak = max(peak, 1024 * int(found[1]) if found else 0)
            files = output.glob(".daskkm-scratch/**/*") if watch_scratch else ()
            scratch = max(scratch, sum(file.stat().st_size for file in files))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"daskkm {arguments[0]} failed")
    wall = time.perf_counter() - began
    return json.loads((output / "run.json").read_text()) | {"wall": wall, "peak": peak, "scratch": scratch}


def show(name, run):
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in run["seconds"]["phases"].items())
    print(
        f"{name:10}{run['input']['rows']:>10,} rows {run['wall']:7.1f} s  peak {run['peak'] / 1e6:4.0f} MB  "
        f"{run['workers_lost']} workers lost  ({phases})",
        flush=True,
    )


def unit_rows(rows):
    """As the metric "cosine" prepares float16 and float32 rows."""
    wide = rows.astype(np.float64)
    wide /= np.sqrt(np.cumsum(wide * wide, axis=1)[:, -1:])
    return wide.astype(np.float32).astype(np.float64)


def sequential_keep(rows, threshold, n_references=0):
    """Which rows the rule keeps, decided one at a time in float64."""
    unit, keep = unit_rows(rows), np.ones(len(rows), bool)
    for start in range(0, len(unit), 512):
        for row, scores in enumerate(unit[start : start + 512] @ unit[: start + 512].T, start):
            near = np.flatnonzero((scores[:row] >= threshold - 1e-6) & keep[:row])
            keep[row] = (
                row < n_references
                or not (1 - ((unit[near] - unit[row]) ** 2).sum(axis=1) / 2 >= threshold).any()
            )
    return keep


def brute_force(rows, keep, queries, least):
    """For these positions, the most similar earlier kept row and its similarity, if at least ``least``."""
    wanted = unit_rows(rows[queries])
    earlier, best = np.full(len(queries), -1), np.full(len(queries), -np.inf)
    for start in range(0, queries.max(), 2048):
        others, later = unit_rows(rows[start : start + 2048]), np.flatnonzero(queries > start)
        scores = wanted[later] @ others.T
        scores[(start + np.arange(len(others)) >= queries[later, None]) | ~keep[start : start + 2048]] = -1
        peaks = scores.max(axis=1)
        for at in np.flatnonzero(peaks >= np.maximum(least, best[later]) - 1e-6):
            query, near = later[at], np.flatnonzero(scores[at] >= peaks[at] - 1e-6)
            exact = 1 - ((others[near] - wanted[query]) ** 2).sum(axis=1) / 2
            if exact.max() > best[query]:
                earlier[query], best[query] = start + near[exact.argmax()], exact.max()
    return earlier, best


def count_differences(output, queries, truth, threshold, n_references=0):
    table = pq.read_table(output / "duplicates.parquet").sort_by("id").take(queries - n_references)
    found = truth[1] >= threshold
    return np.count_nonzero(
        (table["keep"].to_numpy() == found)
        | (table["duplicate_of"].fill_null(-1).to_numpy() != np.where(found, truth[0], -1))
        | (table["similarity"].fill_null(0).to_numpy() != np.where(found, truth[1], 0))
    )


def check_exact(source, folder, n_rows):
    rows = np.array(np.load(source, mmap_mode="r")[:n_rows])
    np.save(folder / "some.npy", rows)
    # The same rows again: the first as a reference, and the others shuffled, with a column that orders them.
    cut, n_wrong = len(rows) // 10, 0
    np.save(folder / "first.npy", rows[:cut])
    ids = np.random.default_rng(0).permutation(np.arange(cut, len(rows)))
    vectors = pa.FixedSizeListArray.from_arrays(rows[ids].ravel(), rows.shape[1])
    pq.write_table(pa.table({"id": ids, "vector": vectors, "quality": -ids}), folder / "others.parquet")
    inputs = {
        0: [folder / "some.npy"],
        cut: [folder / "others.parquet", "--against", folder / "first.npy", "--prefer", "quality"],
    }
    settings = (0.99, ("-k", 1000)), (0.95, ("-k", 20, "--workers", 1)), (0.9, WORKERS)
    for (threshold, flags), (n_references, data) in product(settings, inputs.items()):
        run = daskkm("dedup", *data, "--threshold", threshold, *flags, output=folder / "out")
        queries = np.arange(n_references, len(rows))
        truth = brute_force(rows, sequential_keep(rows, threshold, n_references), queries, threshold)
        wrong = count_differences(folder / "out", queries, truth, threshold, n_references)
        print(
            f"{source.name}, {len(queries):,} rows against {n_references:,}, T = {threshold}, "
            f"k = {run['search']['n_clusters']}: {run['duplicates']:,} duplicates, "
            f"{wrong} rows differ from the brute force",
            flush=True,
        )
        n_wrong += wrong
    return n_wrong


def all_pairs_seconds(rows):
    """Float32 products of all pairs on all cores, with only each row's maximum taken. Timed on a part."""
    unit = unit_rows(rows[:PRODUCT_ROWS]).astype(np.float32)
    scores, n_tiles = np.empty((PRODUCT_TILE, PRODUCT_TILE), np.float32), 0
    began = time.perf_counter()
    for top in range(0, len(unit) - PRODUCT_TILE + 1, PRODUCT_TILE):
        for left in range(0, top + 1, PRODUCT_TILE):
            np.matmul(unit[top : top + PRODUCT_TILE], unit[left : left + PRODUCT_TILE].T.copy(), out=scores)
            scores.max(axis=1)
            n_tiles += 1
    return (time.perf_counter() - began) / (n_tiles * PRODUCT_TILE**2) * len(rows) ** 2 / 2


def measure_dedup(inputs, folder):
    for path in inputs:
        run = daskkm("dedup", path, "--threshold", THRESHOLD, *WORKERS, output=folder / "dedup")
        show("dedup", run)
    rows, search = np.load(path, mmap_mode="r"), run["search"]
    print(
        f"k = {search['n_clusters']:,}, {search['visits'] / len(rows):.2f} visits a row, "
        f"{search['comparisons']:.3g} comparisons, {run['duplicates']:,} duplicates"
    )
    seconds = all_pairs_seconds(rows)
    print(f"all pairs would take {seconds:,.0f} s, which is {seconds / run['wall']:.1f} times as long")

    queries = np.sort(np.random.default_rng(0).choice(len(rows), CHECKED_ROWS, replace=False))
    keep = pq.read_table(folder / "dedup/duplicates.parquet")["keep"].to_numpy()
    truth = brute_force(rows, keep, queries, THRESHOLD)
    n_wrong = count_differences(folder / "dedup", queries, truth, THRESHOLD)
    print(f"{n_wrong} of {CHECKED_ROWS} random rows differ from the brute force", flush=True)

    within = daskkm("dedup", path, "--threshold", THRESHOLD, "--probes", 1, *WORKERS, output=folder / "out")
    show("one probe", within)
    missed = run["duplicates"] - within["duplicates"]
    print(f"a search within clusters misses {missed:,} duplicates ({missed / run['duplicates']:.2%})")
    print(f"its own estimate: {within['audit']}", flush=True)
    return n_wrong


def measure_references(rows, folder):
    """The last twentieth against the rest."""
    cut = len(rows) * 19 // 20
    np.save(folder / "old.npy", rows[:cut])
    np.save(folder / "new.npy", rows[cut:])
    flags = "--against", folder / "old.npy", "--threshold", THRESHOLD, *WORKERS
    show("against", daskkm("dedup", folder / "new.npy", *flags, output=folder / "out"))


def measure_clumps(rows, folder):
    rng = np.random.default_rng(0)

    def clump(n_rows):
        return (rows[0] + 3e-8 * rng.standard_normal((n_rows, rows.shape[1]))).astype(np.float32)

    def measure(name, some):
        np.save(folder / "clump.npy", some)
        run = daskkm("dedup", folder / "clump.npy", "--threshold", THRESHOLD, *WORKERS, output=folder / "out")
        show(name, run)

    for n_rows in (40_000, 160_000):
        measure("one clump", clump(min(n_rows, len(rows))))
    some = np.array(rows[:300_000], np.float32)
    measure("no clump", some)
    inside = rng.random(len(some)) < 0.3
    some[inside] = clump(inside.sum())
    measure("30% clump", some)


def write_documents(rows, folder):
    """Parquet in Hive's folders, with text ids and 300 bytes of text a row."""
    shutil.rmtree(folder, ignore_errors=True)
    rng = np.random.default_rng(0)
    for start in range(0, len(rows), SHARD_ROWS):
        some = np.array(rows[start : start + SHARD_ROWS])
        table = {
            "id": [f"doc-{row}" for row in range(start, start + len(some))],
            "embedding": pa.FixedSizeListArray.from_arrays(some.ravel(), some.shape[1]),
            "text": [rng.bytes(150).hex() for _ in some],
        }
        (shard := folder / f"shard={start // SHARD_ROWS}").mkdir(parents=True)
        pq.write_table(pa.table(table), shard / "part-0.parquet")


def measure_export(inputs, folder):
    documents, centers, labels = folder / "documents", folder / "centers.npy", folder / "labels"
    tenth = np.load(inputs[0], mmap_mode="r")
    np.save(centers, tenth[:: max(1, len(tenth) // PARTITIONS)][:PARTITIONS])
    for path in inputs:
        write_documents(np.load(path, mmap_mode="r"), documents)
        daskkm("predict", centers, documents, "--label-format", "parquet", output=labels)
        for name, flags in (("export", ()), ("by label", ("--partition-by", "label"))):
            run = daskkm("export", documents, "--select", labels, *flags, *WORKERS, output=folder / "out")
            show(name, run)
            sizes = [file.stat().st_size for file in folder.glob("out/**/part-*.parquet")]
            working = run["seconds"]["total"] - run["seconds"]["phases"]["starting"]
            print(
                f"{1e6 * working / run['exported_rows']:.1f} s for a million rows, once started; "
                f"{len(sizes):,} files of up to {max(sizes) / 1e6:.1f} MB"
            )
    shutil.rmtree(documents)


def measure_scratch(path, folder, n_labels):
    for threshold in (0.98, 0.95, 0.8):
        run = daskkm(
            "dedup", path, "--threshold", threshold, *WORKERS, output=folder / "out", watch_scratch=True
        )
        print(f"dedup at {threshold}: scratch of {run['scratch'] / path.stat().st_size:.2f} times the input")
    rows, centers, labels = folder / "line.npy", folder / "centers.npy", folder / "labels"
    np.save(rows, np.random.default_rng(0).random((n_labels, 1), np.float32))
    np.save(centers, np.linspace(0, 1, LISTS, dtype=np.float32)[:, None])
    daskkm("predict", centers, rows, output=labels)
    run = daskkm("sample", labels, "--size", 2000, *WORKERS, output=folder / "out", watch_scratch=True)
    show("sample", run)
    print(f"its scratch: {run['scratch'] / 1e6:.1f} MB")


def measure_scaling(inputs, folder):
    model, labels = folder / "model", folder / "labels"
    daskkm("fit", inputs[0], "-k", LISTS, "--metric", "cosine", "--max-iter", 2, "--seed", 0, output=model)
    for path in inputs:
        run = daskkm("partition", model, path, *WORKERS, output=folder / "out")
        show("partition", run)
        working = run["seconds"]["total"] - run["seconds"]["phases"]["starting"]
        print(f"{1e6 * working / run['input']['rows']:.1f} s for a million rows, once started")
        daskkm("predict", model, path, "--label-format", "parquet", output=labels)
        size = run["input"]["rows"] // 10
        show("sample", daskkm("sample", labels, "--size", size, *WORKERS, output=folder / "out"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--glosses", type=Path, help="other vectors for the part 'exact'")
    parser.add_argument("--rows", type=int, help="take only the first rows")
    parts = ["exact", "dedup", "against", "clumps", "scaling", "export", "scratch"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", help="for the scratch files")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, rows = Path(name), np.load(options.tokens, mmap_mode="r")[: options.rows]
        inputs = [folder / "tenth.npy", folder / "all.npy" if options.rows else options.tokens]
        np.save(inputs[0], rows[: len(rows) // 10])
        if options.rows:
            np.save(inputs[1], rows)
        n_wrong = 0
        if "exact" in options.parts:
            n_wrong += check_exact(options.glosses or options.tokens, folder, min(len(rows), EXACT_ROWS))
        if "dedup" in options.parts:
            n_wrong += measure_dedup(inputs, folder)
        if "against" in options.parts:
            measure_references(rows, folder)
        if "clumps" in options.parts:
            measure_clumps(rows, folder)
        if "scaling" in options.parts:
            measure_scaling(inputs, folder)
        if "export" in options.parts:
            measure_export(inputs, folder)
        if "scratch" in options.parts:
            measure_scratch(inputs[0], folder, options.rows or SAMPLED_LABELS)
    sys.exit("dedup differs from the brute force" if n_wrong else 0)


if __name__ == "__main__":
    main()
