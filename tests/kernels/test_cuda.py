"""What only the CUDA back end has: regimes, tiers, chunks and older cards. On the emulator and on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.gpu import probe
from daskkm.kernels.cuda import bounds, few_centers, one_read, products, ranking, sums
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.kernels.cuda.launcher import DeviceCenters, Launcher
from daskkm.kernels.cuda.selfcheck import hard_block
from daskkm.kernels.cuda.tiers import label_rows
from daskkm.protocols import Rows
from tests import oracle
from tests.emulator import EmulatedDevice
from tests.emulator.arrays import POISON
from tests.kernels.backend_checks import assert_same_bits, check_block, check_rank, noise, step_totals
from tests.kernels.conftest import real_device

each_path = pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
each_product_regime = pytest.mark.parametrize("n_centers", [100, 260])
each_tensor_kernel = pytest.mark.parametrize("architecture", [None, 89, 80, 75])


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.emulated), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def open_device(request):
    def open_device(architecture=None):
        emulated = EmulatedDevice(architecture or 90)
        if request.param == "emulated":
            return emulated
        device = real_device(architecture)
        device.max_shared_bytes = min(device.max_shared_bytes, emulated.max_shared_bytes)
        return device

    return open_device


def tier_counts(device, values, centers, fused=True):
    """How many rows were in doubt, went on to direct differences, and went through all centres in float64."""
    loaded = DeviceCenters(centers, device.to_device(centers))
    _, counters = label_rows(Launcher(device), device.to_device(values), loaded, fused)
    return tuple(device.to_host(counters)[:3])


@each_tensor_kernel
@pytest.mark.parametrize("n_features", [13, 64, 100, 190, 256, 330])
def test_tensor_kernels_on_every_card(open_device, architecture, n_features):
    """From one slab of features to more than the ring has stages, with several tiles of rows and centres."""
    check_block(CudaBackend(open_device(architecture), fused=True), *hard_block(700, n_features, 530))


@each_tensor_kernel
@pytest.mark.parametrize("shape", [(13, 33), (32, 100), (100, 129), (95, 256), (700, 20)], ids=str)
def test_few_centers_on_every_card(open_device, architecture, shape):
    device, (values, centers) = open_device(architecture), hard_block(1701, *shape)
    device.n_multiprocessors = 1  # so that a warp takes several tiles of rows
    assert few_centers.fits(Launcher(device), centers)
    check_block(CudaBackend(device, fused=True), values, centers)


def test_doubtful_rows_past_the_list_go_to_direct_differences(open_device, monkeypatch):
    values, centers = hard_block(600, 40, 70)
    in_doubt, _, _ = tier_counts(open_device(), values, centers)
    monkeypatch.setattr(few_centers, "MAX_LISTED_ROWS", 50)
    assert tier_counts(open_device(), values, centers)[:2] == (in_doubt, in_doubt - 50)
    check_block(CudaBackend(open_device(), fused=True), values, centers)


@pytest.mark.parametrize("architecture", [80, 75])
@pytest.mark.parametrize("shape", [(5, 70), (109, 7), (900, 3)], ids=str)
def test_direct_kernels_on_older_cards(open_device, architecture, shape):
    check_block(CudaBackend(open_device(architecture), fused=True), *hard_block(301, *shape))


@each_tensor_kernel
@pytest.mark.parametrize("pattern", probe.PATTERNS)
def test_tensor_cores_round_within_the_bound(open_device, architecture, pattern):
    assert 0 < probe.share_of_bound(open_device(architecture), pattern, 512) < 1


@each_path
def test_chunks_do_not_change_the_bits(open_device, fused, monkeypatch):
    backend, (values, centers) = CudaBackend(open_device(), fused=fused), hard_block(1000, 70, 290)
    whole = step_totals(backend, values, centers)
    monkeypatch.setattr(products, "WORKSPACE_BYTES", 100_000)
    assert_same_bits(check_block(backend, values, centers), whole)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("shape", [(300, 4, 50), (300, 128, 5), (300, 36, 50), (300, 64, 260)], ids=str)
def test_alignment_does_not_change_the_bits(open_device, shape, dtype):
    backend, (values, centers) = CudaBackend(open_device(), fused=True), noise(*shape, dtype, 100, 10)
    shifted = backend.upload(np.concatenate([values[0, :1], values.ravel()]))[1:].reshape(values.shape)
    found = backend.totals(backend.step(Rows(shifted), backend.load_centers(centers, values.dtype)))
    assert_same_bits(found, check_block(backend, values, centers))


@pytest.mark.parametrize("n_centers", [1, 3, 4095, 4096, 100_000, 20_000_000])
def test_the_sort_is_stable(open_device, n_centers):
    device = open_device()
    labels = np.random.default_rng(0).integers(-1, n_centers, 3001).astype(np.int32)
    keys = np.where(labels < 0, n_centers, labels)
    pairs = device.to_host(sums.sort_by_label(Launcher(device), device.to_device(labels), n_centers))
    assert_array_equal(pairs[:, 1], np.argsort(keys, kind="stable"))
    assert_array_equal(pairs[:, 0], np.sort(keys))


@pytest.mark.parametrize("n_features", [2, 33, 260])
def test_one_huge_cluster_among_empty_ones(open_device, n_features, monkeypatch):
    monkeypatch.setattr(sums, "MAX_RUNS", 20)
    values, centers = noise(2100, n_features, 40)
    centers[1:] += 20
    values[77] += 20
    totals = check_block(
        CudaBackend(open_device(), fused=True), values, centers, np.linspace(0, 1, len(values))
    )
    assert totals.counts[0] == len(values) - 1


@pytest.mark.parametrize("shape", [(100, 1), (180, 9), (300, 12), (1000, 3), (1400, 2)], ids=str)
def test_few_centers_take_one_read(open_device, shape, monkeypatch):
    monkeypatch.setattr(one_read, "MAX_THREAD_BLOCKS", 2)
    device, (values, centers) = open_device(), hard_block(331, *shape)
    assert one_read.OneRead.plan(Launcher(device), values, centers) is not None
    check_block(CudaBackend(device, fused=True), values, centers, np.linspace(0, 1, len(values)))


@each_path
@pytest.mark.parametrize("trap", ["none", "offset", "far centre", "small unit", "large unit"])
@each_product_regime
def test_the_first_tier_decides_most_rows(open_device, fused, trap, n_centers):
    values, centers = noise(1000, 32, n_centers, offset=1e4 * (trap == "offset"))
    if trap == "far centre":
        centers[0] = 1e20
    unit = np.float32({"small unit": 1e-20, "large unit": 1e20}.get(trap, 1))
    in_doubt, by_tiles, _ = tier_counts(open_device(), values * unit, centers * unit, fused)
    assert in_doubt < (80 if fused else 10)
    assert not (fused and by_tiles)


@each_path
@each_product_regime
def test_distant_groups_stop_at_direct_differences(open_device, fused, n_centers):
    values, centers = noise(1000, 32, n_centers)
    values[::2] += 1e4
    centers[::2] += 1e4
    check_block(CudaBackend(open_device(), fused=fused), values, centers)
    _, by_tiles, by_scan = tier_counts(open_device(), values, centers, fused)
    assert by_tiles >= 500
    assert by_scan < 10


@each_path
def test_rows_too_long_for_the_product_bound(open_device, fused, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_PRODUCT_FEATURES", 20)
    values, centers = hard_block(300, 21, 270)
    values[5, 3] = np.inf
    check_block(CudaBackend(open_device(), fused=fused), values, centers)


@each_path
@each_product_regime
def test_a_center_whose_shift_overflows_can_still_win(open_device, fused, n_centers):
    values, centers = noise(50, 20, n_centers, scale=3e37)
    values[:, 0], centers[:, 0], centers[1, 0] = 2.3e38, -1e38, 2.5e38
    assert check_block(CudaBackend(open_device(), fused=fused), values, centers).counts[1] == 50


def test_greedy_steps_beside_a_huge_fill_value(open_device):
    pool, _ = noise(200, 3, 1)
    pool[7] = -3.4e38
    nearest = ((pool.astype(np.float64) - pool[0]) ** 2).sum(axis=1)
    uniforms = np.random.default_rng(0).random((10, 3))
    chosen = CudaBackend(open_device(), fused=True).greedy(pool, np.ones(200), nearest, uniforms, 0.0)
    assert (chosen[0], len(set(chosen))) == (7, 10)


def test_ranking_holds_one_tile_of_distances_at_a_time(open_device, monkeypatch):
    device, (values, centers) = open_device(), noise(500, 4, 300)
    backend = CudaBackend(device, fused=True)
    check_rank(backend, values, centers, 3)  # a process's first ranking also runs the self-checks
    device.peak_bytes = 0
    monkeypatch.setattr(products, "WORKSPACE_BYTES", 100_000)
    check_rank(backend, values, centers, 3)
    assert getattr(device, "peak_bytes", 0) < 200_000  # all distances would take 1,200,000


@each_path
def test_a_start_ranks_by_one_matrix_product(open_device, fused, monkeypatch):
    backend, (values, centers) = (
        CudaBackend(open_device(), fused=fused),
        noise(400, 40, 300, offset=50, scale=9),
    )
    values[7, 1] = np.inf
    router = backend.load_routes(centers, np.zeros(300, np.int32), np.ones(300))  # with the self-check
    monkeypatch.setattr(products, "WORKSPACE_BYTES", 100_000)
    if fused:  # the bits of CuPy's product depend on the other rows, so the portable path ranks exactly
        monkeypatch.delattr(ranking, "rank")
    (labels, _), distances = router.nearest_two(values)[0].T, router.nearest_two(values)[1]
    assert (labels[7], np.isnan(distances[7]).all()) == (-1, True)
    squares, others = oracle.squared_distances(values, centers), np.arange(400) != 7
    assert_allclose(distances[others], np.sort(squares)[others, :2], rtol=2e-3)
    assert_allclose(distances[others, 0], squares[others, labels[others]], rtol=1e-12)


@pytest.mark.emulated
@pytest.mark.parametrize("shape", [(3, 3), (32, 100), (21, 17)])
def test_downloads_hold_no_unwritten_bytes(shape, monkeypatch):
    device, (values, centers), downloads = EmulatedDevice(90), noise(130, *shape), []
    backend, to_host = CudaBackend(device, fused=True), device.to_host
    loaded = backend.load_centers(centers, values.dtype)
    partial = backend.step(Rows(backend.upload(values)), loaded)
    monkeypatch.setattr(device, "to_host", lambda array: downloads.append(to_host(array)) or downloads[-1])
    backend.update(partial, loaded, False)
    assert len(backend.greedy(values[:3], np.ones(3), np.ones(3), np.full((9, 2), 0.5), 0.0)) < 9
    assert not any((each.view(np.uint32) == POISON * 0x10001).any() for each in downloads)
