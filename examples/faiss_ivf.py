"""Hand daskkm's centres to a FAISS IVF index as its coarse quantiser, and measure the index's recall."""

import argparse

import faiss
import numpy as np
from sklearn.datasets import make_blobs

from daskkm import KMeans

NEIGHBOURS = 10
QUERIES = 500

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
n_features = vectors.shape[1]

model = KMeans(arguments.lists, max_iter=25, random_state=0).fit(vectors)

# A quantiser that already holds its centres needs no training.
quantizer = faiss.IndexFlatL2(n_features)
quantizer.add(model.cluster_centers_)
index = faiss.IndexIVFFlat(quantizer, n_features, arguments.lists)
index.add(vectors)

_, truth = faiss.knn(queries, vectors, NEIGHBOURS)
print(f"lists probed  recall@{NEIGHBOURS}")
for probes in sorted({min(probes, arguments.lists) for probes in (1, 4, 16, 64)}):
    index.nprobe = probes
    _, found = index.search(queries, NEIGHBOURS)
    recall = (truth[:, :, None] == found[:, None, :]).any(axis=2).mean()
    print(f"{probes:12}  {recall:9.3f}")
