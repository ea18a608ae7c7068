"""Fill a FAISS IVF index from the output of daskkm partition, with the ids, and measure its recall.

FAISS neither trains nor assigns: it gets the centres of the fit, and each list as daskkm wrote it.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq
from faiss.contrib.ivf_tools import add_preassigned
from sklearn.datasets import make_blobs

from daskkm import load_model

NEIGHBOURS = 10
QUERIES = 500


def daskkm(*arguments):
    subprocess.run(
        [sys.executable, "-m", "daskkm", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def build_index(model, partition):
    """For Euclidean distance and integer ids. Only one batch of vectors is held outside the index."""
    centers = load_model(model).cluster_centers_.astype(np.float32)
    n_lists, n_features = centers.shape
    quantizer = faiss.IndexFlatL2(n_features)
    quantizer.add(centers)
    index = faiss.IndexIVFFlat(quantizer, n_features, n_lists)
    for path in sorted(Path(partition, "rows.parquet").glob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches():
            vectors = batch["vector"].flatten().to_numpy().reshape(-1, n_features).astype(np.float32)
            lists, ids = (batch[name].to_numpy().astype(np.int64) for name in ("label", "id"))
            add_preassigned(index, vectors, lists, ids)
    return index


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("vectors", nargs="?", help="a .npy file of vectors; by default, synthetic ones")
parser.add_argument("--rows", type=int, default=200_000, help="how many synthetic vectors")
parser.add_argument("--lists", type=int, default=512)
arguments = parser.parse_args()

if arguments.vectors:
    vectors = np.load(arguments.vectors).astype(np.float32)
else:
    vectors = make_blobs(arguments.rows, 64, centers=200, cluster_std=9, random_state=0)[0].astype(np.float32)
queries, vectors = vectors[:QUERIES], vectors[QUERIES:]
ids = 1_000_000 + 7 * np.arange(len(vectors))  # as a database might number them

with tempfile.TemporaryDirectory() as name:
    data, id_file, model, lists = (Path(name, each) for each in ("vectors.npy", "ids.npy", "model", "lists"))
    np.save(data, vectors)
    np.save(id_file, ids)
    daskkm("fit", data, "-k", arguments.lists, "--max-iter", 10, "--seed", 0, "-o", model)
    daskkm("partition", model, data, "--ids", id_file, "-o", lists)
    index = build_index(model, lists)

truth = ids[faiss.knn(queries, vectors, NEIGHBOURS)[1]]
print(f"lists probed  recall@{NEIGHBOURS}")
for probes in sorted({min(probes, arguments.lists) for probes in (1, 4, 16, 64)}):
    index.nprobe = probes
    _, found = index.search(queries, NEIGHBOURS)
    recall = (truth[:, :, None] == found[:, None, :]).any(axis=2).mean()
    print(f"{probes:12}  {recall:9.3f}")
