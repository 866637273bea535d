"""CPU loops of :mod:`ssnet_torch.kernels.second_order_max`."""

import numpy as np
from torch import Tensor

from ssnet_torch.kernels.threads import jit, parallel_for

# Columns are taken a tile at a time, so that they stay in the cache and the vector loop has no scalar remainder.
_TILE = 128
# Rows compared for each load and store of the running maxima.
_DEPTH = 8


@jit
def _forward(start: int, stop: int, x: np.ndarray, best: np.ndarray, winner: np.ndarray) -> None:
    _, count, width = x.shape
    tiles = -(-width // _TILE)
    padded = -(-count // _DEPTH) * _DEPTH
    tile = np.zeros((padded, _TILE), x.dtype)
    column = np.empty(padded, x.dtype)
    top = np.empty(_TILE, x.dtype)
    top_row = np.empty(_TILE, np.int32)
    for item in range(start, stop):
        b, turn = divmod(item, tiles)
        # Short and tall tiles of the triangle alternate, which evens out the threads' shares.
        left = _TILE * (turn // 2 if turn % 2 else tiles - 1 - turn // 2)
        right = min(left + _TILE, width)
        for n in range(padded):
            for j in range(right - left):
                tile[n, j] = x[b, min(n, count - 1), left + j]
        # Nothing compares above NaN, so it is kept without a test in the inner loop, which would halve the speed.
        lowest = np.nan if np.isnan(x[b]).any() else -np.inf
        for i in range(right):
            for n in range(padded):
                column[n] = x[b, min(n, count - 1), i]
            top[:] = lowest
            top_row[:] = 0
            for first in range(0, padded, _DEPTH):
                rows, factors = tile[first : first + _DEPTH], column[first : first + _DEPTH]
                for j in range(_TILE):
                    value, row = top[j], top_row[j]
                    for k in range(_DEPTH):
                        product = factors[k] * rows[k, j]
                        if product > value:
                            value, row = product, np.int32(first + k)
                    top[j], top_row[j] = value, row
            skipped = max(i - left, 0)
            offset = i * (2 * width - i - 1) // 2 + left
            values, winners = best[b, offset + skipped :], winner[b, offset + skipped :]
            tops, top_rows = top[skipped:], top_row[skipped:]
            for j in range(right - left - skipped):
                values[j], winners[j] = tops[j], top_rows[j]


@jit
def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    # An assignment of arrays takes Numba ten seconds to compile.
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = source[j, i]


@jit
def _backward(start: int, stop: int, grad: np.ndarray, x: np.ndarray, winner: np.ndarray, grad_x: np.ndarray) -> None:
    _, length, width = x.shape
    columns, sums = np.empty((width, length), x.dtype), np.empty((width, length), grad_x.dtype)
    for b in range(start, stop):
        _transpose(x[b], columns)
        sums.fill(0)
        for i in range(width):
            offset = i * (2 * width - i + 1) // 2
            grads, winners, later, later_sums = grad[b, offset:], winner[b, offset:], columns[i:], sums[i:]
            for j in range(width - i):
                n, upstream = np.uint32(winners[j]), grads[j]
                later_sums[0, n] += upstream * later[j, n]
                later_sums[j, n] += upstream * later[0, n]
        _transpose(sums, grad_x[b])


def forward(x: Tensor, best: Tensor, winner: Tensor) -> None:
    parallel_for(_forward, len(x) * -(-x.shape[2] // _TILE), x.numpy(), best.numpy(), winner.numpy())


def backward(grad: Tensor, x: Tensor, winner: Tensor, grad_x: Tensor) -> None:
    parallel_for(_backward, len(x), grad.numpy(), x.numpy(), winner.numpy(), grad_x.numpy())
