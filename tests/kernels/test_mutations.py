"""The emulated checks have teeth: without any one barrier, or with a bound of zero, one of them fails."""

import re
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from unittest.mock import patch

import numpy as np
import pytest

from daskkm.errors import InputError
from daskkm.kernels import create_backend
from daskkm.kernels.cuda import bounds, few_centers
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.compiler import SOURCE_FOLDER
from daskkm.kernels.cuda.selfcheck import hard_block
from daskkm.protocols import Preparation
from tests.emulator import EmulatedDevice, KernelFault
from tests.kernels.backend_checks import check_assign, check_block, check_rank, noise

pytestmark = pytest.mark.emulated


def on_borders(n_features, n_clusters):
    def check(backend):
        _, centers = noise(0, n_features, n_clusters)
        random = np.random.default_rng(0)
        first, second = centers[random.integers(0, n_clusters, (2, 2500))].astype(np.float64)
        shares = 0.5 + random.choice([-1, 1], (2500, 1)) * 10 ** random.uniform(-9, -1, (2500, 1))
        check_assign(backend, (first + shares * (second - first)).astype(np.float32), centers)

    return check


def subnormal_distances(n_features, n_clusters):
    return lambda backend: check_assign(backend, *noise(1000, n_features, n_clusters, scale=1e-22))


def whole_step(n_rows, n_features, n_clusters, **preparation):
    def check(backend):
        check_block(backend, *hard_block(n_rows, n_features, n_clusters), None, Preparation(**preparation))

    return check


def few_rows_in_doubt(backend):
    """Rechecks put right a scaling or scores that are garbage, so only their number shows it."""
    for seed in range(3):
        assert check_block(backend, *noise(600, 70, 40, scale=1e6, seed=seed)).n_rechecked < 40


def tight_groups(backend):
    """Float16 holds these almost exactly, so only the sums' rounding can mislead the scores."""
    rows, centers = noise(400, 40, 64, "float16")
    corners = np.random.default_rng(0).choice([-1024, 1024], (16, 8))
    rows[:, :8], centers[:, :8] = np.tile(corners, (25, 1)), np.tile(corners, (4, 1))
    check_assign(backend, rows, centers)


def a_speck_at_the_origin(backend):
    """Three centres so much smaller than the others that their scores are subnormal."""
    for size in (5e-24, 1e-23, 2e-23, 5e-23, 1e-22):
        rows, centers = noise(400, 40, 64)
        centers[1:4] *= size
        check_assign(backend, rows * size, centers)


def ranked_on_borders(backend):
    check_rank(backend, *hard_block(300, 40, 70), 1)


def permuted_centers(backend):
    """The distances to a pair of centres differ only by the order of their sums."""
    _, centers = noise(0, 70, 80, "float64")
    centers[40:] = centers[:40, ::-1]
    check_assign(backend, np.outer(np.linspace(-9, 9, 200), np.ones(70)), centers)


def greedy_steps(backend):
    pool, _ = noise(500, 70, 1, "float64")
    arguments = (pool, np.ones(500), np.full(500, 200.0), np.random.default_rng(0).random((6, 4)), 0.0)
    np.testing.assert_array_equal(backend.greedy(*arguments), create_backend("cpu").greedy(*arguments))


@dataclass(frozen=True)
class Check:
    function: object
    architecture: int = 90
    fused: bool = True
    tf32: bool = False
    few: bool = False  # whether few centres get their own kernel

    def run(self, folder=SOURCE_FOLDER):
        """Returns the files that it launched."""
        device = EmulatedDevice(self.architecture, source_folder=folder)
        device.matmul_may_use_tf32, device.seconds_per_block = self.tf32, 5.0
        with patch.object(few_centers, "MAX_CENTERS", few_centers.MAX_CENTERS * self.few):
            self.function(CudaBackend(device, fused=self.fused))
        return {file for file, _ in device.launches}

    def fails(self, folder=SOURCE_FOLDER):
        assert self.files
        try:
            self.run(folder)
        except (AssertionError, KernelFault, InputError):
            return True
        return False

    @cached_property
    def files(self):
        """Those that it launches, and passes with, before any mutation."""
        return self.run()


TENSOR_STEP = Check(whole_step(300, 330, 270))
BARRIER_CHECKS = [
    Check(whole_step(1500, 3, 300)),
    Check(whole_step(300, 145, 7, unit_norm=True)),
    TENSOR_STEP,
    replace(TENSOR_STEP, architecture=80),
    replace(TENSOR_STEP, architecture=75),  # with room for one stage only
    Check(on_borders(40, 70), fused=False),
    Check(few_rows_in_doubt, 80),
    Check(few_rows_in_doubt, few=True),
    Check(greedy_steps),
]
BARRIER = r"__sync(?:threads|warp)\(\);|(?:wait_for_copies|warpgroup_wait)<[^;]*;|barrier_wait\([^;]*;"
SOURCES = {
    file.name: file.read_text() for file in sorted(SOURCE_FOLDER.glob("*.cu*")) if file.name != "ptx.cuh"
}
# By file and number in it: barriers that a card needs, but whose absence the emulator cannot show.
# A collective instruction beside each makes the lanes meet anyway. On a card it does not order their memory.
UNSEEN = {
    ("score_warpgroup.cu", 2): "the lanes' reads of a stage's biases, before lane 0 hands the stage back",
    ("sort.cu", 4): "the bins' first places, before other lanes read them",
    ("sort.cu", 6): "a bin's new place, before the next rows read it",
}


def barriers():
    for file, source in SOURCES.items():
        for number, found in enumerate(re.finditer(BARRIER, source), 1):
            if (file, number) not in UNSEEN:
                marks = [] if file == "partials.cu" else pytest.mark.slow
                yield pytest.param(file, found.span(), id=f"{file}-{number}", marks=marks)


def mutated(folder, file, pattern, replacement):
    shutil.copytree(SOURCE_FOLDER, folder, dirs_exist_ok=True)
    source, count = re.subn(pattern, replacement, (folder / file).read_text())
    assert count, f"{file} no longer holds {pattern}"
    (folder / file).write_text(source)
    return folder


@pytest.mark.parametrize(("file", "span"), list(barriers()))
def test_removing_one_barrier_fails(tmp_path, file, span):
    folder = shutil.copytree(SOURCE_FOLDER, tmp_path / "src")
    (folder / file).write_text(f"{SOURCES[file][: span[0]]};{SOURCES[file][span[1] :]}")
    checks = (check for check in BARRIER_CHECKS if file.endswith(".cuh") or file in check.files)
    assert any(check.fails(folder) for check in checks)


@pytest.mark.parametrize(
    ("bound", "term", "check"),
    [
        pytest.param("direct_errors", 0, Check(on_borders(12, 20)), id="low-dimension"),
        pytest.param("direct_errors", 0, Check(on_borders(110, 7)), id="one-read"),
        pytest.param("direct_errors", 0, Check(on_borders(40, 20), fused=False), id="tiles"),
        pytest.param("direct_errors", 1, Check(subnormal_distances(12, 20)), id="low-dimension-underflow"),
        pytest.param("direct_errors", 1, Check(subnormal_distances(110, 7)), id="one-read-underflow"),
        pytest.param("direct_errors", 1, Check(a_speck_at_the_origin, fused=False), id="tiles-underflow"),
        pytest.param("product_errors", 0, Check(tight_groups), id="wgmma"),
        pytest.param("product_errors", 0, Check(tight_groups, 80), id="mma"),
        pytest.param("product_errors", 0, Check(tight_groups, few=True), id="few-centres"),
        pytest.param("direct_errors", 0, Check(permuted_centers), id="candidates"),
        pytest.param("product_errors", 0, Check(tight_groups, fused=False), id="portable"),
        pytest.param("product_errors", 1, Check(a_speck_at_the_origin, fused=False), id="portable-underflow"),
    ],
)
def test_a_bound_of_zero_fails(monkeypatch, bound, term, check):
    assert check.files
    sound = getattr(bounds, bound)

    def without_term(*arguments):
        return tuple(0.0 if index == term else value for index, value in enumerate(sound(*arguments)))

    monkeypatch.setattr(bounds, bound, without_term)
    assert check.fails()


def test_a_bound_that_ignores_tf32_fails(monkeypatch):
    check = Check(on_borders(40, 20), fused=False, tf32=True)
    assert check.files
    sound = bounds.product_errors
    monkeypatch.setattr(bounds, "product_errors", lambda n_features, _: sound(n_features, False))
    assert check.fails()


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "few"),
    [
        pytest.param("judge.cu", r"\+ margin\(", "+ 0 * margin(", False, id="margin"),
        pytest.param("score_few.cu", r"\+ margin\(", "+ 0 * margin(", True, id="few-centres-margin"),
        pytest.param("operands.cuh", r"residual = fma\([^;]*;", ";", False, id="residuals"),
    ],
)
def test_a_margin_that_ignores_float16_rounding_fails(tmp_path, file, pattern, replacement, few):
    assert Check(on_borders(40, 70), few=few).fails(mutated(tmp_path, file, pattern, replacement))


def test_a_shortlist_without_its_margin_fails(tmp_path):
    assert Check(ranked_on_borders).fails(mutated(tmp_path, "select.cu", r"\+ margin\(", "+ 0 * margin("))
