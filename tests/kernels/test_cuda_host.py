"""What the host does and holds beside a GPU, and what crosses the bus: through the real back end."""

import sys
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from daskkm import KMeans, find_duplicates, fitting, open_data, start_cluster
from daskkm.cli import main
from daskkm.curation import stages
from daskkm.engine import blocks, open_engine
from daskkm.errors import DeviceMemoryError, InputError
from daskkm.kernels.cpu.averages import follow
from daskkm.kernels.cuda import products
from daskkm.kernels.cuda.backend import CudaBackend
from daskkm.outputs.labels import LabelWriter
from daskkm.passes.base import Together
from daskkm.passes.labelling import writing_footprint
from daskkm.passes.sampling import DrawRows
from daskkm.passes.separation import MeasureSeparation
from daskkm.protocols import Preparation, Rows
from tests import oracle, stand_ins
from tests.curation.helpers import assert_equals_brute_force, awkward_rows, brute_force
from tests.emulator import EmulatedDevice
from tests.engine.helpers import Stored
from tests.kernels.backend_checks import assert_same_bits, check_block, check_rank, noise
from tests.kernels.test_cuda_fits import blobs

pytestmark = [pytest.mark.slow, pytest.mark.emulated]
IN_PROCESS = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def small_blocks(monkeypatch, n_rows):
    monkeypatch.setitem(blocks._RULES, "cuda", blocks._BlockRule(1, 1, n_rows, 2**28))


@pytest.fixture
def device(monkeypatch):
    """The process's GPU, on a host of four cores. Commands run in this process."""
    device = EmulatedDevice()
    monkeypatch.setattr("daskkm.kernels.cuda.why_unavailable", lambda: None)
    monkeypatch.setattr("daskkm.kernels.cuda.create_cuda_backend", lambda: CudaBackend(device, fused=True))
    monkeypatch.setattr("daskkm.commands.workers.started_workers", lambda *_: nullcontext())
    monkeypatch.setattr("daskkm.engine.runner.usable_cores", lambda: 4)
    return device


@pytest.fixture
def labelled(tmp_path, monkeypatch):
    """Rows in four blocks, and the arguments that name them and a model."""
    small_blocks(monkeypatch, 64)
    rows = blobs(256, 20, 40)
    np.save(tmp_path / "rows.npy", rows)
    model = KMeans(40, init=rows[:40], max_iter=1, backend="cpu").fit(rows)
    model.save(tmp_path / "model.npz")
    arguments = [tmp_path / "model.npz", tmp_path / "rows.npy", "-o", tmp_path / "out"]
    return rows, model.cluster_centers_, list(map(str, arguments))


def run(*arguments, backend="cuda"):
    try:
        main([*arguments, "--backend", backend])
    except SystemExit as stop:
        if stop.code:
            raise


def test_four_cores_write_labels_at_once_while_one_thread_launches(device, labelled, tmp_path, monkeypatch):
    (rows, centers, arguments), together, write = (
        labelled,
        threading.Barrier(4, timeout=20),
        LabelWriter.write,
    )
    monkeypatch.setattr(LabelWriter, "write", lambda *a, **top: (together.wait(), write(*a, **top))[1])
    run("predict", *arguments, "--top", "3", "--label-format", "parquet")
    found = pq.read_table(tmp_path / "out/labels.parquet")["top_labels"].to_pylist()
    assert_array_equal(found, oracle.squared_distances(rows, centers).argsort(axis=1, kind="stable")[:, :3])
    assert device.launchers == {threading.current_thread().name}


def test_workers_relay_launches_between_their_claims(device, labelled, tmp_path):
    from distributed import Client

    rows, centers, _ = labelled
    model = KMeans(40, init=centers, max_iter=0, backend="cpu").fit(rows).set_params(backend="cuda")
    with Client(n_workers=2, threads_per_worker=1, **IN_PROCESS):
        assert_allclose(
            -model.score(tmp_path / "rows.npy"), oracle.assign(rows, centers)[1].sum(), rtol=1e-12
        )
    assert len(device.launchers) <= 2
    assert all("Dask" in name for name in device.launchers)


def test_a_pass_that_shares_a_read_with_labelling_launches_from_one_thread(device, labelled, tmp_path):
    """As in a sweep, where one fit may be measured while another still draws its seeds."""
    (rows, centers, _), plain = labelled, Preparation()
    job = Together((MeasureSeparation(plain, centers), DrawRows(plain, 5, 0, centers)))
    with open_engine(open_data(tmp_path / "rows.npy").values, backend="cuda", client=None) as engine:
        _, drawn = engine.reduce(job)
    assert_allclose(drawn.distances, oracle.assign(rows, centers)[1][drawn.positions], rtol=1e-12)
    assert device.launchers == {threading.current_thread().name}


def test_the_number_of_nearest_centres_may_be_a_numpy_integer(device, labelled):
    check_rank(CudaBackend(device, fused=True), labelled[0][:9], labelled[1], np.int32(3))


def test_seeds_find_their_near_twins(device):
    rows, coarse = noise(30, 20, 2)
    rows = np.repeat(rows, 2, axis=0) + np.float32(2e-3) * noise(60, 20, 1)[0]
    job = import_module("daskkm.seeding.hierarchical")._DrawSeeds(Preparation(), 60, 0, coarse, n_seeds=60)
    with open_engine(open_data(rows).values, backend="cuda", client=None) as engine:
        seeds = engine.reduce(job)
    gaps = np.sort(oracle.squared_distances(seeds.centers[2:], seeds.centers))[:, 1]
    assert seeds.n_twins == 60
    assert_allclose(seeds.claims[2:], gaps, rtol=1e-5)


def test_partition_sorts_on_the_other_cores_and_downloads_no_rows(device, labelled, tmp_path, monkeypatch):
    (rows, centers, arguments), together, save = (
        labelled,
        threading.Barrier(4, timeout=20),
        stages.Receipt.save,
    )

    def saved_together(receipt, file):
        if "labelling" in str(file) and file.name[0].isdigit():
            together.wait()
        save(receipt, file)

    monkeypatch.setattr(stages.Receipt, "save", saved_together)
    run("partition", *arguments)
    table, labels = pq.read_table(tmp_path / "out/rows.parquet"), oracle.assign(rows, centers)[0]
    assert_array_equal(table["vector"].to_pylist(), rows[np.argsort(labels, kind="stable")])
    assert sum(device.downloaded) == 12 * len(rows)  # a label and a distance


def test_errors_of_relayed_launches_end_the_pass_and_name_the_first_row(device, labelled):
    rows, centers, _ = labelled
    model = KMeans(40, init=centers, max_iter=1, backend="cpu").fit(rows).set_params(backend="cuda")
    rows[[70, 200], 1] = np.nan
    with pytest.raises(InputError, match="row 70 contains NaN"):
        model.score(rows)
    device.free_bytes, empty = lambda: 2**30, device.empty
    device.empty = lambda shape, dtype: empty(2**31 if dtype == np.float16 else shape, dtype)
    with pytest.raises(DeviceMemoryError):
        model.score(rows)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("daskkm")]


@pytest.mark.parametrize("options", [{}, {"probes": 30}])
def test_dedup_makes_a_few_transfers_a_task(device, monkeypatch, options):
    small_blocks(monkeypatch, 256)
    rows, counts, apply = awkward_rows(700, 12), [], stages._Stage.apply
    CudaBackend(device, fused=True).search(lambda _: None)  # the self-check
    one_at_a_time = threading.Lock()

    def counted(*arguments):
        with one_at_a_time:
            before = len(device.uploaded), len(device.downloaded)
            receipt = apply(*arguments)
            counts.append((len(device.uploaded) - before[0], len(device.downloaded) - before[1]))
        return receipt

    monkeypatch.setattr(stages._Stage, "apply", counted)
    found = find_duplicates(rows, 0.9, n_clusters=30, backend="cuda", **options)
    assert_equals_brute_force(found, brute_force(rows, 0.9))
    assert device.launches["pairs.cu", "compare_tiles"] > 4
    uploads, downloads = np.max(counts, axis=0)
    assert uploads <= 5 + 4  # beside the blocks of other tasks, which readers bring meanwhile
    assert downloads <= 4 + 6  # beside the moments that tell a zero row from a bad one


def test_dedup_allocates_from_the_jobs_pool_and_reports_a_full_card(monkeypatch):
    """Through the real ``Device``, whose allocator differs from CuPy's once RMM is imported."""
    from daskkm.kernels.pairs import keep_in_order

    rows = np.repeat(np.eye(4, dtype=np.float32), 150, axis=0)
    with stand_ins.installed():
        emulated, module, cupy = EmulatedDevice(), *map(import_module, ("daskkm.kernels.cuda.device", "cupy"))
        monkeypatch.setattr(module, "_load", lambda _, __, variant, name: emulated.kernel(variant, name))
        cupy.cuda.set_allocator(import_module("rmm.allocators.cupy").rmm_cupy_allocator)
        backend = CudaBackend(module.Device(), fused=True)
        assert_array_equal(keep_in_order(backend, rows, 0.9, 100), [0, 150, 300, 450])
        assert cupy.cuda.card.n_frees == 0  # RMM would have freed each array, and waited for the device
        backend.close()
        cupy.cuda.card.total = cupy.cuda.card.used + 100_000
        with pytest.raises(DeviceMemoryError):
            keep_in_order(backend, rows, 0.9, 100)


def fitted(device, rows, n_clusters, **options):
    """The model, and the bytes that went up and down in tables as wide as the rows, beside those."""
    wide, widths = {"copy_in": 0, "all_to_host": 0, "copy_out": 0, "to_device": 0}, rows.shape[1]

    def count(name, method, *arguments):
        arrays = [each for each in arguments if name != "to_device" or isinstance(each, np.ndarray)]
        wide[name] += sum(each.nbytes for each in arrays if getattr(each, "shape", ())[1:] >= (widths,))
        return method(*arguments)

    for name in wide:
        setattr(device, name, partial(count, name, getattr(device, name)))
    model = KMeans(n_clusters, random_state=0, backend="cuda", **options).fit(rows)
    return model, wide["copy_in"] + wide["to_device"] - rows.nbytes, wide["all_to_host"] + wide["copy_out"]


@pytest.mark.parametrize(
    ("options", "n_steps"),
    [
        pytest.param({}, 0, id="auto"),
        pytest.param({"init": "hierarchical"}, 4, id="hierarchical"),
        pytest.param({"init": "hierarchical", "balance": 1.2}, 12, id="balanced", marks=pytest.mark.slow),
    ],
)
def test_a_default_fit_downloads_no_rows(device, monkeypatch, options, n_steps):
    small_blocks(monkeypatch, 256)
    monkeypatch.setattr(import_module("daskkm.seeding.hierarchical"), "MOST_STEPS", 2 * n_steps)
    rows, n_clusters = noise(512, 48, 1)[0], 4
    for check in ("ranking", "following", "compacting"):
        monkeypatch.setattr(f"daskkm.kernels.cuda.selfcheck.why_not_{check}", lambda *_: None)
    monkeypatch.setattr("daskkm.kernels.cuda.backend._faults", {})
    model, up, down = fitted(device, rows, n_clusters, **options)

    assert device.launches["follow.cu", "follow"] == n_steps
    assert down <= 5 * model.cluster_centers_.nbytes  # the seeds, the halves that split, and the start
    assert up < rows.nbytes / 4  # centres
    if "balance" in options:
        assert model.cluster_sizes_.max() <= np.ceil(1.2 * len(rows) / n_clusters)
    else:
        assert_array_equal(model.labels_, oracle.assign(rows, model.cluster_centers_)[0])
    on_cpu = KMeans(n_clusters, random_state=0, backend="cpu", **options).fit(rows)
    assert_allclose(model.inertia_, on_cpu.inertia_, rtol=0.01)


def hold_and_divide_small_totals():
    from daskkm.engine.cluster import merging, tasks

    tasks.LARGE_BYTES, merging._LEAST_PART_BYTES = 0, 100


class CountingDevice(EmulatedDevice):
    n_copies = 0  # in this process

    def copy_out(self, array, after):
        CountingDevice.n_copies += 1
        return super().copy_out(array, after)


@pytest.mark.parametrize("n_workers", [1, 2])
def test_the_start_has_the_same_bits_streamed_and_on_workers(tmp_path, monkeypatch, n_workers):
    small_blocks(monkeypatch, 64)
    monkeypatch.setattr(import_module("daskkm.seeding.hierarchical"), "MOST_STEPS", 14)
    rows = blobs(512, 20, 30, offset=0)
    rows[::50] = np.nan
    np.save(tmp_path / "rows.npy", rows)
    dataset = open_data(tmp_path / "rows.npy").with_weights(np.arange(512.0) % 5)
    parameters = fitting.Parameters(12, init="hierarchical", max_iter=1, seed=0, nan_policy="omit")

    def centers(**options):
        options["_backend_factory"] = lambda: CudaBackend(CountingDevice(), fused=True)
        with fitting.open_engine_for(dataset, parameters, **options) as engine:
            return fitting.fit(engine, dataset, parameters).model.centers

    expected = centers()
    assert_array_equal(centers(_device_cache_bytes=0, _host_cache_bytes=0), expected)
    with start_cluster({"kind": "local", "workers": n_workers, "threads": 1}) as client:
        assert_array_equal(centers(), expected)
        client.run(hold_and_divide_small_totals)
        client.run(setattr, CountingDevice, "n_copies", 0)
        assert_array_equal(centers(), expected)
        copies = sum(client.run(getattr, CountingDevice, "n_copies").values())
    assert copies == 1 if n_workers == 1 else copies > 14  # one device downloads the start's centres once


@pytest.mark.parametrize("unit_norm", [False, True])
def test_the_device_follows_a_batch_as_the_host_does(device, unit_norm):
    backend, rng, (rows, centers) = (
        CudaBackend(device, fused=True),
        np.random.default_rng(0),
        noise(60, 37, 20),
    )
    axes, averages = (
        np.linalg.qr(rng.standard_normal((37, 20)))[0].T.astype("f4", order="C"),
        rng.random((3, 20)),
    )
    axes[::2], averages[:, ::2] = 0, 0  # these know nothing yet
    order, weights, edges = rng.permutation(60), rng.random(60), np.sort([0, 60, *rng.integers(0, 60, 19)])
    rows[order[edges[:-1]]] = centers  # a first row that gives no axis
    expected = np.empty_like(centers), np.empty_like(axes), averages.copy()
    follow(rows, order, weights, edges, (centers, axes), (*expected[:2], *expected[2]), 0.3, unit_norm)
    old = backend.upload(centers), backend.upload(axes), averages
    found = backend.follow(backend.upload(rows), order, weights, edges, old, 0.3, unit_norm)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(backend.download(ours), theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("architecture", [90, 80])
def test_the_nearest_few_come_from_tensor_cores_a_chunk_at_a_time(monkeypatch, architecture):
    device = EmulatedDevice(architecture)
    backend, (values, centers) = CudaBackend(device, fused=True), noise(140, 20, 600, offset=50)
    check_rank(backend, values[:1], centers, 1)  # with the self-check
    device.launches.clear()
    monkeypatch.setattr(products, "WORKSPACE_BYTES", 100_000)
    check_rank(backend, values, centers, 10)
    names = {name: count for (_, name), count in device.launches.items()}
    assert names == {"find_scaling": 1, "make_operands": 3, "score": 2, "select_nearest": 2}


def test_a_blocks_partial_has_no_more_entries_than_rows(device):
    backend, (values, centers) = CudaBackend(device, fused=True), noise(60, 3, 500)
    values[7] = np.nan
    check_block(backend, values, centers, np.arange(60.0))
    loaded, total, on_host = backend.load_centers(centers, values.dtype), None, None
    for index, block in enumerate(np.split(values, 3)):
        partial = backend.step(Rows(backend.upload(block)), loaded)
        assert partial.words.nbytes <= 8 * (2 + len(block) * (3 + 3))
        total = backend.accumulate(total, index, partial, 2)
        on_host = on_host or type(backend.export(total)).zeros(500, 3, 2)
        on_host.add(index, backend.totals(partial))
    assert_same_bits(backend.totals(backend.rounded(total)), on_host.rounded())
    labels = oracle.assign(values, centers)[0]
    assert_array_equal(on_host.counts, np.bincount(labels[labels >= 0], minlength=500))


def planned(device, monkeypatch, shape, n_clusters, top=0, balance=None):
    """For predictions on a card of 80 GB, beside 128 GB."""
    device.total_bytes = 80 * 10**9
    monkeypatch.setattr("daskkm.engine.runner.host_allowance", lambda *_: (128 * 10**9, 64 * 10**9, 10**11))
    source = Stored(shape[0], None, shape[1])
    source.dtype = np.dtype(np.float16)
    source.block_edges = lambda rows: Stored(shape[0], rows).block_edges(0)
    dataset = open_data(np.zeros((1, shape[1]), np.float16))
    model = KMeans(1, backend="cpu").fit(np.zeros((1, shape[1]), np.float16))._predictor().model
    model = replace(model, centers=np.zeros((n_clusters, shape[1]), np.float32))
    if balance:
        model = replace(
            model, prices=np.zeros(n_clusters), parameters={**model.parameters, "balance": balance}
        )
    labelling = writing_footprint(n_clusters, top)
    with fitting.open_engine_for(
        replace(dataset, values=source), model, labelling=labelling, client=None
    ) as engine:
        return engine.plan.block_rows, engine.plan.workers[0]


def test_the_results_of_top_100_are_planned_on_the_host(device, monkeypatch):
    block_rows, plan = planned(device, monkeypatch, (10**8, 64), 1000, top=100)
    assert plan.helpers == 4
    assert 4 * block_rows * 2800 <= plan.host.workspace < 2**30
    assert plan.device.workspace < plan.host.workspace + 2**28


def test_each_core_that_labels_by_prices_has_room_for_a_widened_block(device, monkeypatch):
    (_, free), (block_rows, priced) = (
        planned(device, monkeypatch, (10**8, 64), 1000, balance=balance) for balance in (None, 1.2)
    )
    assert priced.device.workspace - free.device.workspace >= priced.helpers * block_rows * 72 * 4
    assert priced.helpers == 4


def test_one_read_plans_no_cache(device, monkeypatch):
    _, plan = planned(device, monkeypatch, (2 * 10**8, 768), 8192)
    assert (plan.host.resident, plan.device.resident) == (0, 0)
    assert plan.host.total + plan.device.total < 4 * 10**9


def test_sparse_rows_get_a_gpu_workers_cores_and_no_warning(device, monkeypatch):
    from distributed import Client

    monkeypatch.setattr("dask.system.CPU_COUNT", 12)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    rows, parameters = scipy.sparse.csr_array(np.eye(6)), fitting.Parameters(2, seed=0)
    with Client(n_workers=1, threads_per_worker=1, **IN_PROCESS):
        for started_by_dask_cuda, threads in ((False, 1), (True, 6)):
            if started_by_dask_cuda:
                monkeypatch.setitem(sys.modules, "dask_cuda", object())
            with fitting.open_engine_for(open_data(rows), parameters) as engine:
                (worker,) = engine.describe()["workers"]
            assert (worker["threads"], worker["kernels"]) == (threads, "sparse")
