"""The processor time that each command costs the host beside a GPU that takes none. It needs no GPU.

The real CUDA back end runs on a device whose kernels only leave plausible results, and whose own time is not
counted. The launching thread's time bounds what any card can reach; it is no card's speed. To measure a
release, run this file with ``python -P`` and that release on the PYTHONPATH.
"""

import argparse
import io
import tempfile
import threading
import time
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from daskkm import KMeans
from daskkm.cli import main as daskkm
from daskkm.engine import BaseEngine
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.protocols import Moments

N_FEATURES, N_CLUSTERS = 128, 8192
NO_CLUSTER = {"start_cluster": lambda _: nullcontext(), "describe_cluster": str, "why_no_gpu_workers": str}
device_seconds = Counter()  # by thread
transfers = Counter()
rng = np.random.default_rng(0)


def untimed(function):
    """It gets and gives device arrays as NumPy's."""

    def bare(value):
        return tuple(map(bare, value)) if isinstance(value, tuple) else getattr(value, "contents", value)

    @wraps(function)
    def wrapper(*arguments, **options):
        began = time.thread_time()
        result = function(*bare(arguments), **options)
        device_seconds[threading.get_ident()] += time.thread_time() - began
        return result

    return wrapper


class OnDevice:
    __array_ufunc__ = None

    def __init__(self, contents):
        self.contents = contents

    def __getattr__(self, name):
        return getattr(self.contents, name)

    def __len__(self):
        return len(self.contents)

    __cuda_array_interface__ = property(lambda self: self.contents.__array_interface__)
    T = property(lambda self: OnDevice(self.contents.T))
    nonzero = untimed(lambda contents: tuple(map(OnDevice, contents.nonzero())))


def forwarded(name):
    return untimed(lambda contents, *values, **options: OnDevice(getattr(contents, name)(*values, **options)))


OPERATORS = "getitem", "setitem", "matmul", "lt", "ge", "sub", "iadd", "imul", "ipow", "iand"
for _name in ("view", "reshape", "ravel", "max", "argmax", *(f"__{each}__" for each in OPERATORS)):
    setattr(OnDevice, _name, forwarded(_name))


class Kernels:
    """Those whose results reach the host. Labels are random, but the search for duplicates is real."""

    def scan_centers(rows, n_features, centers, n_centers, listed, counters, labels):
        labels[:] = rng.integers(0, n_centers, len(labels))

    def measure_rows(*arguments):
        arguments[-1][:] = 1 + rng.random(len(arguments[-1]))

    def select_nearest(rows, n_rows, n_features, centers, n_centers, *others):
        labels, squares = (each[:n_rows] for each in others[-2:])
        labels[:], squares[:] = rng.integers(0, n_centers, labels.shape), rng.random(labels.shape).cumsum(1)

    estimate_two = select_nearest

    def gather_rows(rows, n_features, offsets, count, gathered):
        gathered[:] = rows[offsets]

    def prepare_rows(rows, *others):
        prepared = others[-1]
        prepared[:] = rows
        if others[-2]:
            prepared /= np.linalg.norm(prepared, axis=1, keepdims=True)

    def draw_keys(distances, weights, n_rows, seed, first_row, ceiling, keys, histogram):
        keys[:] = rng.exponential(size=n_rows)
        bins = np.arange(np.count_nonzero(keys <= ceiling)) * len(histogram) // n_rows
        histogram[:] = np.bincount(bins, minlength=len(histogram))

    def list_drawn(keys, *others):
        offsets, drawn = np.argsort(keys)[: len(others[-1])], others[-1]
        drawn[:, 0], drawn[:, 1], drawn[:, 2:] = offsets, keys[offsets], 1

    def choose_candidates(*arguments):
        state, chosen = arguments[-2:]
        state[1], chosen[:] = len(chosen), 1 + np.arange(len(chosen))

    def update_centers(
        partial, n_centers, n_features, unit_norm, narrow, previous, centers, _, __, header, *___
    ):
        header[2 : 2 + n_centers].view(np.int64)[:], header[2 + n_centers : 2 + 2 * n_centers] = 1, 1
        if previous is not None:
            centers[:] = previous

    def follow(rows, n_features, order, weights, edges, n_centers, centers, axes, *others):
        new_centers, new_axes, averages = others[-3:]
        new_centers[:], new_axes[:], averages[:] = centers, axes, np.diff(edges)

    def find_homes(scores, n_rows, n_centers, homes, best):
        homes[:], best[:] = scores.argmax(axis=1), scores.max(axis=1)

    def list_visits(scores, closeness, n_rows, n_centers, best, margin, half_radius, listed, count):
        reach = np.sqrt(2 + 4 * margin - 2 * closeness) * half_radius
        cells = rng.permutation(np.flatnonzero(reach + scores >= best[:, None] - 5 * margin))
        listed[: len(cells)], count[0] = cells << 32 | scores.ravel()[cells].view(np.uint32), len(cells)

    def compare_tiles(left, right, n_left, n_features, ranks, listed, items, _, __, least, hits, *listing):
        (_, pairs, count), least = listing, least.view(np.float32)
        for top, bottom, first, end in items.reshape(-1, 4):
            rows, columns = listed[top:bottom], listed[first:end]
            squares = 2 - 2 * left[rows] @ right[columns - n_left].T
            down, across = np.nonzero(squares < 0.5)
            found, squares = np.stack([rows[down], columns[across]], axis=1), squares[down, across]
            found = np.where(np.diff(ranks[found]) > 0, found[:, ::-1], found)
            is_near = (squares <= least[found[:, 0]] + 1e-6) & (np.diff(ranks[found])[:, 0] != 0)
            found, squares = found[is_near], squares[is_near]
            if pairs is None:
                np.minimum.at(least, found[:, 0], squares)
            else:
                pairs[count[0] : count[0] + len(found)] = found
                count += len(found)


class TimelessDevice:
    name = identity = "A device that takes no time"
    architecture, n_multiprocessors, max_shared_bytes, total_bytes = 90, 132, 227 << 10, 80 * 10**9
    shares_host_memory = matmul_may_use_tf32 = False

    def kernel(self, variant, name):
        body = untimed(getattr(Kernels, name, lambda *_: None))
        return lambda n_blocks, n_threads, *arguments, shared_bytes=0: body(*arguments)

    def free_bytes(self):
        return self.total_bytes

    def address(self, array):
        return array.ctypes.data

    def mark(self, *_):
        pass

    reserve = give_back = synchronize = mark
    empty = zeros = untimed(lambda _, shape, dtype: OnDevice(np.zeros(shape, dtype)))
    pinned_empty = untimed(lambda _, shape, dtype: np.empty(shape, dtype))
    matmul_transposed = untimed(lambda _, left, right, out: np.matmul(left, right.T, out=out))

    def empty_from_any_thread(self, nbytes):
        return self.empty(nbytes, np.uint8)

    def to_device(self, values):
        if isinstance(values, np.ndarray):
            self.copy_in(array := self.empty(values.shape, values.dtype), np.ascontiguousarray(values), None)
            return array
        return values

    @untimed
    def copy_in(self, target, values, after):
        transfers.update(up=1, up_bytes=values.nbytes)
        target.reshape(-1).view(np.uint8)[: values.nbytes] = values.reshape(-1).view(np.uint8)

    @untimed
    def to_host(self, array, after=None):
        transfers.update(down=1, down_bytes=array.nbytes)
        return array.copy()

    copy_out = to_host

    def all_to_host(self, *arrays):
        return list(map(self.to_host, arrays))


class TimelessBackend(CudaBackend):
    def _require(self, *_):
        """No self-check could pass."""

    def moments(self, rows):
        super().moments(rows)
        n_rows, n_features = rows.values.shape
        return Moments(n_rows, None, float(n_rows), np.zeros(n_features), np.full(n_features, float(n_rows)))


def measure(*arguments):
    """Seconds within the command's passes: of the thread that launches, and of all threads."""
    seconds, reduce = np.zeros(2), BaseEngine.reduce

    def clocks():
        own = time.thread_time() - device_seconds[threading.get_ident()]
        return np.array([own, time.process_time() - device_seconds.total()])

    def timed_reduce(*arguments):
        began = clocks()
        result = reduce(*arguments)
        seconds[:] += clocks() - began
        return result

    transfers.clear()
    with (
        patch("daskkm.kernels.cuda.why_unavailable", lambda: None),
        patch(
            "daskkm.kernels.cuda.create_cuda_backend", lambda: TimelessBackend(TimelessDevice(), fused=True)
        ),
        patch.multiple("daskkm.commands.workers", **NO_CLUSTER),
        patch("daskkm.kernels.cuda.backend.why_not_ranking", lambda _: None, create=True),  # in a release
        patch.object(BaseEngine, "reduce", timed_reduce),
        threadpool_limits(1),
        redirect_stdout(io.StringIO()),
    ):
        daskkm([*map(str, arguments), "--backend", "cuda", "--overwrite"])
    return seconds


def commands(folder, n_rows):
    """By name: the rows, and the arguments. Those of dedup lie in clusters, and a tenth are near copies."""
    rows, few = (folder / name for name in ("rows.npy", "few.npy"))
    np.save(rows, values := rng.standard_normal((n_rows, N_FEATURES), np.float32).astype(np.float16))
    start = values[:N_CLUSTERS]
    KMeans(N_CLUSTERS, init=start, max_iter=1, backend="cpu").fit(start).save(model := folder / "model.npz")
    means = rng.standard_normal((int(2 * (n_rows // 4) ** 0.5), N_FEATURES), np.float32)
    values = values[: n_rows // 4] + rng.choice(means, n_rows // 4)
    values[1::10] = values[::10][: len(values[1::10])] + 0.01
    np.save(few, values.astype(np.float16))
    KMeans(len(means), init=means, max_iter=1, metric="cosine", backend="cpu").fit(means).save(
        folder / "few.npz"
    )
    return {
        "fit": (n_rows, "fit", rows, "-k", N_CLUSTERS),
        "predict": (n_rows, "predict", model, rows),
        "top": (n_rows, "predict", model, rows, "--top", 10),
        "partition": (n_rows, "partition", model, rows),
        "dedup": (len(values), "dedup", few, "--threshold", 0.98, "--model", folder / "few.npz"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["fit", "predict", "top", "partition", "dedup"])
    parser.add_argument("--rows", type=int, default=2**20)
    options = parser.parse_args()
    print(
        "| Command | Launching thread, ns a row | All threads | Uploads | MB | Downloads | MB |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        known = commands(Path(folder), options.rows)
        for name in options.names:
            n_rows, *arguments = known[name]
            # The first run also loads libraries and compiled kernels.
            _, seconds = (measure(*arguments, "-o", f"{folder}/{name}") for _ in range(2))
            figures = (
                *(1e9 * seconds / n_rows),
                transfers["up"],
                transfers["up_bytes"] / 1e6,
                transfers["down"],
                transfers["down_bytes"] / 1e6,
            )
            print(f"| {name} |", " | ".join(f"{each:,.0f}" for each in figures), "|", flush=True)


if __name__ == "__main__":
    main()
