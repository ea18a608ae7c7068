"""Explicit LLVM vectors for Numba, whose own vectoriser cannot hold a tile of sums in registers.

A vector may be wider than a register: LLVM splits it. Arithmetic is IEEE, lane by lane, and is never fused
or reordered. A scalar operand stands for all lanes. Positions count elements from the start of a
C-contiguous array, and are not checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from daskkm.kernels.cpu.compiler import (
    HAS_FMA,
    HAS_MASKED_LOADS,
    HAS_PAIR_PRODUCTS,
    HAS_VNNI,
    PANEL_REGISTERS,
    REGISTER_BYTES,
    SUMS_BYTES_IN_HALVES,
)

_INT32 = ir.IntType(32)
intrinsic: Callable[..., Any] = extending.intrinsic  # its own annotation counts the typing context


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), kind.lanes)
        )


class _Emitter:
    """Writes the instructions of one operation."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def shuffle(self, left: Any, right: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(list(lanes)))

    def as_integers(self, value: Any, bits: int) -> Any:
        """The 32-bit lanes, cut into narrower ones."""
        return self.builder.bitcast(value, ir.VectorType(ir.IntType(bits), value.type.count * 32 // bits))

    def by_register(self, emit: Callable[..., Any], *operands: Any) -> Any:
        """For instructions that LLVM cannot split itself. The operands have 32-bit lanes."""
        lanes = REGISTER_BYTES // 4
        parts = [
            emit(*(self.shuffle(each, each, range(first, first + lanes)) for each in operands))
            for first in range(0, operands[0].type.count, lanes)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(low, high, range(2 * low.type.count)) for low, high in pairs]
        return parts[0]

    def spread(self, value: Any, source: Any, kind: Vector) -> Any:
        if isinstance(source, Vector):
            return value
        scalar = self.context.cast(self.builder, value, source, kind.element)
        first = self.builder.insert_element(self.context.get_value_type(kind)(None), scalar, _INT32(0))
        return self.shuffle(first, first, [0] * kind.lanes)

    def convert(self, value: Any, source: Any, target: Any) -> Any:
        """Floats may widen, and integers narrow."""
        if source == target:
            return value
        change = self.builder.fpext if isinstance(target, types.Float) else self.builder.trunc
        return change(value, ir.VectorType(self.context.get_value_type(target), value.type.count))

    def address(self, array: Any, array_type: Any, position: Any, lanes: int | None = None) -> Any:
        data = self.context.make_array(array_type)(self.context, self.builder, array).data
        pointer = self.builder.gep(data, [position])
        if lanes is None:
            return pointer
        element = self.context.get_value_type(array_type.dtype)
        return self.builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())

    def load_first(self, array: Any, array_type: Any, position: Any, lanes: int, count: Any) -> Any:
        builder, element = self.builder, array_type.dtype
        kind = Vector(element, lanes)
        pointer = self.address(array, array_type, position, lanes)
        limit = self.spread(count, types.intp, Vector(types.int32, lanes))
        mask = builder.icmp_signed("<", limit.type(list(range(lanes))), limit)
        zeros = self.context.get_value_type(kind)(None)
        arguments = (f"llvm.masked.load.{_suffix(kind)}.p0", zeros.type, pointer, _INT32(1), mask, zeros)
        if HAS_MASKED_LOADS:
            return self.call(*arguments)
        result = cgutils.alloca_once(builder, zeros.type)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes))) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1), result)
            with part:
                builder.store(self.call(*arguments), result)
        return builder.load(result)

    def compare(self, relation: str, kind: Vector, left: Any, right: Any) -> Any:
        is_float = isinstance(kind.element, types.Float)
        return (self.builder.fcmp_ordered if is_float else self.builder.icmp_signed)(relation, left, right)

    def pick(self, relation: str, kind: Vector, left: Any, right: Any) -> Any:
        return self.builder.select(self.compare(relation, kind, left, right), left, right)


def _suffix(kind: Vector) -> str:
    return f"v{kind.lanes}f{kind.element.bitwidth}"


def _typed(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What ``intrinsic`` expects: a signature, and a function that writes the code."""
    return result(*arguments), lambda context, builder, _, values: emit(_Emitter(context, builder), *values)


def _lanewise(function: Any, emit: Callable[..., Any], n_operands: int = 2, is_test: bool = False) -> None:
    """Define ``function`` on vectors and scalars; ``emit`` gets the emitter, their type and the vectors."""

    def kind_of(operands: Any) -> Any:
        return next((operand for operand in operands if isinstance(operand, Vector)), None)

    def result(*operands: Any) -> Any:
        kind = kind_of(operands)
        return Vector(types.boolean, kind.lanes) if kind and is_test else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out, kind = _Emitter(context, builder), kind_of(signature.args)
        return emit(
            out, kind, *(out.spread(*pair, kind) for pair in zip(values, signature.args, strict=True))
        )

    typers: dict[int, Any] = {2: lambda a, b: result(a, b), 3: lambda a, b, c: result(a, b, c)}
    type_callable(function)(lambda _: typers[n_operands])
    lower_builtin(function, Vector, *[types.Any] * (n_operands - 1))(lower)


def minimum(left: Any, right: Any) -> Any:
    """``right`` where either is NaN."""


def maximum(left: Any, right: Any) -> Any:
    """``right`` where either is NaN."""


def multiply_add(left: Any, right: Any, addend: Any) -> Any:
    """Rounded once where the processor can, and otherwise twice."""


def _multiply_add(out: _Emitter, kind: Vector, left: Any, right: Any, addend: Any) -> Any:
    if HAS_FMA:
        return out.call(f"llvm.fma.{_suffix(kind)}", left.type, left, right, addend)
    return out.builder.fadd(out.builder.fmul(left, right), addend)


def add_pair_products(left: Any, right: Any, addend: Any) -> Any:
    """A 32-bit lane is two 16-bit integers. Needs HAS_PAIR_PRODUCTS; an overflow may wrap or saturate."""


def _add_pair_products(out: _Emitter, kind: Vector, *operands: Any) -> Any:
    def emit(left: Any, right: Any, addend: Any) -> Any:
        if HAS_VNNI:  # the saturating form, because LLVM splits the other into two instructions on Intel
            return out.call("llvm.x86.avx512.vpdpwssds.512", addend.type, addend, left, right)
        return out.builder.add(addend, _pair_sums(out, left, right))

    return out.by_register(emit, *operands)


def _pair_sums(out: _Emitter, left: Any, right: Any) -> Any:
    name = "llvm.x86.avx2.pmadd.wd" if REGISTER_BYTES == 32 else "llvm.x86.avx512.pmaddw.d.512"
    return out.call(name, left.type, out.as_integers(left, 16), out.as_integers(right, 16))


def add_byte_products(unsigned: Any, signed: Any, addend: Any) -> Any:
    """A 32-bit lane is four bytes. With SUMS_BYTES_IN_HALVES, each half of a lane sums two of them."""


def _add_byte_products(out: _Emitter, kind: Vector, *operands: Any) -> Any:
    builder = out.builder

    def emit(unsigned: Any, signed: Any, addend: Any) -> Any:
        if HAS_VNNI:
            return out.call("llvm.x86.avx512.vpdpbusds.512", addend.type, addend, unsigned, signed)
        unsigned, signed, halves = (
            out.as_integers(unsigned, 8),
            out.as_integers(signed, 8),
            out.as_integers(addend, 16),
        )
        if HAS_PAIR_PRODUCTS:
            name = "llvm.x86.avx2.pmadd.ub.sw" if REGISTER_BYTES == 32 else "llvm.x86.avx512.pmaddubs.w.512"
            return builder.bitcast(
                builder.add(halves, out.call(name, halves.type, unsigned, signed)), addend.type
            )
        wide = ir.VectorType(_INT32, unsigned.type.count)
        products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
        for byte in range(4):
            addend = builder.add(addend, out.shuffle(products, products, range(byte, wide.count, 4)))
        return addend

    return out.by_register(emit, *operands)


def _add(out: _Emitter, kind: Vector, left: Any, right: Any) -> Any:
    return (out.builder.fadd if isinstance(kind.element, types.Float) else out.builder.add)(left, right)


_lanewise(operator.add, _add)
_lanewise(operator.sub, lambda out, _, a, b: out.builder.fsub(a, b))
_lanewise(operator.mul, lambda out, _, a, b: out.builder.fmul(a, b))
_lanewise(operator.truediv, lambda out, _, a, b: out.builder.fdiv(a, b))
_lanewise(operator.and_, lambda out, _, a, b: out.builder.and_(a, b))
_lanewise(operator.or_, lambda out, _, a, b: out.builder.or_(a, b))
_lanewise(operator.lshift, lambda out, _, a, b: out.builder.shl(a, b))
_lanewise(operator.lt, lambda out, kind, a, b: out.compare("<", kind, a, b), is_test=True)
_lanewise(operator.le, lambda out, kind, a, b: out.compare("<=", kind, a, b), is_test=True)
_lanewise(minimum, lambda out, kind, a, b: out.pick("<", kind, a, b))
_lanewise(maximum, lambda out, kind, a, b: out.pick(">", kind, a, b))
_lanewise(multiply_add, _multiply_add, 3)
_lanewise(add_pair_products, _add_pair_products, 3)
_lanewise(add_byte_products, _add_byte_products, 3)


def _zeros(kind: Vector, *arguments: Any) -> Any:
    return _typed(kind, arguments, lambda out, *_: out.context.get_value_type(kind)(None))


def _register_lanes(array: Any) -> int:
    return 8 * REGISTER_BYTES // array.dtype.bitwidth


@intrinsic
def register_zeros(_: Any, array: Any) -> Any:
    """One register of the array's elements."""
    return _zeros(Vector(array.dtype, _register_lanes(array)), array)


@intrinsic
def panel_zeros(_: Any, array: Any) -> Any:
    """A lane for each row of a panel."""
    return _zeros(Vector(array.dtype, PANEL_REGISTERS * _register_lanes(array)), array)


@intrinsic
def sixteen_zeros(_: Any, array: Any) -> Any:
    """Of the array's elements, on every processor."""
    return _zeros(Vector(array.dtype, 16), array)


@intrinsic
def integer_zeros(_: Any, like: Any) -> Any:
    """A 32-bit integer for each lane."""
    return _zeros(Vector(types.int32, like.lanes), like)


def float64_zeros(lanes: int) -> Any:
    """A function that makes float64 vectors of a width that is the same on every processor."""
    return intrinsic(lambda _: _zeros(Vector(types.float64, lanes)))


@intrinsic
def width(_: Any, vector: Any) -> Any:
    return _typed(types.intp, (vector,), lambda out, _: out.context.get_constant(types.intp, vector.lanes))


@intrinsic
def fill(_: Any, like: Any, scalar: Any) -> Any:
    return _typed(like, (like, scalar), lambda out, _, value: out.spread(value, scalar, like))


@intrinsic
def load(_: Any, like: Any, array: Any, position: Any) -> Any:
    """A vector of the type of ``like``."""

    def emit(out: _Emitter, _: Any, values: Any, at: Any) -> Any:
        loaded = out.builder.load(out.address(values, array, at, like.lanes), align=1)
        return out.convert(loaded, array.dtype, like.element)

    return _typed(like, (like, array, types.intp), emit)


@intrinsic
def load_first(_: Any, like: Any, array: Any, position: Any, count: Any) -> Any:
    """As ``load``, but lanes from ``count`` on are zero, and their memory is not touched."""

    def emit(out: _Emitter, _: Any, values: Any, at: Any, wanted: Any) -> Any:
        return out.convert(out.load_first(values, array, at, like.lanes, wanted), array.dtype, like.element)

    return _typed(like, (like, array, types.intp, types.intp), emit)


@intrinsic
def element(_: Any, array: Any, position: Any) -> Any:
    """One scalar, without the test for a negative index that Numba would add."""
    return _typed(
        array.dtype,
        (array, types.intp),
        lambda out, values, at: out.builder.load(out.address(values, array, at)),
    )


@intrinsic
def store(_: Any, array: Any, position: Any, vector: Any) -> Any:
    def emit(out: _Emitter, values: Any, at: Any, value: Any) -> None:
        converted = out.convert(value, vector.element, array.dtype)
        out.builder.store(converted, out.address(values, array, at, vector.lanes), align=1)

    return _typed(types.void, (array, types.intp, vector), emit)


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for a line to be brought to the second-level cache. The position may lie past the end."""

    def emit(out: _Emitter, values: Any, at: Any) -> None:
        pointer = out.builder.bitcast(out.address(values, array, at), cgutils.voidptr_t)
        out.call("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(2), _INT32(1))

    return _typed(types.void, (array, types.intp), emit)


@intrinsic
def reinterpret(_: Any, vector: Any) -> Any:
    """Floats as signed integers with the same bits, or the reverse."""
    family = "int" if isinstance(vector.element, types.Float) else "float"
    kind = Vector(getattr(types, f"{family}{vector.element.bitwidth}"), vector.lanes)
    return _typed(
        kind, (vector,), lambda out, value: out.builder.bitcast(value, out.context.get_value_type(kind))
    )


@intrinsic
def as_floats(_: Any, vector: Any) -> Any:
    """Integers, rounded to floats of the same width."""
    kind = Vector(getattr(types, f"float{vector.element.bitwidth}"), vector.lanes)
    return _typed(
        kind, (vector,), lambda out, value: out.builder.sitofp(value, out.context.get_value_type(kind))
    )


@intrinsic
def whole_sums(_: Any, like: Any, sums: Any) -> Any:
    """What ``add_byte_products`` has summed, as floats."""

    def emit(out: _Emitter, _: Any, value: Any) -> Any:
        if SUMS_BYTES_IN_HALVES:
            value = out.by_register(
                lambda part: _pair_sums(out, part, part.type([0x10001] * part.type.count)), value
            )
        return out.builder.sitofp(value, out.context.get_value_type(like))

    return _typed(like, (like, sums), emit)


@intrinsic
def square_root(_: Any, vector: Any) -> Any:
    return _typed(
        vector, (vector,), lambda out, value: out.call(f"llvm.sqrt.{_suffix(vector)}", value.type, value)
    )


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(out: _Emitter, test: Any, first: Any, second: Any) -> Any:
        return out.builder.select(test, out.spread(first, chosen, otherwise), second)

    return _typed(otherwise, (mask, chosen, otherwise), emit)


@intrinsic
def lane_bits(_: Any, mask: Any) -> Any:
    """An integer whose bit i is lane i of a comparison."""

    def emit(out: _Emitter, test: Any) -> Any:
        return out.builder.zext(out.builder.bitcast(test, ir.IntType(mask.lanes)), ir.IntType(64))

    return _typed(types.int64, (mask,), emit)


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return _typed(types.int64, (types.int64,), lambda out, value: out.builder.cttz(value, cgutils.true_bit))


def _reduction(combine: Callable[..., Any]) -> Any:
    def define(_: Any, vector: Any) -> Any:
        def emit(out: _Emitter, value: Any) -> Any:
            while (half := value.type.count // 2) > 0:
                low, high = (out.shuffle(value, value, range(first, first + half)) for first in (0, half))
                value = combine(out, vector, low, high)
            return out.builder.extract_element(value, _INT32(0))

        return _typed(vector.element, (vector,), emit)

    return intrinsic(define)


lane_sum = _reduction(_add)
lane_minimum = _reduction(lambda out, kind, low, high: out.pick("<", kind, low, high))


@intrinsic
def transpose_square(
    _: Any,
    rows: Any,
    starts: Any,
    first: Any,
    feature: Any,
    count: Any,
    shift: Any,
    panel: Any,
    at: Any,
    stride: Any,
) -> Any:
    """Turn a register's width of rows and of features, less ``shift``, into a register for each feature.

    Row i begins at ``starts[first + i]``, and has ``count`` features from ``feature`` on. Feature
    ``feature + j`` is stored at ``at + j × stride``, also for j ≥ ``count``.
    """
    lanes = shift.lanes

    def emit(out: _Emitter, *values: Any) -> None:
        source, offsets, first, feature, count, origin, target, at, stride = values
        builder, square = out.builder, []
        for row in range(lanes):
            start = builder.load(out.address(offsets, starts, builder.add(first, first.type(row))))
            square.append(
                builder.fsub(out.load_first(source, rows, builder.add(start, feature), lanes, count), origin)
            )
        for span in (1 << stage for stage in range(lanes.bit_length() - 1)):
            # Swap the off-diagonal quarters of every square whose side is twice the span.
            upper = [lane + lanes - span if lane & span else lane for lane in range(lanes)]
            lower = [lane + lanes if lane & span else lane + span for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & span):
                pair = square[row], square[row + span]
                square[row], square[row + span] = out.shuffle(*pair, upper), out.shuffle(*pair, lower)
        for column in square:
            builder.store(column, out.address(target, panel, at, lanes), align=1)
            at = builder.add(at, stride)

    index = types.intp
    return _typed(types.void, (rows, starts, index, index, index, shift, panel, index, index), emit)
