"""Vector registers as values in Numba code, for the short loops that it would leave scalar or check for overlap.

Vectors add, subtract and multiply, with each other and with numbers. The arrays that they are loaded from are padded
to whole vectors, and their indices are not checked.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

from ssnet_torch.kernels.threads import jit

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The bytes in a vector.
VECTOR = 64 if "+avx512f" in FEATURES else 32

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        scalar = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(scalar, 8 * VECTOR // kind.dtype.bitwidth))


class Writer:
    """Writes the LLVM code for vectors of one type of float."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder, self.dtype = context, builder, dtype
        self.type = context.get_value_type(Vector(dtype))
        self.scalar, self.lanes = self.type.element, self.type.count

    def shuffle(self, a: Any, b: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INDEX, self.lanes)(order))

    def splat(self, value: Any) -> Any:
        first = self.builder.insert_element(ir.VectorType(value.type, self.lanes)(ir.Undefined), value, _INDEX(0))
        return self.shuffle(first, first, [0] * self.lanes)

    def as_vector(self, value: Any, kind: Any) -> Any:
        if isinstance(kind, Vector):
            return value
        return self.splat(self.context.cast(self.builder, value, kind, self.dtype))

    def call(self, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
        """Call one of LLVM's own functions."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.lanes}f{self.dtype.bitwidth}" + ".p0" * name.startswith("masked")
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments, **options)

    def entry(self, kind: Any, array: Any, index: Any) -> Any:
        """A pointer to the vector that starts at a tuple of indices."""
        context, builder = self.context, self.builder
        array = context.make_array(kind)(context, builder, array)
        address = cgutils.get_item_pointer(context, builder, kind, array, cgutils.unpack_tuple(builder, index))
        return builder.bitcast(address, self.type.as_pointer())


@jit
def padded(count: int, like: np.ndarray) -> int:
    """So many of an array's floats, rounded up to whole vectors."""
    return -(-count * like.itemsize // VECTOR) * VECTOR // like.itemsize


@jit
def aligned_zeros(shape: tuple[int, int], like: np.ndarray) -> np.ndarray:
    """A matrix with padded rows that start on whole vectors, which load and store twice as fast as others."""
    size = shape[0] * padded(shape[1], like)
    room = np.zeros(size + VECTOR, like.dtype)
    first = -np.int64(room.ctypes.data) % VECTOR // like.itemsize
    return room[first : first + size].reshape(shape[0], padded(shape[1], like))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(Writer(context, builder, array.dtype).entry(array, *args), align=1)

    return Vector(array.dtype)(array, types.UniTuple(types.intp, array.ndim)), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = Writer(context, builder, array.dtype)
        builder.store(code.as_vector(args[2], value), code.entry(array, *args[:2]), align=1)

    return types.void(array, types.UniTuple(types.intp, array.ndim), value), generate


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    """A vector of one float."""
    return Vector(value)(value), lambda context, builder, _, args: Writer(context, builder, value).splat(args[0])


def _lanewise(write: Any, result: Any = None) -> Any:
    """A function of vectors, or of a vector and a number, from one that writes its code."""

    @intrinsic
    def function(typing: Any, a: Any, b: Any) -> Any:
        kind = a if isinstance(a, Vector) else b

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            code = Writer(context, builder, kind.dtype)
            return write(code, *map(code.as_vector, args, (a, b)))

        return (result or kind)(a, b), generate

    return function


def _overload(name: str) -> None:
    function = _lanewise(lambda code, a, b: getattr(code.builder, f"f{name}")(a, b, flags=["contract"]))

    def implement(a, b):  # type: ignore[no-untyped-def]
        return (lambda a, b: function(a, b)) if Vector in (type(a), type(b)) else None

    for prefix in ("", "i"):
        overload(getattr(operator, prefix + name))(implement)


for _name in ("add", "sub", "mul"):
    _overload(_name)


def _bits(code: Writer, a: Any, b: Any) -> Any:
    reached = code.builder.bitcast(code.builder.fcmp_ordered(">=", a, b), ir.IntType(code.lanes))
    return code.builder.zext(reached, ir.IntType(64))


def _scaled(code: Writer, a: Any, shifted: Any) -> Any:
    """The product with the float whose exponent is in the low bits of ``shifted``."""
    builder, bits = code.builder, ir.VectorType(ir.IntType(code.dtype.bitwidth), code.lanes)
    exponent = builder.shl(builder.bitcast(shifted, bits), bits([np.finfo(code.dtype.name).nmant] * code.lanes))
    return builder.fmul(a, builder.bitcast(exponent, code.type), flags=["contract"])


# The first where it is larger, and else the second, NaN included.
larger = _lanewise(lambda code, a, b: code.builder.select(code.builder.fcmp_ordered(">", a, b), a, b))
# One bit for each lane where the first is at least the second.
reaches = _lanewise(_bits, types.int64)
_times_power_of_two = _lanewise(_scaled)


@intrinsic
def if_larger(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Choose between two vectors' lanes, bit for bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return then(a, b, then, otherwise), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = Writer(context, builder, vector.dtype)
        return code.call("vector.reduce.fadd", code.scalar, code.scalar(-0.0), args[0], fastmath=["reassoc"])

    return vector.dtype(vector), generate


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """Of a vector without NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = Writer(context, builder, vector.dtype)
        return code.call("vector.reduce.fmax", code.scalar, args[0], fastmath=["nnan", "nsz"])

    return vector.dtype(vector), generate


@intrinsic
def decay(typing: Any, vector: Any) -> Any:
    """``exp(x)`` for x of at most 0. It stops short of the subnormal numbers, which are slow."""
    limits = np.finfo(vector.dtype.name)
    # Adding this rounds to a whole number, and leaves it in the low bits with an exponent's bias.
    rounder, lowest = 1.5 * 2.0**limits.nmant + limits.maxexp - 1, math.log(limits.tiny) / 2
    terms = tuple(1 / math.factorial(power) for power in reversed(range(limits.nmant // 5 + 4)))

    def exp(x: Any) -> Any:
        x = larger(lowest, x)
        shifted = x * math.log2(math.e) + rounder
        rest, series = x - (shifted - rounder) * math.log(2), x * 0
        for term in terms:
            series = series * rest + term
        return _times_power_of_two(series, shifted)

    return vector(vector), lambda context, builder, *call: context.compile_internal(builder, exp, *call)
