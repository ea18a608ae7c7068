"""Where the device's time goes in one Lloyd iteration, kernel by kernel."""

import argparse
import time
from collections import defaultdict

import cupy

from benchmarks.gpu.data import GPU_WORKLOADS, drawn_on_device
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.device import Device
from daskkm.protocols import Rows


class TimedDevice(Device):
    events = None  # a list while recording

    def kernel(self, variant, name):
        launch = super().kernel(variant, name)
        label = "collect" if ("MODE", 1) in variant.defines else name

        def timed(*arguments, **options):
            if self.events is None:
                return launch(*arguments, **options)
            start, stop = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            launch(*arguments, **options)
            stop.record()
            self.events.append((label, start, stop))

        return timed


def profile(rows, centers, architecture=None, fused=True):
    device = TimedDevice(architecture)
    backend = CudaBackend(device, fused=fused)

    def iterate(centers):
        loaded = backend.load_centers(centers, rows.dtype)
        return backend.update(backend.step(Rows(rows), loaded), loaded, False)

    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        update = iterate(centers)
        seconds.append(time.perf_counter() - began)
        centers = update.centers
    # With the device kept busy meanwhile, the events do not count the host's time between launches.
    ballast = cupy.ones((6144, 6144), cupy.float32)
    ballast @ ballast
    device.events = []
    iterate(centers)
    kernels = defaultdict(float)
    for label, start, stop in device.events:
        kernels[label] += cupy.cuda.get_elapsed_time(start, stop)
    listed = ", ".join(f"{label} {milliseconds:.3f}" for label, milliseconds in kernels.items())
    return (
        f"{1e3 * min(seconds):.3f} ms, {sum(kernels.values()):.3f} in kernels, "
        f"{update.n_rechecked / len(rows):.2%} rechecked: {listed}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(GPU_WORKLOADS))
    parser.add_argument("--architecture", type=int, help="run an older card's kernels, such as 80")
    parser.add_argument("--portable", action="store_true")
    options = parser.parse_args()
    for name in options.workloads:
        rows, start = drawn_on_device(name)
        print(name, profile(rows, start, options.architecture, not options.portable), flush=True)


if __name__ == "__main__":
    main()
