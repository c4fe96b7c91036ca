"""Vectors of 16 numbers for numba. LLVM maps them onto whatever registers the processor has.

Loads and stores take an array and a tuple that indexes the first lane. Nothing checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from conversation.kernels.cpu.compiling import target_has

LANES = 16

_I8, _I16, _I32, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
# Adding 1.5 * 2**23 leaves the nearest integer in a float's low bits, and is defined for NaN too.
ROUNDER = 12582912.0


class _Lanes(types.Type):
    def __init__(self, name: str, vector: ir.VectorType) -> None:
        self.vector = vector
        super().__init__(name)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


Floats, Sums = _Lanes("floats16", _FLOATS), _Lanes("sums16", _INTS)


def instruction(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a numba function of `emit(builder, *operands)`. An array and its index arrive as one pointer."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            given = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            operands = []
            for kind, value in given:
                if isinstance(kind, types.Array):
                    array = context.make_array(kind)(context, builder, value)
                    index = cgutils.unpack_tuple(builder, next(given)[1])
                    value = cgutils.get_item_pointer(context, builder, kind, array, index)
                operands.append(value)
            result = emit(builder, *operands)
            return context.get_dummy_value() if returns is types.none else result

        def signature_of(_: Any, *operands: Any) -> Any:
            return returns(types.StarArgTuple.from_types(operands)), generate

        signature_of.__name__ = emit.__name__
        return intrinsic(signature_of)

    return define


def call(builder: Any, name: str, returns: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _pick(builder: Any, lanes: Any, first: Any, second: Any = None) -> Any:
    order = ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, order)


def _repeat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return _pick(builder, [0] * LANES, builder.insert_element(empty, value, _I32(0)))


def _read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (count := vector.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        vector = combine(*(_pick(builder, half, vector) for half in halves))
    return builder.extract_element(vector, _I32(0))


@instruction(Floats)
def splat(builder: Any, value: Any) -> Any:
    return _repeat(builder, value if value.type == _F32 else builder.fptrunc(value, _F32))


@instruction(Floats)
def load(builder: Any, pointer: Any) -> Any:
    return _read(builder, pointer, _FLOATS)


@instruction(Floats)
def load_one(builder: Any, pointer: Any) -> Any:
    """The same float in every lane."""
    return _repeat(builder, _read(builder, pointer, _F32))


@instruction(Floats)
def load_int16(builder: Any, pointer: Any) -> Any:
    return builder.sitofp(builder.sext(_read(builder, pointer, ir.VectorType(_I16, LANES)), _INTS), _FLOATS)


@instruction(types.none)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    _write(builder, pointer, vector)


@instruction(types.none)
def store_int16(builder: Any, pointer: Any, vector: Any) -> None:
    bits = builder.bitcast(builder.fadd(vector, _repeat(builder, _F32(ROUNDER))), _INTS)
    _write(builder, pointer, builder.trunc(bits, ir.VectorType(_I16, LANES)))


@instruction(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    """Asks for a cache line. An address past the array's end is harmless."""
    read, to_every_level, data = _I32(0), _I32(3), _I32(1)
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(pointer, _I8.as_pointer()),
        read,
        to_every_level,
        data,
    )


@instruction(Floats)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", _FLOATS, a, b, c)


@instruction(Floats)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return _larger(builder, a, b)


@instruction(Floats)
def magnitude(builder: Any, vector: Any) -> Any:
    return call(builder, "llvm.fabs.v16f32", _FLOATS, vector)


@instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@instruction(types.float32)
def largest(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda a, b: _larger(builder, a, b))


@instruction(Floats)
def between(builder: Any, first: Any, last: Any, inside: Any, outside: Any) -> Any:
    """Lanes `first` to `last` of one vector, and the rest of another."""
    lanes = ir.Constant(_INTS, list(range(LANES)))
    low, high = (_repeat(builder, builder.trunc(bound, _I32)) for bound in (first, last))
    keep = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<=", lanes, high))
    return builder.select(keep, inside, outside)


@instruction(Floats)
def power_of_two(builder: Any, rounded: Any) -> Any:
    """2**n, from `n + ROUNDER` with n between -126 and 127."""
    biased = builder.add(builder.bitcast(rounded, _INTS), _repeat(builder, _I32(127)))
    return builder.bitcast(builder.shl(biased, _repeat(builder, _I32(23))), _FLOATS)


@instruction(Sums)
def no_sums(builder: Any) -> Any:
    return ir.Constant(_INTS, None)


@instruction(Floats)
def as_floats(builder: Any, sums: Any) -> Any:
    return builder.sitofp(sums, _FLOATS)


@instruction(Sums)
def add_pairs(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Adds to each lane the dot product of its own two int8 weights with two int16 inputs that all share."""
    wide = ir.VectorType(_I16, 2 * LANES)
    left = builder.sext(_read(builder, weights, ir.VectorType(_I8, 2 * LANES)), wide)
    right = builder.bitcast(_repeat(builder, _read(builder, inputs, _I32)), wide)
    if target_has("avx2"):
        # By name, because LLVM does not always find this instruction in the portable form below.
        half = ir.VectorType(_I32, LANES // 2)
        low, high = (
            call(
                builder,
                "llvm.x86.avx2.pmadd.wd",
                half,
                _pick(builder, part, left),
                _pick(builder, part, right),
            )
            for part in (range(LANES), range(LANES, 2 * LANES))
        )
        return builder.add(sums, _pick(builder, range(LANES), low, high))
    wider = ir.VectorType(_I32, 2 * LANES)
    products = builder.mul(builder.sext(left, wider), builder.sext(right, wider))
    even, odd = (_pick(builder, range(start, 2 * LANES, 2), products) for start in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _define_operator(symbol: Callable[[Any, Any], Any], name: str) -> None:
    type_callable(symbol)(lambda _: lambda a, b: Floats if a == b == Floats else None)
    lower_builtin(symbol, Floats, Floats)(lambda _, builder, __, operands: getattr(builder, name)(*operands))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
