"""The contestants. Each fits from a given start, and can give labels with the centres they belong to."""

from importlib.util import find_spec

import cupy
import numpy as np

from daskkm import KMeans

TILE_SCORES = 1 << 25


class CupyMemory:
    def reset_peak(self):
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        self._before = pool.total_bytes()

    def peak_bytes(self):
        """All that the pool took from the device, fragments included."""
        return cupy.get_default_memory_pool().total_bytes() - self._before


class Daskkm(CupyMemory):
    name = "daskkm"

    def fit(self, rows, start, n_iterations):
        self.model = KMeans(len(start), init=start, max_iter=n_iterations, tol=0, backend="cuda").fit(rows)
        return self.model.n_iter_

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
        self.centers = cupy.asarray(start)
        for _ in range(n_iterations):
            sums, counts = cupy.zeros_like(self.centers), cupy.zeros((len(start), 1), np.float32)
            for tile, labels in self._tiles(rows):
                cupy.add.at(sums, labels, tile)
                cupy.add.at(counts, labels, 1)
            self.centers = cupy.where(counts > 0, sums / counts, self.centers)
        return n_iterations

    def result(self, rows):
        return cupy.concatenate([labels for _, labels in self._tiles(rows)]), self.centers


class FlashKMeans:
    name = "flash-kmeans"

    def __init__(self):
        import torch

        self._torch = torch

    def reset_peak(self):
        self._torch.cuda.empty_cache()
        self._torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self):
        return self._torch.cuda.max_memory_allocated()

    def fit(self, rows, start, n_iterations):
        from flash_kmeans import batch_kmeans_Euclid

        rows = self._torch.from_dlpack(rows)[None]
        start = self._torch.from_numpy(start).to(rows)[None]
        _, self.centers, done = batch_kmeans_Euclid(rows, start.shape[1], n_iterations, 0.0, start)
        return done

    def result(self, rows):
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        rows = self._torch.from_dlpack(rows)[None]
        labels = euclid_assign_triton(rows, self.centers, (rows**2).sum(dim=-1))
        return cupy.from_dlpack(labels[0]), cupy.from_dlpack(self.centers[0])


def contestants():
    return [Daskkm(), TiledCupy(), *([FlashKMeans()] if find_spec("flash_kmeans") else [])]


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
