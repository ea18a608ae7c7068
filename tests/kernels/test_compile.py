"""NVRTC compiles what the launch code asks for, on every architecture and without spills.

The variants are found by running the launch code. Each architecture compiles every file with every value
of every macro, and between them they compile every tile shape and stored type. DASKKM_ALL_VARIANTS=1
compiles the whole product instead, which takes many times as long.
"""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from daskkm.kernels.cuda import averages, compiler, pairs, ranking
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.compiler import SOURCE_FOLDER, CompileError, Variant, compile_variant, target_name
from daskkm.kernels.cuda.launcher import Launcher
from daskkm.protocols import Preparation, Rows, center_dtype
from tests.emulator import DeviceArray, EmulatedDevice
from tests.kernels.backend_checks import STORED_TYPES

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
ALLOWED_SPILL_BYTES = {100: 32, 120: 32}  # the launch bounds were chosen for Hopper
FEATURES = (*range(1, 18), 36, 63, 64, 128, 250, 500, 768, 1000, 1500, 2000, 3000, 5000)
CLUSTERS = (*range(1, 13), 32, 33, 70, 100, 150, 256, 300)


class RecordingDevice(EmulatedDevice):
    """Notes the kernels that are asked for, and runs none."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.requests = set()

    def kernel(self, variant, name):
        self.requests.add((variant, name))

        def launch(*arguments, shared_bytes=0):
            if name == "draw_keys":  # its histogram decides whether the next kernel is needed
                arguments[-1].contents[0] = 1
            if name == "measure_rows":  # a pool's norms decide its type
                arguments[-1].contents[:] = 1

        return launch

    def empty(self, shape, dtype):
        return DeviceArray(None, np.zeros(shape, dtype))

    def reserve(self, nbytes):
        pass

    def address(self, array):
        return array.contents.ctypes.data

    def matmul_transposed(self, left, right, out):
        pass


def use_every_method(backend, device):
    backend._require = lambda *_: None  # no self-check could pass
    everything = device.architecture == 90 or os.environ.get("DASKKM_ALL_VARIANTS")
    types = STORED_TYPES if everything else ["uint8", "float16", "float32", "float64"]
    for stored, n_features in itertools.product(map(np.dtype, types), FEATURES):
        values = device.empty(3 * n_features + 1, stored)
        aligned, shifted = (Rows(part.reshape(3, -1)) for part in (values[:-1], values[1:]))
        backend.moments(Rows(aligned.values, None, Preparation(unit_norm=True)))
        backend.gather(aligned, np.arange(2))
        backend.draw(aligned, None, 0, 0, 1, np.inf)
        for real, n_clusters in itertools.product({center_dtype(stored), np.dtype(np.float64)}, CLUSTERS):
            if n_clusters * n_features < 30_000:
                centers = backend.load_centers(np.zeros((n_clusters, n_features), real), stored)
                total = backend.accumulate(None, 0, backend.step(aligned, centers), 2)
                partial = backend.rounded(backend.accumulate(total, 1, backend.step(shifted, centers), 2))
                backend.assign(aligned, centers)
                ranking.rank(Launcher(device), aligned.values, centers, 1, True)
                ranking.estimate_two(Launcher(device), aligned.values, centers, True)
                backend.pairwise(aligned, centers)
                backend.update(partial, centers, False)
    for real in (np.float32, np.float64):
        rows, few = device.empty((2, 2), real), np.arange(2)
        averages.follow(
            Launcher(device), rows, few, np.ones(2), np.arange(3), (rows, rows, np.ones((3, 2))), 1, 0
        )
        tiles, _ = pairs.plan_tiles(device.to_device, rows, rows, np.arange(4), np.ones(4), [(few, few)])
        pairs.compare_tiles(Launcher(device), tiles)
        pairs.list_visits(
            Launcher(device), *[device.empty((2, 2), np.float32)] * 2, slice(None), None, 0.0, 0.0
        )
    for real, n_trials in itertools.product((np.float32, np.float64), range(1, 33)):
        backend.greedy(np.ones((2, 2), real), np.ones(2), np.ones(2), np.zeros((1, n_trials)), 0.0)


@cache
def requests(architecture):
    device = RecordingDevice(architecture)
    for fused in (True, False):
        use_every_method(CudaBackend(device, fused=fused), device)
    return device.requests


def aspects(architecture, variant):
    """What compiling this variant for this architecture covers."""
    file, defines = variant.file, variant.defines
    shape = tuple(define for define in defines if define[0] != "STORED")
    own = {(architecture, file, define) for define in (None, *shape)}
    return own | {(file, shape)} | {(file, define) for define in defines}


@cache
def chosen_builds():
    builds = [(a, variant) for a in ARCHITECTURES for variant in {variant for variant, _ in requests(a)}]
    builds.sort(key=repr)
    if os.environ.get("DASKKM_ALL_VARIANTS"):
        return builds
    np.random.default_rng(0).shuffle(builds)
    uncovered, chosen = {build: aspects(*build) for build in builds}, []
    while covered := uncovered[best := max(uncovered, key=lambda build: len(uncovered[build]))]:
        chosen.append(best)
        uncovered = {build: rest - covered for build, rest in uncovered.items()}
    return chosen


def complaints(variant, architecture):
    """Registers that go to memory, warnings, and notes that ptxas made wgmma wait or ignored setmaxnreg."""
    _, log = compile_variant(variant, target_name(architecture), ("--ptxas-options=-v",))

    def is_complaint(line):
        spilled = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", line)), default=0)
        return spilled > ALLOWED_SPILL_BYTES.get(architecture, 0) or re.search(
            "warning|Performance Loss", line
        )

    lines = filter(is_complaint, log.splitlines())
    return [" ".join([variant.file, *variant.flags, *line.split()]) for line in lines]


@pytest.mark.slow
def test_the_launch_code_reaches_every_kernel():
    written = {
        (file.name, name)
        for file in SOURCE_FOLDER.glob("*.cu")
        for name in re.findall(r"^KERNEL\(.*?\)\s+(\w+)\(", file.read_text(), re.MULTILINE)
    }
    assert written == {(variant.file, name) for a in ARCHITECTURES for variant, name in requests(a)}


@pytest.mark.parametrize("architecture", [90, 120])
def test_a_steps_kernels_compile(architecture):
    device = RecordingDevice(architecture)
    backend = CudaBackend(device, fused=True)
    backend.step(
        Rows(device.empty((300, 768), np.float16)), backend.load_centers(np.zeros((300, 768), "f4"), "f2")
    )
    scoring = {variant for variant, name in device.requests if name == "score"}
    assert len(scoring) == 2
    assert not [line for variant in scoring for line in complaints(variant, architecture)]


@pytest.mark.parametrize("file", ["select.cu", "follow.cu", "visits.cu", "pairs.cu"])
def test_the_kernels_without_a_fallback_compile(file):
    assert not complaints(Variant(file, (("STORED", "f32"), ("REAL", "f32"))), 90)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_variants_compile_without_spills(architecture):
    variants = [variant for chosen, variant in chosen_builds() if chosen == architecture]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        found = [
            line for lines in pool.map(complaints, variants, itertools.repeat(architecture)) for line in lines
        ]
    assert not found, "\n".join(found)


def test_a_spill_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "crowded.cu").write_text(
        """extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* values) {
          float held[100];
          _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = values[i];
          _Pragma("unroll") for (int i = 0; i < 100; ++i) values[i] = held[99 - i];
        }"""
    )
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", tmp_path)
    assert complaints(Variant("crowded.cu"), 80)


def test_a_refusal_names_the_file_and_the_cause():
    with pytest.raises(CompileError, match=r"(?s)low_dim\.cu does not compile for sm_80.*FEATURES"):
        compile_variant(Variant("low_dim.cu", (("STORED", "f32"), ("REAL", "f32"))), "sm_80")
