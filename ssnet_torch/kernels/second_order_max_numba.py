"""CPU loops of :mod:`ssnet_torch.kernels.second_order_max`."""

from typing import Any

import numpy as np
from torch import Tensor

from ssnet_torch.kernels.threads import inlined, jit, parallel_for
from ssnet_torch.kernels.vectors_numba import VECTOR, aligned_zeros, filled, if_larger, larger, load, store


@jit
def _pack(rows: np.ndarray, panels: np.ndarray) -> bool:
    """Cut ``(N, C)`` rows into panels that are one vector wide. Returns whether they hold NaN."""
    lanes, spoilt = VECTOR // rows.itemsize, False
    for n in range(len(rows)):
        for c in range(0, rows.shape[1] - lanes + 1, lanes):
            store(panels, (c // lanes, n, 0), load(rows, (n, c)))
        for c in range(rows.shape[1] // lanes * lanes, rows.shape[1]):
            panels[-1, n, c % lanes] = rows[n, c]
        for c in range(rows.shape[1]):
            spoilt |= np.isnan(rows[n, c])
    return spoilt


@inlined
def _contest(leader: Any, products: Any, number: Any) -> Any:
    return larger(products, leader[0]), if_larger(products, leader[0], number, leader[1])


@inlined
def _four_rows(panels: np.ndarray, own: int, lane: int, other: int, numbers: np.ndarray, lowest: Any) -> Any:
    """The largest products, and their numbers, of four of one panel's columns with all of another's."""
    a = b = c = d = filled(lowest), filled(numbers[0])
    for n in range(len(numbers)):
        row, number, at = load(panels, (other, n, 0)), filled(numbers[n]), (np.uint64(own), n)
        a, b = _contest(a, row * panels[at][lane], number), _contest(b, row * panels[at][lane + 1], number)
        c, d = _contest(c, row * panels[at][lane + 2], number), _contest(d, row * panels[at][lane + 3], number)
    return a, b, c, d


@jit
def _forward(start: int, stop: int, x: np.ndarray, numbers: np.ndarray, best: np.ndarray, winner: np.ndarray) -> None:
    """``numbers`` counts the rows in integers as wide as the floats, whose bits travel in the same vectors."""
    (_, count, width), lanes = x.shape, VECTOR // x.itemsize
    size = -(-width // lanes)
    panels = aligned_zeros((size * count, lanes), x).reshape(size, count, lanes)
    tops, top_bits, bits = aligned_zeros((4, width), x), aligned_zeros((4, width), x), numbers.view(x.dtype)
    top_rows, lowest = top_bits.view(numbers.dtype), x.dtype.type(0)
    for item in range(start, stop):
        b, turn = divmod(item, size)
        if item == start or turn == 0:
            # Nothing compares above NaN, so it is kept without a test in the inner loop.
            lowest = x.dtype.type(np.nan if _pack(x[b], panels) else -np.inf)
        # Short and long rows of the triangle alternate, which evens out the threads' shares.
        own = turn // 2 if turn % 2 else size - 1 - turn // 2
        for first in range(own * lanes, min(own * lanes + lanes, width), 4):
            for other in range(own, size):
                for k, (values, rows) in enumerate(_four_rows(panels, own, first % lanes, other, bits, lowest)):
                    store(tops, (k, other * lanes), values)
                    store(top_bits, (k, other * lanes), rows)
            for i in range(first, min(first + 4, width)):
                offset = i * (2 * width - i + 1) // 2
                _copy(tops[i - first, i:width], best[b, offset:])
                _copy(top_rows[i - first, i:width], winner[b, offset:])


@inlined
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    # An assignment of arrays takes Numba ten seconds to compile.
    for j in range(len(source)):
        out[j] = source[j]


@jit
def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        _copy(source[:, i], out[i])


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
    numbers = np.arange(x.shape[1], dtype=f"i{x.itemsize}")
    parallel_for(_forward, len(x) * -(-x.shape[2] * x.itemsize // VECTOR), x, numbers, best, winner)


def backward(grad: Tensor, x: Tensor, winner: Tensor, grad_x: Tensor) -> None:
    parallel_for(_backward, len(x), grad, x, winner, grad_x)
