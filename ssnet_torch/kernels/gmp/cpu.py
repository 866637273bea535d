"""SSNet Eq. 25 on the CPU: each region's system is formed and solved in float64, at its own size and in the cache."""

import numpy as np
from numpy import ndarray

from ssnet_torch.kernels.gmp.system import FLOOR, RIDGE
from ssnet_torch.kernels.threads import jit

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
def _gram(rows: ndarray) -> ndarray:
    """``rows @ rows.T``. Two rows meet two others at a time, which halves the loads."""
    n = len(rows)
    out = np.empty((n, n))
    for i in range(0, n, 2):
        for j in range(0, i + 1, 2):
            k, m = min(i + 1, n - 1), min(j + 1, n - 1)
            ij = im = kj = km = 0.0
            for c in range(rows.shape[1]):
                ij, im = ij + rows[i, c] * rows[j, c], im + rows[i, c] * rows[m, c]
                kj, km = kj + rows[k, c] * rows[j, c], km + rows[k, c] * rows[m, c]
            out[i, j], out[i, m], out[k, j], out[k, m] = ij, im, kj, km
            out[j, i], out[m, i], out[j, k], out[m, k] = ij, im, kj, km
    return out


@jit
def _system(inputs: Inputs, rows: ndarray) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """A region's codes, K, S, and the system's matrix, of which only the lower triangle is complete."""
    (codes, xy, lambda1, lambda2), n = inputs, len(rows)
    block, near = np.empty((n, codes.shape[1])), np.empty((n, n))
    for i in range(n):
        row = np.uint64(rows[i])
        for c in range(codes.shape[1]):
            block[i, c] = codes[row, c]
    gram = _gram(block)
    matrix = _gram(gram)
    for i in range(n):
        for j in range(i + 1):
            a, b = np.uint64(rows[i]), np.uint64(rows[j])
            near[i, j] = near[j, i] = np.exp(-abs(xy[a, 0] - xy[b, 0]) - abs(xy[a, 1] - xy[b, 1]))
            matrix[i, j] += lambda1 * gram[i, j] + lambda2 * near[i, j]
    ridge = RIDGE * np.trace(matrix) / n + FLOOR
    for i in range(n):
        matrix[i, i] += ridge
    return block, gram, near, matrix


@jit
def _solve(matrix: ndarray, x: ndarray) -> None:
    """Overwrite the target x with the solution, and the matrix with the unit triangle of its ``L D L.T``."""
    n = len(x)
    scaled, inverse = np.empty(n), np.empty(n)
    for i in range(n):
        for j in range(i + 1):
            total = matrix[i, j]
            for k in range(j):
                total -= scaled[k] * matrix[j, k]
            if j == i:
                inverse[i] = 1 / total
            scaled[j], matrix[i, j] = total, total * inverse[j]
        total = x[i]
        for k in range(i):
            total -= matrix[i, k] * x[k]
        x[i] = total
    for i in range(n):
        x[i] *= inverse[i]
    for i in range(n - 1, 0, -1):
        solved = x[i]
        for k in range(i):
            x[k] -= matrix[i, k] * solved


@jit
def _regions(order: ndarray, ends: ndarray, start: int, stop: int) -> list[ndarray]:
    """The rows of each region that ends in a task's share of them."""
    spans = [(ends[r - 1] if r else 0, ends[r]) for r in range(len(ends))]
    return [order[first:end] for first, end in spans if first < end and start < end <= stop]


@jit
def weigh(start: int, stop: int, order: ndarray, ends: ndarray, inputs: Inputs, weights: ndarray) -> None:
    for rows in _regions(order, ends, start, stop):
        _, gram, _, matrix = _system(inputs, rows)
        w = np.empty(len(rows))
        for i in range(len(rows)):
            w[i] = gram[i].sum()
        _solve(matrix, w)
        for i in range(len(rows)):
            weights[rows[i]] = w[i]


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
    """The backward of :func:`weigh`, step for step as in op.py. ``grad_xy`` is empty if it is not wanted."""
    codes, xy, lambda1, lambda2 = inputs
    for rows in _regions(order, ends, start, stop):
        (block, gram, near, matrix), n, width = _system(inputs, rows), len(rows), codes.shape[1]
        w, u, right, mixed = np.empty(n), np.empty(n), np.empty((4, n)), np.zeros((4, width))
        for i in range(n):
            w[i], u[i] = weights[rows[i]], grad[rows[i]]
        _solve(matrix, u)
        for i in range(n):
            gram_w = gram_u = 0.0
            for j in range(n):
                gram_w, gram_u = gram_w + gram[i, j] * w[j], gram_u + gram[i, j] * u[j]
            right[0, i], right[1, i], right[2, i], right[3, i] = 1 - gram_w - lambda1 * w[i], u[i], w[i], gram_u
            for k in range(4):
                factor = right[k, i]
                for c in range(width):
                    mixed[k, c] += factor * block[i, c]
        for i in range(n):
            row, f0, f1, f2, f3 = np.uint64(rows[i]), u[i], right[0, i], -right[3, i], -w[i]
            for c in range(width):
                grad_codes[row, c] = f0 * mixed[0, c] + f1 * mixed[1, c] + f2 * mixed[2, c] + f3 * mixed[3, c]
            for j in range(n if len(grad_xy) else 0):
                pull = lambda2 * near[i, j] * (u[i] * w[j] + w[i] * u[j])
                for axis in range(2):
                    grad_xy[row, axis] += pull * np.sign(xy[row, axis] - xy[rows[j], axis])
