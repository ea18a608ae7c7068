"""The contestants. ``fit`` returns the mean seconds of an iteration; ``result`` gives labels and centres."""

import statistics
import time
from importlib.util import find_spec

import cupy
import numpy as np

from daskkm import KMeans

TILE_SCORES = 1 << 25


def seconds_since(began):
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - began


class PeakHook(cupy.cuda.MemoryHook):
    name = "peak"
    held = peak = 0

    def __init__(self):
        self._sizes = {}

    def malloc_postprocess(self, mem_size, pmem_id, **_):
        self._sizes[pmem_id] = mem_size
        self.held += mem_size
        self.peak = max(self.peak, self.held)

    def free_postprocess(self, pmem_id, **_):
        self.held -= self._sizes.pop(pmem_id, 0)


class CupyMemory:
    def peak_bytes(self, *arguments):
        """The most that a fit holds at once, beside the rows."""
        with PeakHook() as hook:
            self.fit(*arguments)
        return hook.peak


class Daskkm(CupyMemory):
    name = "daskkm"

    def fit(self, rows, start, n_iterations):
        self.model = KMeans(len(start), init=start, max_iter=n_iterations, tol=0, backend="cuda").fit(rows)
        return statistics.mean(entry["seconds"] for entry in self.model.history_)

    def result(self, rows):
        return self.model.labels_, cupy.asarray(self.model.cluster_centers_)


class TiledCupy(CupyMemory):
    """Float32 matrix products a tile at a time, argmin and scatter-add. It rechecks nothing."""

    name = "tiled CuPy"

    def _tiles(self, rows):
        size = max(1, TILE_SCORES // max(self.centers.shape))
        halved_norms = (self.centers**2).sum(axis=1) / 2
        for first in range(0, len(rows), size):
            tile = rows[first : first + size].astype(np.float32, copy=False)
            scores = tile @ self.centers.T
            yield tile, cupy.subtract(halved_norms, scores, out=scores).argmin(axis=1)

    def fit(self, rows, start, n_iterations):
        self.centers, began = cupy.asarray(start), time.perf_counter()
        for _ in range(n_iterations):
            sums, counts = cupy.zeros_like(self.centers), cupy.zeros((len(start), 1), np.float32)
            for tile, labels in self._tiles(rows):
                cupy.add.at(sums, labels, tile)
                cupy.add.at(counts, labels, 1)
            self.centers = cupy.where(counts > 0, sums / counts, self.centers)
        return seconds_since(began) / n_iterations

    def result(self, rows):
        return cupy.concatenate([labels for _, labels in self._tiles(rows)]), self.centers


class FlashKMeans:
    name = "flash-kmeans"

    def __init__(self):
        import torch

        self._torch = torch

    def peak_bytes(self, *arguments):
        self._torch.cuda.reset_peak_memory_stats()
        self.fit(*arguments)
        return self._torch.cuda.max_memory_allocated()

    def _run(self, rows, start, n_iterations):
        from flash_kmeans import batch_kmeans_Euclid

        return batch_kmeans_Euclid(rows, start.shape[1], n_iterations, 0.0, start)

    def fit(self, rows, start, n_iterations):
        rows = self._torch.from_dlpack(rows)[None]
        start = self._torch.from_numpy(start).to(rows)[None]
        began = time.perf_counter()
        _, self.centers, done = self._run(rows, start, n_iterations)
        return seconds_since(began) / done

    def result(self, rows):
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        rows = self._torch.from_dlpack(rows)[None]
        labels = euclid_assign_triton(rows, self.centers, (rows**2).sum(dim=-1))
        return cupy.from_dlpack(labels[0]), cupy.from_dlpack(self.centers[0])


class FlashLib(FlashKMeans):
    """It chooses its own kernels for the card and the shape."""

    name = "flashlib"

    def _run(self, rows, start, n_iterations):
        from flashlib.primitives.kmeans.impl import flash_kmeans

        return flash_kmeans(rows, start.shape[1], max_iters=n_iterations, tol=0.0, init_centroids=start)

    def result(self, rows):
        """Its labels are those of the centres that an iteration begins with."""
        labels, _, _ = self._run(self._torch.from_dlpack(rows)[None], self.centers.clone(), 1)
        return cupy.from_dlpack(labels[0]), cupy.from_dlpack(self.centers[0])


def contestants():
    peers = {"flash_kmeans": FlashKMeans, "flashlib": FlashLib}
    return [Daskkm(), TiledCupy(), *(peer() for module, peer in peers.items() if find_spec(module))]


def count_wrong_labels(rows, labels, centers):
    """Rows for which a float64 product finds a centre that direct float64 differences confirm as better."""
    centers = centers.astype(np.float64)
    halved_norms = (centers**2).sum(axis=1) / 2
    size, n_wrong = max(1, 2 * TILE_SCORES // max(centers.shape)), 0
    for first in range(0, len(rows), size):
        tile, given = rows[first : first + size].astype(np.float64), labels[first : first + size]
        best = (halved_norms - tile @ centers.T).argmin(axis=1)
        to_best, to_given = (((tile - centers[chosen]) ** 2).sum(axis=1) for chosen in (best, given))
        n_wrong += ((to_best < to_given) | ((to_best == to_given) & (best < given))).sum()
    return int(n_wrong)
