"""Score rows against a codebook a block at a time, so that the scores are used while they are still in the cache.

The inner steps are written on LLVM's vector types, since Numba does not keep a tile of a product in registers.
All arrays are contiguous float32.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

from ssnet_torch.kernels.threads import jit

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# A tile of TILE x LANES sums fills three quarters of the vector registers.
LANES = 64 if "+avx512f" in _FEATURES else 16
TILE = 6
BLOCK = 8 * TILE
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def pack(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Cut ``(K, C)`` weights into panels of ``(C + 1, LANES)``, bias first. The padding scores minus infinity."""
    panels = np.zeros((-(-len(bias) // LANES) * LANES, weight.shape[1] + 1), np.float32)
    panels[: len(bias), 0], panels[: len(bias), 1:], panels[len(bias) :, 0] = bias, weight, -np.inf
    return np.ascontiguousarray(panels.reshape(-1, LANES, panels.shape[1]).transpose(0, 2, 1))


def _address(context: Any, builder: Any, kind: Any, array: Any, *index: Any) -> Any:
    index = tuple(context.get_constant(types.intp, i) if isinstance(i, int) else i for i in index)
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), index)


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def _tile(typing: Any, rows: Any, row: Any, panels: Any, panel: Any, scores: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def address(argument: int, *index: Any) -> Any:
            return _address(context, builder, signature.args[argument], args[argument], *index)

        at = [builder.add(args[1], args[1].type(i)) for i in range(TILE)]
        sums = [cgutils.alloca_once_value(builder, _load(builder, address(2, args[3], 0, 0))) for _ in at]
        depth = builder.extract_value(context.make_array(rows)(context, builder, args[0]).shape, 1)
        with cgutils.for_range(builder, depth) as loop:
            weights = _load(builder, address(2, args[3], builder.add(loop.index, depth.type(1)), 0))
            for i, total in zip(at, sums, strict=True):
                product = builder.fmul(
                    _splat(builder, builder.load(address(0, i, loop.index))), weights, flags=["contract"]
                )
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for i, total in zip(at, sums, strict=True):
            target = address(4, i, builder.mul(args[3], depth.type(LANES)))
            builder.store(builder.load(total), builder.bitcast(target, _VECTOR.as_pointer()), align=4)

    return types.void(rows, types.intp, panels, types.intp, scores), generate


@intrinsic
def largest(typing: Any, scores: Any, row: Any) -> Any:
    """The largest of ``scores[row]``, passing over NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        best = cgutils.alloca_once_value(builder, _VECTOR([-np.inf] * LANES))
        width = builder.extract_value(context.make_array(scores)(context, builder, args[0]).shape, 1)
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANES)) as (column, _):
            values, old = _load(builder, _address(context, builder, scores, *args, column)), builder.load(best)
            builder.store(builder.select(builder.fcmp_ordered(">", values, old), values, old), best)
        kind = ir.FunctionType(ir.FloatType(), [_VECTOR])
        reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fmax.v{LANES}f32")
        return builder.call(reduce, [builder.load(best)], fastmath=["nnan", "nsz"])

    return types.float32(scores, types.intp), generate


@intrinsic
def reaching(typing: Any, scores: Any, row: Any, column: Any, bar: Any) -> Any:
    """One bit for each of ``scores[row, column : column + LANES] >= bar``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _load(builder, _address(context, builder, scores, *args[:3]))
        bits = builder.bitcast(builder.fcmp_ordered(">=", values, _splat(builder, args[3])), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(scores, types.intp, types.intp, types.float32), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@jit
def score_block(rows: np.ndarray, count: int, panels: np.ndarray, scores: np.ndarray) -> None:
    """Score the first ``count`` of ``(BLOCK, C)`` rows against packed weights."""
    for panel in range(len(panels)):
        for row in range(0, count, TILE):
            _tile(rows, row, panels, panel, scores)
