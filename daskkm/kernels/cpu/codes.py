"""Products of points that are rounded to 8 bits. They are exact, and so the same on every processor.

A 32-bit word holds four features. One side is unsigned, offset by 128 and laid out in panels; the other is
signed, and is broadcast. AVX2 adds products in 16 bits: one sum for the first two features of each word, and
one for the last two. The limits below keep a pair of products from saturating and, by Cauchy and Schwarz,
each such sum over a run of features within 16 bits. Sums may wrap on the way there.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from daskkm.kernels.cpu.compiler import (
    SUMS_BYTES_IN_HALVES,
    aligned_zeros,
    inlined,
    kernel,
    round_up,
    routine,
)
from daskkm.kernels.cpu.scan import GROUP
from daskkm.kernels.cpu.vectors import (
    add_byte_products,
    element,
    fill,
    integer_zeros,
    lane_minimum,
    lane_sum,
    load,
    load_first,
    maximum,
    multiply_add,
    panel_zeros,
    reinterpret,
    sixteen_zeros,
    square_root,
    store,
    whole_sums,
    width,
)

RUN = 192  # features
# Before rounding, which adds under 5 to the norm of 96 features: 204 × 160 < 2¹⁵, and 2 × 255 × 64 < 2¹⁵.
UNSIGNED_PEAK, UNSIGNED_NORM = 127, 199
SIGNED_PEAK, SIGNED_NORM = 64, 155
_FIRST_PAIRS = np.tile([1.0, 1.0, 0.0, 0.0], 4)


class SignedCodes(NamedTuple):
    """Points, each with a step of its own, padded with zeros to whole groups."""

    words: np.ndarray  # (points, words)
    values: np.ndarray  # the same memory, as int8
    offsets: np.ndarray  # (points, runs): what undoes the other side's offset
    steps: np.ndarray  # −2 × the step
    norms: np.ndarray  # squared, of the rounded points
    errors: np.ndarray  # squared, of rounding
    scratch: np.ndarray
    first_pairs: np.ndarray


def empty_codes(n_points: int, n_features: int, dtype: np.dtype) -> SignedCodes:
    n_points, padded = round_up(n_points, GROUP), round_up(n_features, 16)
    values = aligned_zeros((n_points, padded), np.int8)
    offsets, numbers = np.zeros((n_points, -(-padded // RUN)), np.int32), np.zeros((3, n_points), dtype)
    steps, norms, errors = numbers
    scratch = aligned_zeros((1, padded), dtype)[0]
    return SignedCodes(
        values.view(np.int32), values, offsets, steps, norms, errors, scratch, _FIRST_PAIRS.astype(dtype)
    )


@inlined
def _rounder(values: Any) -> float:
    """Adding it rounds to an integer, which is then in the lowest bits."""
    return 1.5 * 2.0**23 if values.itemsize == 4 else 1.5 * 2.0**52


@routine
def round_point(
    points: Any, start: int, n_features: int, origin: Any, least_step: float, codes: SignedCodes, place: int
) -> None:
    """Code the point at ``start``, less the origin. Sixteen lanes on any processor fix the order of sums."""
    zeros, scratch, padded = sixteen_zeros(points), codes.scratch, codes.values.shape[1]
    first_pairs, peaks, largest = load(zeros, codes.first_pairs, 0), zeros, 0.0
    for run in range(0, padded, RUN):
        squares = zeros
        for at in range(run, min(run + RUN, padded), 16):
            if at + 16 <= n_features:
                part = load(zeros, points, start + at) - load(zeros, origin, at)
            else:
                left = n_features - at
                part = load_first(zeros, points, start + at, left) - load_first(zeros, origin, at, left)
            store(scratch, at, part)
            square = part * part
            squares, peaks = squares + square, maximum(peaks, square)
        firsts = squares * first_pairs
        largest = max(largest, lane_sum(firsts), lane_sum(squares - firsts))
    by_peak = math.sqrt(-lane_minimum(zeros - peaks)) / SIGNED_PEAK
    step = max(math.sqrt(largest) / SIGNED_NORM, by_peak, least_step)

    norms, errors, rounder = zeros, zeros, _rounder(points)
    for run in range(0, padded, RUN):
        sums = zeros
        for at in range(run, min(run + RUN, padded), 16):
            scaled = load(zeros, scratch, at) * (1 / step)
            bits = scaled + rounder
            store(codes.values, place * padded + at, reinterpret(bits))
            rounded = bits - rounder
            sums, norms = sums + rounded, multiply_add(rounded, rounded, norms)
            errors = multiply_add(scaled - rounded, scaled - rounded, errors)
        whole, first = lane_sum(sums), lane_sum(sums * first_pairs)
        offset = -128 * int(whole) if whole == whole else 0
        if SUMS_BYTES_IN_HALVES and whole == whole:
            offset = (-128 * int(first)) & 0xFFFF | (-128 * int(whole - first)) << 16
        codes.offsets[place, run // RUN] = offset
    codes.steps[place] = -2 * step
    codes.norms[place], codes.errors[place] = lane_sum(norms) * step * step, lane_sum(errors) * step * step


@inlined
def copy_point(source: SignedCodes, point: int, codes: SignedCodes, place: int) -> None:
    zeros, length, n_runs = sixteen_zeros(codes.values), codes.values.shape[1], codes.offsets.shape[1]
    for at in range(0, length, 16):
        store(codes.values, place * length + at, load(zeros, source.values, point * length + at))
    for run in range(n_runs):
        codes.offsets[place, run] = element(source.offsets, point * n_runs + run)
    codes.steps[place], codes.norms[place] = element(source.steps, point), element(source.norms, point)


@kernel
def round_points(points: Any, origin: Any, least_step: float, codes: SignedCodes, first_place: int) -> None:
    for row in range(len(points)):
        round_point(
            points, row * points.shape[1], points.shape[1], origin, least_step, codes, first_place + row
        )


@inlined
def round_panel(panel: Any, at: int, n_features: int, least_step: float, words: Any, to: int) -> Any:
    """Code a multiple of four features. Returns each lane's step, and the squares of its norm and error."""
    zeros, rounder = panel_zeros(panel), _rounder(panel) + 128
    height, peaks, largest = width(zeros), zeros, zeros
    for run in range(0, n_features, RUN):
        firsts = lasts = zeros
        for feature in range(run, min(run + RUN, n_features), 2):
            low, high = (
                load(zeros, panel, at + feature * height),
                load(zeros, panel, at + (feature + 1) * height),
            )
            low, high = low * low, high * high
            firsts, lasts, peaks = lasts, firsts + (low + high), maximum(peaks, maximum(low, high))
        largest = maximum(largest, maximum(firsts, lasts))
    steps = maximum(square_root(largest) * (1 / UNSIGNED_NORM), square_root(peaks) * (1 / UNSIGNED_PEAK))
    steps = maximum(steps, least_step)
    norms, errors, factors = zeros, zeros, fill(zeros, 1) / steps
    for word in range(n_features // 4):
        packed = reinterpret(zeros)
        for byte in range(4):
            scaled = load(zeros, panel, at + (4 * word + byte) * height) * factors
            bits = scaled + rounder
            packed, rounded = packed | (reinterpret(bits) & 255) << 8 * byte, bits - rounder
            norms, errors = (
                multiply_add(rounded, rounded, norms),
                multiply_add(scaled - rounded, scaled - rounded, errors),
            )
        store(words, to + word * height, packed)
    return steps, norms * steps * steps, errors * steps * steps


@inlined
def add_six_products(
    words: Any, at: int, n_words: int, steps: Any, codes: SignedCodes, group: int, scores: Any, to: int
) -> None:
    """Take twice the products of a panel with the six points from ``group`` on off their scores."""
    zeros, points, stride = integer_zeros(steps), codes.words, codes.words.shape[1]
    height, n_runs = width(zeros), codes.offsets.shape[1]
    for run in range(0, n_words, RUN // 4):
        first, offset = group * stride, group * n_runs + run // (RUN // 4)
        s0, s1 = (
            fill(zeros, element(codes.offsets, offset)),
            fill(zeros, element(codes.offsets, offset + n_runs)),
        )
        s2 = fill(zeros, element(codes.offsets, offset + 2 * n_runs))
        s3 = fill(zeros, element(codes.offsets, offset + 3 * n_runs))
        s4 = fill(zeros, element(codes.offsets, offset + 4 * n_runs))
        s5 = fill(zeros, element(codes.offsets, offset + 5 * n_runs))
        for word in range(run, min(run + RUN // 4, n_words)):
            column = load(zeros, words, at + word * height)
            s0 = add_byte_products(column, element(points, first + word), s0)
            s1 = add_byte_products(column, element(points, first + word + stride), s1)
            s2 = add_byte_products(column, element(points, first + word + 2 * stride), s2)
            s3 = add_byte_products(column, element(points, first + word + 3 * stride), s3)
            s4 = add_byte_products(column, element(points, first + word + 4 * stride), s4)
            s5 = add_byte_products(column, element(points, first + word + 5 * stride), s5)
        _add_scaled(s0, steps, codes, group, scores, to)
        _add_scaled(s1, steps, codes, group + 1, scores, to + height)
        _add_scaled(s2, steps, codes, group + 2, scores, to + 2 * height)
        _add_scaled(s3, steps, codes, group + 3, scores, to + 3 * height)
        _add_scaled(s4, steps, codes, group + 4, scores, to + 4 * height)
        _add_scaled(s5, steps, codes, group + 5, scores, to + 5 * height)


@inlined
def _add_scaled(sums: Any, steps: Any, codes: SignedCodes, point: int, scores: Any, at: int) -> None:
    products = whole_sums(steps, sums) * steps
    store(scores, at, multiply_add(products, element(codes.steps, point), load(steps, scores, at)))
