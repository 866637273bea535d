"""The maximum of outer products and its gradient on the CPU."""

import numpy as np
import torch
from numpy import ndarray, uint64
from torch import Tensor

from ssnet_torch.kernels.second_order_max.op import empty_triangles
from ssnet_torch.kernels.threads import jit, parallel_for

# A pass over the maxima takes this many rows of features, and whole groups of this many columns.
ROWS, COLUMNS = 8, 16
# So many rows of the triangle share each read of the features.
STRIP = 8


@jit
def _update(x: ndarray, first: int, i: int, factors: ndarray, top: ndarray, top_row: ndarray) -> None:
    """Compare the maxima of the triangle's row i with the products of ROWS more rows of features."""
    for k in range(ROWS):
        factors[k] = x[uint64(first + k), i]
    for j in range(uint64(i // COLUMNS * COLUMNS), uint64(len(top))):
        value, row = top[j], top_row[j]
        for k in range(ROWS):
            product = factors[k] * x[uint64(first + k), j]
            row = np.int32(first + k) if product > value else row
            value = product if product > value else value
        top[j], top_row[j] = value, row


@jit
def _forward(start: int, stop: int, x: ndarray, lowest: ndarray, width: int, best: ndarray, winner: ndarray) -> None:
    """Each task is one strip of one image's triangle."""
    strips, factors = -(-width // STRIP), np.empty(ROWS, x.dtype)
    tops, top_rows = np.empty((STRIP, x.shape[2]), x.dtype), np.empty((STRIP, x.shape[2]), np.int32)
    for task in range(start, stop):
        b, turn = divmod(task, strips)
        # Short and long strips alternate, which evens out the threads' shares.
        top = STRIP * (turn // 2 if turn % 2 else strips - 1 - turn // 2)
        tops.fill(lowest[b])
        top_rows.fill(0)
        for first in range(0, x.shape[1], ROWS):
            for i in range(top, min(top + STRIP, width)):
                _update(x[b], first, i, factors, tops[i - top], top_rows[i - top])
        for i in range(top, min(top + STRIP, width)):
            offset = i * (2 * width - i + 1) // 2
            _copy(tops[i - top, i:width], best[b, offset:])
            _copy(top_rows[i - top, i:width], winner[b, offset:])


@jit
def _copy(source: ndarray, out: ndarray) -> None:
    # An assignment of arrays takes Numba ten seconds to compile.
    for j in range(len(source)):
        out[j] = source[j]


@jit
def _transpose(source: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        _copy(source[:, i], out[i])


@jit
def _backward(start: int, stop: int, grad: ndarray, x: ndarray, winner: ndarray, grad_x: ndarray) -> None:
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


def forward(x: Tensor) -> tuple[Tensor, Tensor]:
    (images, count, width), (best, winner) = x.shape, empty_triangles(x)
    # Nothing compares above NaN, so as a starting value it is kept without a test in the inner loop.
    lowest = x.amax((1, 2)).clamp(max=-torch.inf)
    # Copies of the last row win nothing.
    padded = torch.nn.functional.pad(x[:, None], (0, -width % COLUMNS, 0, -count % ROWS), mode="replicate")[:, 0]
    parallel_for(_forward, images * -(-width // STRIP), padded, lowest, width, best, winner)
    return best, winner


def backward(grad: Tensor, x: Tensor, winner: Tensor) -> Tensor:
    grad_x = torch.empty_like(x)
    parallel_for(_backward, len(x), grad, x, winner, grad_x)
    return grad_x
