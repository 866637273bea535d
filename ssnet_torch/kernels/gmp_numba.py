"""SSNet Eq. 25 on the CPU: each region's system is formed and solved in float64, at its own size and in the cache."""

import numpy as np
from numpy import ndarray

from ssnet_torch.kernels.gmp_system import FLOOR, RIDGE
from ssnet_torch.kernels.product_numba import add_product
from ssnet_torch.kernels.threads import jit
from ssnet_torch.kernels.tiles_numba import PANEL, TILE, shifted, tile, transposed, view
from ssnet_torch.kernels.vectors_numba import VECTOR, aligned_zeros, decay, larger, load, store

LANES, COLUMNS = VECTOR // 8, PANEL // 8
# The (M, C) codes, their (M, 2) positions over 2 sigma^2, and the two lambdas.
Inputs = tuple[ndarray, ndarray, float, float]


@jit
def group(bins: ndarray, sizes: ndarray) -> tuple[ndarray, ndarray]:
    """The rows in the order of their bins, and where each bin ends."""
    order, ends = np.empty_like(bins), np.cumsum(sizes) - sizes
    for row in range(len(bins)):
        order[ends[bins[row]]] = row
        ends[bins[row]] += 1
    return order, ends


@jit
def _system(inputs: Inputs, rows: ndarray) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """A region's codes, K, S, and the system's matrix with a spare column."""
    (codes, xy, lambda1, lambda2), n = inputs, len(rows)
    block, places = np.empty((n, codes.shape[1])), aligned_zeros((2, n), xy)
    for i in range(n):
        row = np.uint64(rows[i])
        places[0, i], places[1, i] = xy[row, 0], xy[row, 1]
        for c in range(codes.shape[1]):
            block[i, c] = codes[row, c]
    gram, near, matrix = aligned_zeros((n, n), xy), aligned_zeros((n, n), xy), aligned_zeros((n, n + 1), xy)
    add_product(gram, block, block.T, n)
    for i in range(n):
        for j in range(0, n, LANES):
            across, down = load(places, (0, j)) - places[0, i], load(places, (1, j)) - places[1, i]
            closeness = decay(0 - larger(across, 0 - across) - larger(down, 0 - down))
            store(near, (i, j), closeness)
            store(matrix, (i, j), lambda1 * load(gram, (i, j)) + lambda2 * closeness)
    add_product(matrix, gram, gram, n)
    ridge = RIDGE * np.trace(matrix) / n + FLOOR
    for i in range(n):
        matrix[i, i] += ridge
    return block, gram, near, matrix


@jit
def _solve(matrix: ndarray) -> ndarray:
    """Solve for the target in column n, by elimination in the upper triangle. Being definite, it needs no pivots."""
    n = len(matrix)
    factors = aligned_zeros(matrix.shape, matrix)
    for top in range(0, n, TILE):
        left, earlier = top // LANES * LANES, transposed(shifted(view(factors), 0, top))
        for j in range(left, n + 1, COLUMNS):
            part, above = shifted(view(matrix), top, j), shifted(view(matrix), 0, j)
            tile(matrix, part, part, earlier, above, n - top, top, min(COLUMNS, n + 1 - j))
        for k in range(top, min(top + TILE, n)):
            scale = -1 / matrix[k, k]
            for j in range(left, n + 1, LANES):
                store(factors, (k, j), scale * load(matrix, (k, j)))
            for i in range(k + 1, min(top + TILE, n)):
                for j in range(left, n + 1, LANES):
                    store(matrix, (i, j), load(matrix, (i, j)) + factors[k, i] * load(matrix, (k, j)))
    solution = np.empty(n)
    for k in range(n - 1, -1, -1):
        value = -factors[k, n]
        for j in range(np.uint64(k + 1), np.uint64(n)):
            value += factors[k, j] * solution[j]
        solution[k] = value
    return solution


@jit
def _regions(order: ndarray, ends: ndarray, start: int, stop: int) -> list[ndarray]:
    """The rows of each region that ends in a task's share of them."""
    spans = [(ends[r - 1] if r else 0, ends[r]) for r in range(len(ends))]
    return [order[first:end] for first, end in spans if first < end and start < end <= stop]


@jit
def weigh(start: int, stop: int, order: ndarray, ends: ndarray, inputs: Inputs, weights: ndarray) -> None:
    for rows in _regions(order, ends, start, stop):
        _, gram, _, matrix = _system(inputs, rows)
        for i in range(len(rows)):
            matrix[i, len(rows)] = gram[i].sum()
        for i, weight in enumerate(_solve(matrix)):
            weights[rows[i]] = weight


@jit
def differentiate(
    start: int,
    stop: int,
    order: ndarray,
    ends: ndarray,
    inputs: Inputs,
    weights: ndarray,
    grad: ndarray,
    grad_codes: ndarray,
    grad_xy: ndarray,
) -> None:
    """The backward of :func:`weigh`, step for step as in gmp.py. ``grad_xy`` is empty if it is not wanted."""
    codes, xy, lambda1, lambda2 = inputs
    for rows in _regions(order, ends, start, stop):
        (block, gram, near, matrix), n, width = _system(inputs, rows), len(rows), codes.shape[1]
        w, right = np.empty(n), np.empty((4, n))
        for i in range(n):
            w[i], matrix[i, n] = weights[rows[i]], grad[rows[i]]
        u, mixed = _solve(matrix), aligned_zeros((4, width), xy)
        for i in range(n):
            gram_w = gram_u = 0.0
            for j in range(n):
                gram_w, gram_u = gram_w + gram[i, j] * w[j], gram_u + gram[i, j] * u[j]
            right[0, i], right[1, i], right[2, i], right[3, i] = 1 - gram_w - lambda1 * w[i], u[i], w[i], gram_u
        add_product(mixed, right, block, width)
        for i in range(n):
            row, f0, f1, f2, f3 = np.uint64(rows[i]), u[i], right[0, i], -right[3, i], -w[i]
            for c in range(width):
                grad_codes[row, c] = f0 * mixed[0, c] + f1 * mixed[1, c] + f2 * mixed[2, c] + f3 * mixed[3, c]
            for j in range(n if len(grad_xy) else 0):
                pull = lambda2 * near[i, j] * (u[i] * w[j] + w[i] * u[j])
                for axis in range(2):
                    grad_xy[row, axis] += pull * np.sign(xy[row, axis] - xy[rows[j], axis])
