"""The steps of a matrix product, unrolled as LLVM code, since Numba does not keep a tile of sums in registers.

A view of a matrix is its address, and the bytes from one row to the next and from one column to the next.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ssnet_torch.kernels.threads import jit
from ssnet_torch.kernels.vectors_numba import VECTOR, Writer

View = tuple[int, int, int]

# The bytes in a panel's row. A tile of TILE such rows fills three quarters of the registers.
PANEL, TILE = VECTOR * (4 if VECTOR == 64 else 2), 6

_INT, _INDEX = ir.IntType(64), ir.IntType(32)
_VIEW = types.UniTuple(types.int64, 3)


class _ViewWriter(Writer):
    def pointer(self, view: Any, row: Any, column: Any, kind: Any) -> Any:
        address = self.builder.extract_value(view, 0)
        for axis, index in enumerate((row, column), start=1):
            step = self.builder.extract_value(view, axis)
            address = self.builder.add(address, self.builder.mul(_INT(index) if type(index) is int else index, step))
        return self.builder.inttoptr(address, kind.as_pointer())

    def mask(self, first: int, columns: Any) -> Any:
        """Which lanes of the vector that starts at column ``first`` lie before ``columns``."""
        lanes = ir.VectorType(_INDEX, self.lanes)(list(range(first, first + self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(columns, _INDEX)))

    def load(self, view: Any, row: Any, column: Any, mask: Any = None) -> Any:
        pointer = self.pointer(view, row, column, self.type)
        if mask is None:
            return self.builder.load(pointer, align=1)
        return self.call("masked.load", self.type, pointer, _INDEX(1), mask, self.type(None))

    def store(self, value: Any, view: Any, row: Any, column: Any, mask: Any = None) -> None:
        pointer = self.pointer(view, row, column, self.type)
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call("masked.store", ir.VoidType(), value, pointer, _INDEX(1), mask)

    def clamped(self, count: int, rows: Any) -> list[Any]:
        """The numbers of ``count`` rows. From ``rows`` on, the last stands in."""
        last = self.builder.sub(rows, _INT(1))
        return [self.builder.select(self.builder.icmp_signed("<", _INT(i), last), _INT(i), last) for i in range(count)]


def _keep_rolled(body: Any) -> None:
    """Unrolled, the loop that ends with this block would run out of registers, and take up to three times as long."""
    loop = ir.MDValue(body.module, [], name=str(len(body.module.metadata)))
    loop.operands = loop, body.module.add_metadata(["llvm.loop.unroll.disable"])
    body.terminator.set_metadata("llvm.loop", loop)


@intrinsic
def view(typing: Any, matrix: Any) -> Any:
    """The view of a matrix, which the caller must keep alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(matrix)(context, builder, args[0])
        strides = cgutils.unpack_tuple(builder, array.strides)
        return context.make_tuple(builder, _VIEW, [builder.ptrtoint(array.data, _INT), *strides])

    return _VIEW(matrix), generate


@jit
def shifted(matrix: View, row: int, column: int) -> View:
    return matrix[0] + row * matrix[1] + column * matrix[2], matrix[1], matrix[2]


@jit
def transposed(matrix: View) -> View:
    return matrix[0], matrix[2], matrix[1]


@intrinsic
def tile(typing: Any, like: Any, out: Any, base: Any, a: Any, b: Any, rows: Any, depth: Any, columns: Any) -> Any:
    """``out = base + a @ b`` for views of at most TILE rows and a panel's columns, of the floats in the array ``like``.

    All but ``a`` have their columns side by side, and ``b`` is read in whole vectors.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, (_, out, base, a, b, rows, depth, columns) = _ViewWriter(context, builder, like.dtype), args
        at, needed = code.clamped(TILE, rows), builder.sdiv(builder.sub(columns, _INT(1)), _INT(code.lanes))
        for count in range(PANEL // VECTOR):
            with builder.if_then(builder.icmp_signed("==", needed, _INT(count))):
                firsts = range(0, (count + 1) * code.lanes, code.lanes)
                sums = [[cgutils.alloca_once_value(builder, code.type(None)) for _ in firsts] for _ in at]
                with cgutils.for_range(builder, depth) as loop:
                    right = [code.load(b, loop.index, first) for first in firsts]
                    for row, totals in zip(at, sums, strict=True):
                        left = code.splat(builder.load(code.pointer(a, row, loop.index, code.scalar)))
                        for vector, total in zip(right, totals, strict=True):
                            builder.store(code.call("fmuladd", code.type, left, vector, builder.load(total)), total)
                    body = builder.block
                _keep_rolled(body)
                masks = [None] * count + [code.mask(firsts[-1], columns)]
                places = [(row, first, mask) for row in at for first, mask in zip(firsts, masks, strict=True)]
                # The base may be the output, and a row may be repeated, so all of it is read before any is written.
                totals = [builder.load(total) for totals in sums for total in totals]
                totals = [builder.fadd(t, code.load(base, *place)) for t, place in zip(totals, places, strict=True)]
                for total, place in zip(totals, places, strict=True):
                    code.store(total, out, *place)

    return types.void(like, *[_VIEW] * 4, *[types.int64] * 3), generate


@intrinsic
def copy_vector(typing: Any, like: Any, out: Any, source: Any, columns: Any) -> Any:
    """Fill a vector with at most ``columns`` of a view's first row, and then zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code = _ViewWriter(context, builder, like.dtype)
        code.store(code.load(args[2], 0, 0, code.mask(0, args[3])), args[1], 0, 0)

    return types.void(like, _VIEW, _VIEW, types.int64), generate


@intrinsic
def transpose_square(typing: Any, like: Any, out: Any, source: Any, rows: Any, columns: Any) -> Any:
    """Fill a square of vectors with the transpose of at most ``rows`` and ``columns`` of a view."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, (_, out, source, rows, columns) = _ViewWriter(context, builder, like.dtype), args
        square = [code.load(source, row, 0, code.mask(0, columns)) for row in code.clamped(code.lanes, rows)]
        half = code.lanes // 2
        orders = [[start + i // 2 + i % 2 * code.lanes for i in range(code.lanes)] for start in (0, half)]
        # Each perfect shuffle turns the bits of an entry's position by one place.
        for _ in range(half.bit_length()):
            square = [code.shuffle(square[i], square[half + i], order) for i in range(half) for order in orders]
        for row, vector in enumerate(square):
            code.store(vector, out, row, 0)

    return types.void(like, _VIEW, _VIEW, types.int64, types.int64), generate
