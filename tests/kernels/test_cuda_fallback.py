"""The self-check, the portable path behind it, and how the back end treats the device."""

import shutil
import warnings

import numpy as np
import pytest

from daskkm.errors import DeviceMemoryError, InputError, KernelFallbackWarning
from daskkm.kernels.cuda import compiler
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.selfcheck import hard_block
from daskkm.kernels.pairs import keep_in_order
from daskkm.protocols import Rows
from tests.emulator import EmulatedDevice
from tests.kernels.backend_checks import check_block, check_rank, noise, upload_rows

pytestmark = pytest.mark.emulated


def unchecked(*arguments, **options):
    device = EmulatedDevice(*arguments, **options)
    device.identity = object()
    return device


def refusing(is_refused):
    """A device on which NVRTC really fails for some kernel files."""
    device = unchecked()
    find_kernel = device.kernel

    def kernel(variant, name):
        if is_refused(variant):
            broken = compiler.Variant(variant.file, (*variant.defines, ("lane_index", "1")))
            compiler.compile_variant(broken, "sm_90a")
        return find_kernel(variant, name)

    device.kernel = kernel
    return device


def check_one_warning(device, cause, values, centers):
    with pytest.warns(KernelFallbackWarning, match=cause) as caught:
        check_block(CudaBackend(device), values, centers)
    again = CudaBackend(device)
    with warnings.catch_warnings(action="error"):
        check_block(again, values, centers)
    assert len(caught) == 1
    assert "\n" not in str(caught[0].message)
    assert again.describe()["kernels"] == "portable"
    assert again.describe()["fallback"] in str(caught[0].message)


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_a_sound_card_is_checked_once(architecture):
    device = unchecked(architecture)
    with warnings.catch_warnings(action="error"):
        description = CudaBackend(device).describe()
    assert (description["kernels"], description["fallback"]) == ("fused", None)
    assert {"label_low_dim", "label_and_sum", "score_few", "score", "rank_products"} <= {
        name for _, name in device.launches
    }
    device.launches.clear()
    CudaBackend(device)
    assert not device.launches


def test_an_older_card():
    check_one_warning(unchecked(70), "compute capability is 7.0", *hard_block(200, 40, 50))


def test_a_kernel_that_will_not_compile():
    device = refusing(lambda variant: variant.file == "score_warpgroup.cu")
    check_one_warning(device, "score_warpgroup.cu does not compile.*error", *hard_block(200, 40, 50))


def test_a_kernel_that_fails_only_after_the_self_check():
    device = refusing(lambda variant: ("FEATURES", 5) in variant.defines)
    check_one_warning(device, "low_dim.cu does not compile", *hard_block(200, 5, 50))


@pytest.mark.slow
def test_a_kernel_that_gives_wrong_labels(tmp_path):
    header = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "src") / "scores.cuh"
    header.write_text(header.read_text().replace("lane_index() % 4 * 2", "(3 - lane_index() % 4) * 2"))
    check_one_warning(unchecked(source_folder=header.parent), "labels wrong", *hard_block(200, 40, 50))


def test_a_kernel_whose_scores_are_garbage(tmp_path):
    kernel = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "src") / "score_few.cu"
    kernel.write_text(kernel.read_text().replace("= biases[i];", "= infinity<float>();"))
    check_one_warning(unchecked(source_folder=kernel.parent), "clear rows in doubt", *hard_block(200, 40, 50))


@pytest.mark.slow
def test_stored_scores_that_are_wrong_leave_the_nearest_few_to_the_portable_path(tmp_path):
    header = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "src") / "scores.cuh"
    header.write_text(header.read_text().replace("{values[i], values[i + 1]}", "{values[i + 1], values[i]}"))
    backend = CudaBackend(unchecked(source_folder=header.parent))
    with pytest.warns(KernelFallbackWarning, match="cannot rank centres"):
        check_rank(backend, *noise(20, 20, 100), 3)
    assert backend.describe()["kernels"] == "portable"


def a_start(backend):
    rows, centers = (backend.upload(each) for each in noise(2, 3, 2))
    backend.follow(
        rows, np.arange(2), np.ones(2), np.arange(3), (centers, centers, np.ones((3, 2))), 0.5, False
    )


def a_search(backend):
    keep_in_order(backend, np.eye(600, dtype=np.float32), 0.9, 100)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("file", "right", "wrong", "work", "words"),
    [
        ("select.cu", "n_taken += ", "n_taken *= ", lambda it: check_rank(it, *noise(9, 3, 5), 2), "rank"),
        ("sort.cu", "? 0 : label", "? 0 : label / 2", lambda it: check_block(it, *noise(9, 3, 50)), "total"),
        ("follow.cu", "mass += weight", "mass -= weight", a_start, "run the hierarchical start"),
        ("visits.cu", "reach + scores", "scores", a_search, "search"),
        ("pairs.cu", "atomicMin", "atomicMax", a_search, "search"),
    ],
    ids=["rank", "partial", "start", "visits", "pairs"],
)
def test_a_kernel_without_a_fallback_is_refused_if_it_is_wrong(tmp_path, file, right, wrong, work, words):
    kernel = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "src") / file
    kernel.write_text(kernel.read_text().replace(right, wrong))
    with pytest.raises(InputError, match=f"cannot {words}.*self-check"):
        work(CudaBackend(unchecked(source_folder=kernel.parent), fused=True))


def test_the_portable_path_allows_for_tf32():
    device = EmulatedDevice()
    device.matmul_may_use_tf32 = True
    check_block(CudaBackend(device, fused=False), *hard_block(2000, 24, 60))


@pytest.mark.parametrize("shape", [(400, 3, 50), (400, 100, 5), (400, 40, 50), (400, 40, 260)], ids=str)
def test_a_pass_never_waits_for_the_device_and_reuses_its_buffers(shape):
    device, (values, centers) = EmulatedDevice(), noise(*shape, "float16")
    backend = CudaBackend(device, fused=True)
    loaded, addresses, partial = backend.load_centers(centers, values.dtype), set(), None
    backend.step(Rows(device.to_device(values[:50])), loaded)  # a process's first step may run a self-check
    device.n_waits = 0
    for index, block in enumerate(np.split(values, 8)):
        borrowed = backend.upload(block, keep=False)
        assert borrowed.dtype == np.float16
        addresses.add(device.address(borrowed))
        latest = backend.step(Rows(borrowed), loaded)
        partial = backend.accumulate(partial, index, latest, 2)
        backend.release(borrowed)
    assert (device.n_waits, len(addresses)) == (0, 2)


def test_greedy_steps_do_not_return_to_the_host():
    device, (pool, _) = EmulatedDevice(), noise(300, 4, 1)
    uniforms = np.random.default_rng(0).random((100, 3))
    chosen = CudaBackend(device, fused=True).greedy(pool, np.ones(300), np.full(300, 1e3), uniforms, 0.0)
    assert (len(set(chosen)), device.n_waits) == (100, 2)


def test_a_full_device_is_an_error_that_leaves_the_back_end_usable():
    device, (values, centers) = EmulatedDevice(), noise(400, 40, 50)
    backend = CudaBackend(device, fused=True)
    rows, loaded = upload_rows(backend, values), backend.load_centers(centers, values.dtype)
    device.total_bytes = device.used_bytes + 40_000
    with pytest.raises(DeviceMemoryError):
        backend.step(rows, loaded)
    device.total_bytes = 1 << 30
    check_block(backend, values, centers)


def test_blocks_of_growing_size_do_not_pile_up():
    device = EmulatedDevice()
    backend = CudaBackend(device, fused=True)
    for size in range(10_000, 30_000, 100):
        backend.release(backend.upload(np.ones((size, 1), np.uint8), keep=False))
    assert device.peak_bytes < 5 * 30_000
