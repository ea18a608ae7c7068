"""The centres that divide the search, and groups of neighbouring ones. Neither changes the answer."""

from __future__ import annotations

import io
import math
import warnings
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskkm import fitting
from daskkm.curation.duplicates.corpus import Corpus
from daskkm.curation.duplicates.estimates import ESTIMATED_ROWS, reserve_scratch, say_comparisons
from daskkm.curation.duplicates.query import DuplicateQuery
from daskkm.curation.stages import Workspace
from daskkm.engine import BaseEngine
from daskkm.errors import InputError
from daskkm.files.locations import write_atomic
from daskkm.inputs.dataset import open_data
from daskkm.kernels.cpu.backend import CpuBackend
from daskkm.kernels.pairs import keep_in_order
from daskkm.passes.base import rows_of
from daskkm.protocols import Backend, Block, Preparation
from daskkm.protocols.passes import PerBlock

_FEW_ROWS = 8192  # up to here, comparing all pairs takes less time than a fit
_SAMPLE_PER_CLUSTER, _LEAST_PER_CLUSTER = 32, 4
_GROUP_SHARE = 0.7  # of the rows that a search can hold, since the sizes are estimates


@dataclass(frozen=True, eq=False)
class ClusterGroups:
    """Centres in an order that puts neighbours together. One task searches each group."""

    centers: np.ndarray  # float32, each zero or of unit length
    edges: np.ndarray  # the first cluster of each group, and then their number

    @property
    def group_of(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))


def resident_rows(buffer_bytes: int, n_features: int, dtype: np.dtype) -> int:
    """How many of a group's rows a search holds at one time."""
    return max(1, 2 * buffer_bytes // (n_features * dtype.itemsize + 128))


def choose_groups(space: Workspace, query: DuplicateQuery, corpus: Corpus) -> ClusterGroups:
    """Fit centres unless the query has a model, group them, and say what the search will cost.

    A resumed run takes the same ones.
    """
    with space.reading(query.dataset) as engine:
        n_rows, n_features = engine.shape
        n_references = corpus.first_position
        held = _GROUP_SHARE * resident_rows(space.buffer_bytes, n_features, corpus.unit_dtype)
        total = n_rows + n_references
        # Each group adds a bit to every row in the scratch folder.
        most = max(min(held, total / (2 * space.n_threads)), total / (2 * corpus.least_row_bytes))
        reserve_scratch(space, corpus, n_rows, math.ceil(total / most))
        file = space.scratch() / "centers.npz"
        if file.exists():
            return _load(file.read_bytes(), str(file))
        n_clusters, n_sampled = _fit_size(query, n_rows, n_references, n_features, space.buffer_bytes)
        sample = np.empty((0, n_features), np.float16)
        if n_sampled:
            space.announce("sampling")
            sample = _pick_rows(engine, query, n_sampled)
    if query.model is not None:
        centers, sizes = query.model.centers, query.model.sizes
    elif n_clusters > 1 and len(sample) > 1:
        centers, sizes = _fit(space, sample, min(n_clusters, len(sample)), query.seed)
        centers, sizes = _thinned(_unit(centers), sizes, query.threshold)
    else:
        centers, sizes = np.zeros((1, n_features)), np.ones(1)

    centers = _unit(centers)
    say_comparisons(space, query, centers, sample, n_rows, n_references)
    members = _bisect(centers, (sizes + 1) / (sizes + 1).sum() * total, np.arange(len(centers)), most)
    groups = ClusterGroups(centers[np.concatenate(members)], np.cumsum([0, *map(len, members)]))
    content = io.BytesIO()
    np.savez(content, centers=groups.centers, edges=groups.edges)
    write_atomic(file, content.getvalue())
    return groups


def _load(content: bytes, name: str) -> ClusterGroups:
    try:
        with np.load(io.BytesIO(content)) as arrays:
            return ClusterGroups(arrays["centers"], arrays["edges"])
    except Exception:  # NumPy and zipfile raise many kinds
        raise InputError(f"the scratch file {name} is damaged; start anew") from None


def _fit_size(
    query: DuplicateQuery, n_rows: int, n_references: int, n_features: int, buffer_bytes: int
) -> tuple[int, int]:
    """The clusters to fit, and the rows to sample.

    A row meets k centres and then about n/k rows in each cluster that it visits, so the sum is least for a
    small multiple of √n. Reference rows do not meet each other, so n is twice the pairs for each row.
    """
    if query.model is not None:
        return 0, min(n_rows, ESTIMATED_ROWS)
    twice_the_pairs = n_rows * (n_rows + 2 * n_references)
    if query.n_clusters is None and twice_the_pairs <= _FEW_ROWS**2:
        return 0, 0
    affordable = 2 * buffer_bytes // (2 * n_features)
    best = 2 * math.isqrt(twice_the_pairs // (n_rows + n_references))
    n_clusters = query.n_clusters or max(1, min(best, affordable // _LEAST_PER_CLUSTER))
    wanted = min(_SAMPLE_PER_CLUSTER * n_clusters, max(affordable, _LEAST_PER_CLUSTER * n_clusters))
    return n_clusters, min(n_rows, wanted)


def _fit(space: Workspace, sample: np.ndarray, n_clusters: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    space.announce("fitting")
    rows = open_data(sample)
    parameters = fitting.Parameters(n_clusters, "hierarchical", max_iter=0, tol=0, seed=seed, metric="cosine")
    engine = fitting.open_engine_for(rows, parameters, backend=space.backend, client=space.client)
    with space.watch(engine, n_bytes=sample.nbytes), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")  # copies are what we look for
        model = fitting.fit(engine, rows, parameters).model
    used = model.sizes > 0
    return model.centers[used], model.sizes[used]


def _thinned(centers: np.ndarray, sizes: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Merge centres that nearly coincide. A clump attracts many, and its rows would visit them all."""
    kept = keep_in_order(CpuBackend(), centers, (1 + threshold) / 2 - 1e-5, 2**20)
    distinct, merged = centers[kept], sizes[kept]
    for center in np.setdiff1d(np.arange(len(centers)), kept):
        merged[(distinct @ centers[center]).argmax()] += sizes[center]
    return distinct, merged


def _unit(centers: np.ndarray) -> np.ndarray:
    wide = centers.astype(np.float64)
    for order in (np.inf, 2):  # the first step keeps the squares from overflowing
        divisor = np.linalg.norm(wide, order, axis=1, keepdims=True)
        np.divide(wide, divisor, out=wide, where=divisor > 0)
    return wide.astype(np.float32)


def _bisect(centers: np.ndarray, weights: np.ndarray, members: np.ndarray, most: float) -> list[np.ndarray]:
    """Cut across the main axis of the centres until each group has about ``most`` rows, or one cluster."""
    n_groups = math.ceil(weights[members].sum() / most)
    if n_groups <= 1 or len(members) == 1:
        return [members]
    spread = centers[members] - centers[members].mean(axis=0)
    along = spread @ spread[0]
    for _ in range(8):  # the power method
        along = spread @ (along / max(np.abs(along).max(), 1e-30) @ spread)
    members = members[np.argsort(along, kind="stable")]
    reached = np.cumsum(weights[members])
    cut = np.clip(np.searchsorted(reached, reached[-1] * (n_groups // 2) / n_groups), 1, len(members) - 1)
    halves = pairwise([0, int(cut), len(members)])
    return [group for start, stop in halves for group in _bisect(centers, weights, members[start:stop], most)]


def _pick_rows(engine: BaseEngine, query: DuplicateQuery, count: int) -> np.ndarray:
    """Of ``count`` random rows, those that have a direction, as unit rows in float16."""
    positions = np.sort(np.random.default_rng(query.seed).choice(engine.shape[0], count, replace=False))
    return np.concatenate(engine.reduce(_Pick(positions, query.check.preparation)))


@dataclass(frozen=True, eq=False)
class _Pick(PerBlock):
    positions: np.ndarray
    preparation: Preparation

    def apply(self, backend: Backend, context: None, block: Block) -> np.ndarray:
        first, stop = np.searchsorted(self.positions, [block.start, block.start + len(block.values)])
        positions = self.positions[first:stop]
        rows = backend.gather(rows_of(block, self.preparation), positions - block.start)
        usable = np.isfinite(rows).all(axis=1) & rows.any(axis=1)
        return rows[usable].astype(np.float16)
