"""The emulator runs sound kernels as a card would, and catches faults planted in them."""

import ast
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from daskkm.errors import DeviceMemoryError
from daskkm.kernels.cuda import is_device_array
from daskkm.kernels.cuda.compiler import SOURCE_FOLDER
from tests.emulator import EmulatedDevice, KernelFault, LaunchError
from tests.emulator.build import OWN_SOURCES
from tests.emulator.samples import sample_kernel

pytestmark = pytest.mark.emulated

THREADS = np.arange(64)
LANES = THREADS % 32


def run(folder, body, n_blocks=1, dtype=np.int64):
    """What 64 threads of each block leave in ``out``, when ``in`` counts from 0."""
    ctype = {np.int64: "long long", np.float64: "double"}[dtype]
    device, kernel = sample_kernel(folder, f"const int* in, {ctype}* out", f"out += 64 * blockIdx.x; {body}")
    device.seconds_per_block = 0.5
    out = device.empty((n_blocks, 64), dtype)
    kernel(n_blocks, 64, device.to_device(THREADS.astype(np.int32)), out, shared_bytes=256)
    return device.to_host(out)


def test_it_has_every_member_of_the_real_device():
    tree = ast.parse((SOURCE_FOLDER.parent / "device.py").read_text())
    (real,) = (node for node in tree.body if getattr(node, "name", "") == "Device")
    names = {node.name for node in real.body if isinstance(node, ast.FunctionDef)}
    names |= set(re.findall(r"self\.(\w+)(?:: \w+)? = ", ast.unparse(real)))
    assert {name for name in names if not name.startswith("_")} <= set(dir(EmulatedDevice()))


def test_it_has_every_ptx_wrapper():
    real, emulated = (
        set(re.findall(r"^\w[\w *]* (\w+)\(", (folder / "ptx.cuh").read_text(), re.MULTILINE))
        for folder in (SOURCE_FOLDER, OWN_SOURCES)
    )
    assert "warp_mma" in real
    assert real == emulated


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, t, 37)", THREADS - LANES + 5),
        ("__shfl_sync(~0u, t, 1, 8)", THREADS // 8 * 8 + 1),
        ("__shfl_xor_sync(~0u, (long long)t << 40, 5)", (THREADS ^ 5) << 40),
        ("__shfl_up_sync(~0u, (double)t, 3)", np.where(LANES < 3, THREADS, THREADS - 3)),
        ("__shfl_down_sync(~0u, (float)t, 3)", np.where(LANES > 28, THREADS, THREADS + 3)),
        ("__ballot_sync(~0u, t % 31 == 0)", np.where(THREADS < 32, 2**31 + 1, 2**30)),
        ("__any_sync(~0u, t == 40)", THREADS >= 32),
        ("__match_any_sync(~0u, t / 4)", 15 << LANES // 4 * 4),
        ("__syncthreads_or(t == 40) + 2 * __syncthreads_or(0)", 1),
        ("t < 9 ? __syncthreads_count(1) + __ballot_sync(~0u, 1) : 520", 520),
    ],
)
def test_collectives(tmp_path, expression, expected):
    assert (run(tmp_path, f"out[t] = {expression};", 2) == expected).all()


@pytest.mark.parametrize(
    ("barrier", "partner"),
    [
        ("__syncthreads()", "0"),
        ("__syncthreads()", "63"),
        ("__syncwarp()", "t & 32"),
        ("__syncwarp()", "t | 31"),
    ],
)
def test_a_missing_barrier_shows(tmp_path_factory, barrier, partner):
    def result(between):
        body = f"__shared__ int s[64]; s[t] = t; {between}; out[t] = s[{partner}] == ({partner});"
        return run(tmp_path_factory.mktemp("kernel"), body, 8)

    assert result(barrier).all()
    assert not result("").all()


def test_blocks_run_out_of_order(tmp_path):
    order = run(tmp_path, "if (!t) out[0] = atomicAdd((int*)in, 1);", 16)[:, 0].tolist()
    assert order != sorted(order) == list(range(16))


def test_fresh_memory_is_poisoned(tmp_path):
    body = """__shared__ float s[16]; float* d = (float*)dynamic_shared();
        if (t < 16) { out[t] = s[t]; out[t + 16] = d[t]; s[t] = d[t] = 1; }"""
    assert np.isnan(run(tmp_path, body, 2, np.float64)).all()


def test_rounded_operations_are_not_fused(tmp_path):
    body = "double x = 1 + in[1] * 0x1p-30; out[t] = t ? __dadd_rn(__dmul_rn(x, x), -1) : fma(x, x, -1.0);"
    assert run(tmp_path, body, dtype=np.float64)[0, :2].tolist() == [2**-29 + 2**-60, 2**-29]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[t] = in[t + 1];", r"out-of-bounds access .*thread 63.* byte 256 of argument 0"),
        ("out[t - 1] = 0;", "out-of-bounds write beside argument 1"),
        ("__shared__ int s[63]; s[t] = t; out[t] = s[in[t] / 2];", r"array index 63 \(sample.cu:3"),
        ("((int*)dynamic_shared())[t + 1] = 0;", "beside the 256 bytes of dynamic shared memory"),
        ("out[t] = dynamic_shared()[1024];", "byte 1024 of 256 of dynamic shared memory"),
        ("out[t] = ((const uint4*)(in + 1))->x;", "misaligned"),
        ("out[t] = in[t] * 100000000;", "signed overflow"),
        ("out[t] = 1 / in[t];", "division by zero"),
        ("out[t] = (int)(1e9f * in[t]);", "does not fit the integer"),
        ("if (t < 5) __syncthreads();\nelse __syncthreads();", "divergent __syncthreads"),
        ("if (t % 2) __syncwarp(); else __any_sync(~0u, 1);", "divergent"),
        ("if (t < 5) __shfl_sync(~0u, t, 0); __syncthreads();", "deadlock; thread 0 waits in __shfl_sync"),
        ("while (*(volatile const int*)in == 0) {}", "ran out of time"),
        ("copy_async(dynamic_shared(), in + 1);", "source is misaligned"),
        ("copy_async(dynamic_shared() + 256, in);", "outside shared memory"),
        ("copy_async(dynamic_shared(), in + 64);", "out-of-bounds access"),
        ("unsigned m[4]; if (t % 32) load_matrices(m, dynamic_shared());", "needs all 32 threads|deadlock"),
    ],
)
def test_a_fault_becomes_an_exception(tmp_path_factory, body, message):
    with pytest.raises(KernelFault, match=message):
        run(tmp_path_factory.mktemp("faulty"), body)
    assert (run(tmp_path_factory.mktemp("sound"), "__syncthreads(); out[t] = in[t];") == THREADS).all()


@pytest.fixture
def scaling(tmp_path):
    body = "__shared__ float s[256]; s[t] = by; __syncthreads(); if (values && t < n) values[t] *= s[0];"
    return sample_kernel(tmp_path, "float* __restrict__ values, long long n, double by", body, 89)


def test_arguments_must_match_the_signature(scaling):
    device, kernel = scaling
    values = device.to_device(np.ones(8, np.float32))
    for arguments, message in [
        ((values, 8), "takes 3 arguments"),
        ((np.ones(8, np.float32), 8, 2.0), "must be a device array"),
        ((device.address(values), 8, 2.0), "must be a device array"),
        ((values.view(np.int32), 8, 2.0), "holds int32"),
        ((values[::2], 4, 2.0), "not contiguous"),
        ((values.view(np.uint8)[1:5].view(np.float32), 1, 2.0), "not aligned"),
        ((values, 8.0, 2.0), "argument 1 is i8, but got float"),
        ((values, np.int32(8), 2.0), "got int32"),
        ((values, True, 2.0), "got bool"),
        ((values, 2**63, 2.0), "does not fit"),
        ((values, 8, 2), "argument 2 is f8, but got int"),
        ((values, 8, np.float32(2)), "got float32"),
    ]:
        with pytest.raises(LaunchError, match=message):
            kernel(1, 8, *arguments)
    kernel(1, 8, None, 8, 2.0)
    kernel(1, 8, values[2:], 3, 2.0)
    assert device.to_host(values).tolist() == [1, 1, 2, 2, 2, 1, 1, 1]


def test_launch_limits(scaling):
    device, kernel = scaling
    room = device.max_shared_bytes - 1024
    kernel(1, 256, None, 0, 1.0, shared_bytes=room)
    for blocks, threads, shared, message in [
        (0, 1, 0, "blocks"),
        (1, 513, 0, "threads"),
        (1, 1, room + 1, "shared"),
    ]:
        with pytest.raises(LaunchError, match=message):
            kernel(blocks, threads, None, 0, 1.0, shared_bytes=shared)


def test_host_threads_may_launch_at_once(scaling):
    device, kernel = scaling

    def scale(factor):
        values = device.to_device(np.ones(64, np.float32))
        kernel(1, 64, values, 64, float(factor))
        return device.to_host(values).mean()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scale, range(100))) == list(range(100))


def test_arrays_refuse_what_cupy_refuses():
    device, host = EmulatedDevice(), np.arange(6.0).reshape(2, 3)
    array = device.to_device(host)
    assert is_device_array(array)
    assert (len(array), array.size, array.nbytes, array.ndim) == (2, 6, 48, 2)
    assert device.to_host(array.reshape(-1)[2:5]).tolist() == [2, 3, 4]
    assert device.address(array[1]) == array.__cuda_array_interface__["data"][0] + 24
    for misuse in (
        np.asarray,
        np.sum,
        lambda a: host + a,
        host.__iadd__,
        lambda a: np.concatenate([host, a]),
    ):
        with pytest.raises(TypeError):
            misuse(array)
    with pytest.raises(TypeError):
        host[:] = array
    with pytest.raises(TypeError):
        device.to_host(host)


def test_memory_runs_out_and_comes_back():
    device = EmulatedDevice(total_bytes=1000)
    view = device.empty(100, np.float64)[:1]
    assert device.free_bytes() == 200
    with pytest.raises(DeviceMemoryError):
        device.zeros(201, np.uint8)
    del view
    assert not device.to_host(device.zeros(1000, np.uint8)).any()
