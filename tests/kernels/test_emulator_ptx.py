"""The emulator's asynchronous copies and matrix instructions, against layouts written out in NumPy."""

import numpy as np
import pytest

from tests.emulator import KernelFault
from tests.emulator.samples import sample_kernel

pytestmark = pytest.mark.emulated


def test_float16_conversions_match_numpy(tmp_path):
    body = """for (; t < n; t += blockDim.x) {
        narrowed[t] = float_to_half(values[t]); widened[t] = half_to_float(narrowed[t]); }"""
    parameters = "const float* values, unsigned short* narrowed, float* widened, long long n"
    device, kernel = sample_kernel(tmp_path, parameters, body)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), -ties, np.float32([np.inf, np.nan, 1e30])])
    narrowed, widened = device.empty(len(values), np.float16), device.empty(len(values), np.float32)
    kernel(1, 32, device.to_device(values), narrowed, widened, len(values))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(device.to_host(narrowed), values.astype(np.float16))
        np.testing.assert_array_equal(device.to_host(widened), values.astype(np.float16))


@pytest.mark.parametrize(
    ("architecture", "pending", "landed"), [(80, 0, 2), (80, 1, 1), (80, 2, 0), (75, 2, 3)]
)
def test_copies_land_only_at_their_wait(tmp_path, architecture, pending, landed):
    body = f"""__shared__ __align__(16) float s[12] ; for (int i = 0; i < 12; ++i) s[i] = 1;
        copy_async(s, values); commit_copies(); copy_async(s + 4, values); commit_copies();
        copy_async(s + 8, values); wait_for_copies<{pending}>();
        for (int i = 0; i < 12; ++i) values[i] = s[i];"""
    device, kernel = sample_kernel(tmp_path, "float* values", body, architecture)
    values = device.zeros((3, 4), np.float32)
    kernel(1, 1, values)
    np.testing.assert_array_equal(device.to_host(values)[:, 0], [0] * landed + [np.nan] * (3 - landed))


WARP_PRODUCT = """
    __shared__ __align__(16) unsigned short s[32][16];
    for (int k = 0; k < 16; ++k) s[t][k] = t < 24 ? operands[16 * t + k] : 0;
    __syncwarp();
    unsigned a[4], b[4];
    load_matrices(a, &s[t % 16][t / 16 * 8]);
    load_matrices(b, &s[16 + t % 8][t / 8 % 2 * 8]);
    warp_mma(sums + 4 * t, a, b[0], b[1]);
"""


def warp_product(folder, architecture, a, b, c):
    device, kernel = sample_kernel(
        folder, "const unsigned short* operands, float* sums", WARP_PRODUCT, architecture
    )
    # A lane holds two neighbouring columns of rows g and g + 8, where g is lane // 4.
    sums = device.to_device(np.float32(c).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3))
    kernel(1, 32, device.to_device(np.vstack([a, b]).astype(np.float16)), sums)
    return device.to_host(sums).transpose(2, 0, 1, 3).reshape(16, 8)


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_mma_layout_and_truncation(tmp_path, architecture):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-50, 50, shape) for shape in [(16, 16), (8, 16), (16, 8)])
    np.testing.assert_array_equal(warp_product(tmp_path, architecture, a, b, c), a @ b.T + c)

    a, b = (random.uniform(1, 2, shape).astype(np.float16).astype(float) for shape in [(16, 16), (8, 16)])
    for sign in (1, -1):
        loss = 1 - warp_product(tmp_path, architecture, sign * a, b, 0 * c) / (sign * a @ b.T)
        assert 0 <= loss.min() < loss.max() < 16 * 2.0**-23

    # Sixteen products of 2⁻²⁶ would move a sum of 1, if they were not cut off first.
    small = np.full((16, 16), 2.0**-13)
    assert (warp_product(tmp_path, architecture, small, small[:8], np.ones((16, 8))) == 1).all()


def test_mma_keeps_infinities_and_nan(tmp_path):
    a = np.zeros((16, 16))
    a[:3, 5] = np.inf, -np.inf, np.nan
    product = warp_product(tmp_path, 90, a, np.ones((8, 16)), np.zeros((16, 8)))
    np.testing.assert_array_equal(product, np.tile(a[:, 5:6], 8))


# One warp feeds a single stage, three times, to one warpgroup.
PIPELINE = """
    __shared__ unsigned long long full, empty;
    constexpr int STAGE = 320 * 128;
    if (!t) { barrier_init(&full, 1); barrier_init(&empty, 128); }
    __syncthreads();
    if (t >= 128) {
      for (int step = 0; t == 128 && step < 3; ++step) {
        barrier_wait(&empty, step % 2 ^ 1);
        barrier_expect(&full, STAGE);
        bulk_copy(dynamic_shared(), operands + step * STAGE / 2, STAGE, &full);
      }
      return;
    }
    unsigned long long a = shared_address(dynamic_shared()) >> 4 | 1 << 16 | 64ull << 32 | 1ull << 62;
    float sums[128] = {};
    for (int step = 0; step < 3; ++step) {
      barrier_wait(&full, step % 2);
      warpgroup_fence();
      for (int k = 0; k < 4; ++k) warpgroup_mma(sums, a + 2 * k, a + 512 + 2 * k);
      warpgroup_commit();
      warpgroup_wait<0>(); barrier_arrive(&empty);
    }
    for (int i = 0; i < 128; ++i) out[128 * t + i] = sums[i];
"""


def pipeline_is_right(folder, body):
    device, kernel = sample_kernel(folder, "const unsigned short* operands, float* out", body)
    rows = np.random.default_rng(0).integers(-9, 9, (320, 3 * 64))
    # The 128-byte swizzle: a row's 16-byte chunk c lies at c ^ (row % 8).
    chunks, index = rows.reshape(320, 3, 8, 8).swapaxes(0, 1), np.arange(320)[:, None]
    swizzled = chunks[:, index, np.arange(8) ^ index % 8].astype(np.float16)
    out = device.empty(
        (4, 8, 4, 32, 2, 2), np.float32
    )  # warp, lane // 4, lane % 4, 8 columns, 8 rows, column
    kernel(1, 160, device.to_device(swizzled), out, shared_bytes=320 * 128)
    product = device.to_host(out).transpose(0, 4, 1, 3, 2, 5).reshape(64, 256)
    return np.array_equal(product, rows[:64] @ rows[64:].T)


def test_wgmma_pipeline(tmp_path):
    assert pipeline_is_right(tmp_path, PIPELINE)


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        (
            "warpgroup_wait<0>(); barrier_arrive(&empty);",
            "barrier_arrive(&empty); warpgroup_wait<0>();",
            "changed",
        ),
        ("warpgroup_wait<0>()", "warpgroup_wait<1>()", "changed"),
        ("warpgroup_commit();", "warpgroup_commit(); sums[0] = 0;", "sums were written"),
        ("warpgroup_fence();", "", "needs a fence"),
        ("barrier_wait(&full, step % 2);", "", "more arrivals|deadlock|changed|without waiting"),
        ("step % 2 ^ 1", "step % 2", "deadlock"),
        ("barrier_expect(&full, STAGE)", "barrier_expect(&full, STAGE + 16)", "deadlock"),
        ("barrier_init(&full, 1);", "", "not initialised"),
        ("a + 512", "a + 576", "out-of-bounds access"),
        ("float sums", "grow_registers<256>(); float sums", "more registers"),
    ],
)
def test_a_faulty_pipeline_is_caught(tmp_path, sound, faulty, message):
    assert sound in PIPELINE
    with pytest.raises(KernelFault, match=message):
        pipeline_is_right(tmp_path, PIPELINE.replace(sound, faulty))


def test_another_swizzle_gives_another_product(tmp_path):
    assert not pipeline_is_right(tmp_path, PIPELINE.replace("1ull << 62", "2ull << 62"))
