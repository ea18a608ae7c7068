"""Residency and streaming, on a pretended device."""

import gc
import threading
import weakref
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest

from daskkm.engine import open_engine
from daskkm.engine.blocks import BlockedColumns
from daskkm.errors import DeviceMemoryError, InputError
from daskkm.fitting import Parameters, fit, open_engine_for
from daskkm.inputs.arrays import ArraySource
from daskkm.inputs.dataset import open_data
from tests.engine.helpers import Doubled, FakeDevice, Stored, Sum, noise

BLOCK = 2400


def on(device, values, weights=None, **options):
    return open_engine(values, weights, client=None, _backend_factory=lambda: device, **options)


def cpu_sum(source):
    with open_engine(source, client=None, backend="cpu") as engine:
        return engine.reduce(Sum())


@pytest.mark.parametrize(("on_device", "on_host"), [(40, 0), (10, 20), (0, 40), (0, 0)])
def test_residency_is_device_then_host_then_the_store(on_device, on_host):
    device, source, expected = FakeDevice(), Stored(4000, 100), cpu_sum(Stored(4000, 100))
    with on(
        device, source, _device_cache_bytes=on_device * BLOCK, _host_cache_bytes=on_host * BLOCK
    ) as engine:
        for _ in range(3):
            np.testing.assert_array_equal(engine.reduce(Sum()), expected)
        readers = engine.plan.workers[0].readers
    assert len(source.reads) == 40 + 2 * (40 - on_device - on_host)
    assert device.uploaded == (40 + 2 * (40 - on_device)) * BLOCK
    assert device.n_pinned <= on_host + readers
    assert device.most_borrowed <= readers + 1
    assert device.computers == {threading.get_ident()}
    assert not device.uploaders & device.computers
    assert (device.used, device.n_borrowed, device.closed) == (0, 0, True)


def test_a_resident_pass_needs_no_other_thread(monkeypatch):
    with on(FakeDevice(), Stored(1000, 100)) as engine:
        first = engine.reduce(Sum())
        monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor.submit", None)
        np.testing.assert_array_equal(engine.reduce(Sum()), first)


def test_running_out_of_device_memory_shrinks_the_cache():
    expected = cpu_sum(Stored(10_000, 100))
    gc.disable()  # a failed upload must leave no block in a cycle, whichever threads meet it
    try:
        for _ in range(60):
            device = FakeDevice(200 * BLOCK, hidden_bytes=160 * BLOCK)
            with on(device, Stored(10_000, 100)) as engine:
                np.testing.assert_array_equal(engine.reduce(Sum()), expected)
                assert 0 < device.used < 40 * BLOCK
            assert (device.used, device.n_borrowed) == (0, 0)
    finally:
        gc.enable()


def test_a_device_with_no_room_at_all_is_an_error():
    with (
        on(FakeDevice(10**6, hidden_bytes=10**6), Stored(1000, 100)) as engine,
        pytest.raises(DeviceMemoryError),
    ):
        engine.reduce(Sum())
    with pytest.raises(InputError, match=r"device memory.*larger GPU"):
        on(FakeDevice(BLOCK), Stored(1000, 100))


@pytest.mark.parametrize("wrap", [ArraySource, lambda rows: da.from_array(rows, chunks=(70_000, 3))])
def test_rows_in_memory_are_uploaded_once(wrap):
    device, rows, weights = FakeDevice(), noise(200_000), np.arange(200_000, dtype=np.float32)
    with on(device, wrap(rows), ArraySource(weights[:, None])) as engine:
        for _ in range(2):
            np.testing.assert_allclose(engine.reduce(Sum()), weights @ rows)
        assert device.uploaded == rows.nbytes + 8 * len(rows)
    with open_engine(wrap(rows), client=None, _backend_factory=FakeDevice) as engine:
        np.testing.assert_array_equal(engine.map(Doubled(), Doubled.outputs)[1], 2 * rows[:, :2])


class CupyLike(np.ndarray):
    """A device array as the engine knows one. Slices are views and copies keep the type, as in CuPy."""

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__


class Resident(FakeDevice):
    def upload(self, values, keep=True):
        assert isinstance(values, CupyLike)
        return values

    def download(self, values):
        return np.asarray(values)


def test_lazy_chunks_on_the_device_keep_to_its_budget():
    alive, counts, lock = weakref.WeakValueDictionary(), [], threading.Lock()

    def make(chunk):
        with lock:
            alive[len(counts)] = chunk = chunk.view(CupyLike)
            counts.append(len(alive))
        return chunk

    array = da.ones((10_000, 3), chunks=(100, 3)).map_blocks(make, meta=np.empty((0, 0)).view(CupyLike))
    with on(Resident(30 * BLOCK), array) as engine:
        for _ in range(2):
            np.testing.assert_array_equal(engine.reduce(Sum()), 10_000)
        (plan,) = engine.plan.workers
    assert max(counts) * BLOCK <= plan.device.total <= 30 * BLOCK
    assert plan.host.total == 0
    assert 100 < len(counts) < 200  # some chunks stayed


@pytest.mark.parametrize(("order", "block_rows", "copies"), [("C", 2**18, 0), ("F", 2**16, 1)])
def test_a_device_array_gets_large_blocks_only_if_they_are_views(order, block_rows, copies):
    with on(Resident(), ArraySource(np.zeros((2**18, 2), order=order).view(CupyLike))) as engine:
        assert engine.plan.block_rows == block_rows
        assert engine.plan.workers[0].device.read_ahead == copies * engine.plan.block_bytes


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"standardize": True}])
def test_the_prepared_copy_of_a_block_is_planned(options):
    def workspace(**options):
        dataset, parameters = open_data(np.zeros((2**17, 8), np.uint8)), Parameters(2, **options)
        with open_engine_for(dataset, parameters, client=None, _backend_factory=FakeDevice) as engine:
            return engine.plan.workers[0].device.workspace, engine.plan.block_bytes

    prepared, block_bytes = workspace(**options)
    assert prepared == workspace()[0] + 4 * block_bytes


def test_each_core_decodes_a_block_straight_into_a_pinned_buffer(monkeypatch):
    pinned, together = [], threading.Barrier(24, timeout=20)

    class Pinning(FakeDevice):
        def host_empty(self, shape, dtype):
            pinned.append(buffer := np.empty(shape, dtype))
            return buffer

        def upload(self, values, keep=True):
            assert any(values.base is buffer for buffer in pinned)
            return super().upload(values, keep)

    class Simultaneous(Stored):
        def read(self, start, stop, out=None):
            if start < 2400:
                together.wait()
            return super().read(start, stop, out)

    monkeypatch.setattr("daskkm.engine.runner.usable_cores", lambda: 24)
    with on(Pinning(), Simultaneous(10_000, 100), _device_cache_bytes=0, _host_cache_bytes=0) as engine:
        np.testing.assert_array_equal(engine.reduce(Sum()), cpu_sum(Stored(10_000, 100)))
    assert len(pinned) == 24


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lazy", "fortran", "prepared"])
def test_a_real_device_stays_within_the_plan(kind):
    import cupy

    rows = cupy.asarray(np.random.default_rng(0).integers(1, 255, (2**22, 64), np.uint8))
    data = {
        "lazy": da.from_array(rows, chunks=(2**17, 64), asarray=False).astype(np.float32),
        "fortran": cupy.asfortranarray(rows),
        "prepared": rows,
    }[kind]
    dataset, metric = open_data(data), "cosine" if kind == "prepared" else "euclidean"
    parameters, pool, peaks = (
        Parameters(8, init="random", max_iter=2, metric=metric),
        cupy.get_default_memory_pool(),
        [],
    )
    before = pool.used_bytes()
    with open_engine_for(dataset, parameters, backend="cuda", client=None, _device_cache_bytes=0) as engine:
        pool.free_all_blocks()
        engine.on_progress = lambda _: peaks.append(pool.used_bytes())
        fit(engine, dataset, parameters)
    assert engine.plan.n_blocks > 1
    assert max(peaks) - before <= engine.plan.workers[0].device.total


class Huge(Stored):
    in_memory = True

    def read(self, start, stop, out=None):
        return SimpleNamespace(__cuda_array_interface__={"data": (start, False)})

    def block_edges(self, target_rows):
        return Stored(self.shape[0], target_rows).block_edges(0)


@pytest.mark.parametrize(
    ("shape", "backend", "lies_on_device", "views", "block_rows"),
    [
        ((10**7, 128), "cpu", False, True, 2**15),
        ((10**5, 2), "cpu", False, True, 2**15),
        ((10**5, 32), "cpu", False, True, 8192),
        ((10**6, 16), "cpu", False, True, 2**15),
        ((10**6, 32), "cpu", False, True, 2**14),
        ((10**7, 128), "cuda", False, True, 2**17),
        ((10**8, 128), "cuda", False, True, 2**18),
        ((10**8, 2), "cuda", False, True, 2**20),
        ((10**5, 2), "cuda", False, True, 2**16),
        ((10**7, 128), "cuda", True, True, 2**22),
        ((10**7, 128), "cuda", True, False, 2**17),
    ],
)
def test_block_sizes(shape, backend, lies_on_device, views, block_rows):
    source = Huge(shape[0], None, shape[1])
    source.on_device = lies_on_device
    assert BlockedColumns(source, None, backend, views).layout.block_rows == block_rows
