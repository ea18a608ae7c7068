"""Lloyd iterations on data that lies on the device: daskkm beside tiled CuPy, flash-kmeans and flashlib."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np

from benchmarks.gpu.data import GPU_WORKLOADS, drawn_on_device, given_start
from benchmarks.gpu.peers import contestants, count_wrong_labels
from benchmarks.workloads import ITERATIONS, WORKLOADS
from daskkm.kernels.cuda.device import Device

MAX_BASELINE_PRODUCTS = 1e13  # beyond it, the float32 baseline takes too much of gpu-check's time


def timed(function, *arguments, repeats=5, patience=0.5):
    """The median seconds of a few calls, fewer if they are slow, and the last result."""
    seconds = []
    while len(seconds) < repeats and sum(seconds) < patience:
        cupy.cuda.runtime.deviceSynchronize()
        began = time.perf_counter()
        result = function(*arguments)
        cupy.cuda.runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def measure_ceilings():
    """Bytes a second through device memory, and float16 operations a second."""
    source, target = cupy.ones((2, 1 << 30), np.uint8)
    matrix = cupy.random.default_rng(0).standard_normal((8192, 8192), "float32").astype(np.float16)
    matrix @ matrix.T
    copy_seconds, _ = timed(target.data.copy_from_device_async, source.data, source.nbytes)
    product_seconds, _ = timed(lambda: matrix @ matrix.T)
    return 2 * source.nbytes / copy_seconds, 2 * len(matrix) ** 3 / product_seconds


def measure(contestant, rows, start):
    """The mean seconds of an iteration; the seconds of the whole fit; memory; wrong labels."""
    contestant.fit(rows, start, 1)
    peak, iteration_seconds = contestant.peak_bytes(rows, start, 2), []
    seconds, _ = timed(lambda: iteration_seconds.append(contestant.fit(rows, start, ITERATIONS)), repeats=25)
    n_wrong = count_wrong_labels(rows, *contestant.result(rows))
    return statistics.median(iteration_seconds), seconds, peak, n_wrong


def run_workload(name, rows, start, entrants, ceilings):
    """Prints the workload's lines; returns each contestant's seconds a whole fit, and any fault of ours."""
    workload, (bandwidth, rate) = GPU_WORKLOADS[name], ceilings
    floor = max(rows.nbytes / bandwidth, 2 * rows.size * len(start) / rate)
    fit_seconds, faults = {}, []
    for contestant in entrants:
        if contestant.name == "tiled CuPy" and rows.size * len(start) > MAX_BASELINE_PRODUCTS:
            continue
        try:
            each, whole, peak, n_wrong = measure(contestant, rows, start)
        except Exception as error:
            if contestant.name == "daskkm":
                raise
            print(f"| {name} | {contestant.name} | failed: {type(error).__name__} | | | | | |")
            continue
        fit_seconds[contestant.name], ours = whole, "|"
        if contestant.name == "daskkm":
            model = contestant.model
            rechecked = statistics.mean(entry["rechecked_share"] for entry in model.history_)
            ours = f"{rechecked:.2%} | {1e3 * floor:.3f}"
            if n_wrong:
                faults.append(f"{name}: {n_wrong} wrong labels")
            inertia, tolerance = model.inertia_ / len(rows), 4e-3 if workload.grid else 1e-4
            if workload.given_inertia and abs(inertia / workload.given_inertia - 1) > tolerance:
                faults.append(f"{name}: inertia {inertia:.6g} a row, not {workload.given_inertia}")
        figures = f"{1e3 * each:.3f} | {1e3 * whole:.1f} | {peak / 1e6:.0f} | {n_wrong:,}"
        print(f"| {name} | {contestant.name} | {figures} | {ours} |", flush=True)
    return fit_seconds, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(GPU_WORKLOADS))
    names = parser.parse_args().workloads
    with ThreadPoolExecutor(len(WORKLOADS)) as pool:
        recipes = {name: pool.submit(WORKLOADS[name].rows) for name in names if name in WORKLOADS}
        entrants = contestants()
    ceilings = measure_ceilings()
    print(f"{Device().name}: copies {ceilings[0] / 1e9:.0f} GB/s, float16 {ceilings[1] / 1e12:.0f} TFLOP/s\n")
    print("| Workload | | Iteration, ms | Fit, ms | Memory, MB | Wrong labels | Rechecked | Floor, ms |")
    print("|---" * 8 + "|")
    results, faults = [], []
    for name in names:
        rows = cupy.asarray(recipes.pop(name).result()) if name in WORKLOADS else drawn_on_device(name)[0]
        seconds, found = run_workload(name, rows, given_start(name, rows), entrants, ceilings)
        results.append(seconds)
        faults += found
    print()
    for peer in entrants[1:]:
        if ratios := [each[peer.name] / each["daskkm"] for each in results if peer.name in each]:
            mean = statistics.geometric_mean(ratios)
            print(f"Whole fits against {peer.name}: geometric mean {mean:.1f}×, least {min(ratios):.2f}×")
    raise SystemExit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
