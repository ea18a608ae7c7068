"""Quantise each matrix in a safetensors file with a k-means codebook, beside rounding to even steps."""

import argparse
import time
import tracemalloc

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open

from daskkm import KMeans


def rounding(weights, levels):
    low, step = weights.min(), (np.ptp(weights) or 1) / np.float32(levels - 1)
    codes = np.rint((weights - low) / step).astype(np.uint8)
    return low + step * np.arange(levels, dtype=np.float32), codes


def kmeans(weights, levels):
    model = KMeans(levels, random_state=0).fit(weights.reshape(-1, 1))
    return model.cluster_centers_.ravel(), model.labels_.astype(np.uint8)


def matrices(path):
    """One flattened matrix at a time. Biases, norms and other small tensors are usually kept as they are."""
    with safe_open(path, framework="numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118  (not a dict)
            tensor = tensors.get_slice(name)
            shape = tensor.get_shape()
            if len(shape) == 2 and np.prod(shape) >= 4096 and "F" in tensor.get_dtype():
                yield tensors.get_tensor(name).astype(np.float32).ravel()


def measure(method, path, bits):
    """Relative RMS error, seconds, and the most memory allocated beside the matrix itself."""
    squared_error = squared_weight = seconds = peak = 0
    for weights in matrices(path):
        tracemalloc.start()
        started = time.perf_counter()
        codebook, codes = method(weights, 2**bits)
        seconds += time.perf_counter() - started
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        squared_error += np.square(codebook[codes] - weights).sum(dtype=np.float64)
        squared_weight += np.square(weights).sum(dtype=np.float64)
    if not squared_weight:
        raise SystemExit(f"{path} holds no floating-point matrix of 4,096 weights or more")
    return np.sqrt(squared_error / squared_weight), seconds, peak


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="a .safetensors file")
parser.add_argument("--bits", type=int, nargs="+", choices=range(4, 9), default=[4, 5, 6, 7, 8])
arguments = parser.parse_args()

kmeans(np.arange(10_000, dtype=np.float32), 16)  # so that loading the kernels is not timed
print("bits  method    relative error  seconds  peak MB")
for bits in arguments.bits:
    for method in (rounding, kmeans):
        error, seconds, peak = measure(method, arguments.file, bits)
        print(f"{bits:4}  {method.__name__:8}  {error:14.5f}  {seconds:7.2f}  {peak / 1e6:7.1f}")
