"""Residency and streaming, on a pretended device."""

import threading
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest

from daskkm.engine import open_engine
from daskkm.engine.blocks import BlockedColumns
from daskkm.errors import DeviceMemoryError, InputError
from daskkm.inputs.arrays import ArraySource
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
    device, source = FakeDevice(200 * BLOCK, hidden_bytes=160 * BLOCK), Stored(10_000, 100)
    with on(device, source) as engine:
        np.testing.assert_array_equal(engine.reduce(Sum()), cpu_sum(Stored(10_000, 100)))
        assert 0 < device.used < 40 * BLOCK
    assert (device.used, device.n_borrowed) == (0, 0)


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
        ((10**7, 128), "cuda", False, True, 2**18),
        ((10**8, 2), "cuda", False, True, 2**21),
        ((10**5, 2), "cuda", False, True, 2**16),
        ((10**7, 128), "cuda", True, True, 2**22),
        ((10**7, 128), "cuda", True, False, 2**18),
    ],
)
def test_block_sizes(shape, backend, lies_on_device, views, block_rows):
    source = Huge(shape[0], None, shape[1])
    source.on_device = lies_on_device
    assert BlockedColumns(source, None, backend, views).layout.block_rows == block_rows
