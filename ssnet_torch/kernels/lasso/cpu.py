"""An exact active-set method for the lasso (feature-sign search)."""

import numpy as np

from ssnet_torch.kernels.threads import jit


@jit
def _strongest(correlations: np.ndarray) -> int:
    """Where the magnitude is largest. Its bits and its place make one integer, whose maximum vectorises."""
    key = 0
    for k in range(len(correlations)):
        key = max(key, int(np.float32(abs(correlations[k])).view(np.uint32)) << 32 | k)
    return key & 0xFFFFFFFF


@jit
def _extend(factor: np.ndarray, gram: np.ndarray, atoms: np.ndarray, known: int, size: int, ridge: float) -> None:
    """Fill rows ``known`` to ``size`` of the Cholesky factor of the atoms' Gram matrix, with its diagonal inverted."""
    for i in range(known, size):
        for j in range(i + 1):
            total = np.float64(gram[atoms[i], atoms[j]])
            for k in range(j):
                total -= factor[i, k] * factor[j, k]
            # An atom that depends on the others gets a tiny pivot, so that the next step swaps one of them out.
            factor[i, j] = total * factor[j, j] if j < i else 1 / np.sqrt(max(total, ridge))


@jit
def _solve(factor: np.ndarray, vector: np.ndarray, size: int) -> None:
    for i in range(size):
        total = vector[i]
        for k in range(i):
            total -= factor[i, k] * vector[k]
        vector[i] = total * factor[i, i]
    for i in range(size - 1, -1, -1):
        solved = vector[i] = vector[i] * factor[i, i]
        for k in range(i):
            vector[k] -= factor[i, k] * solved


@jit
def solve_rows(
    start: int,
    stop: int,
    correlations: np.ndarray,
    gram: np.ndarray,
    alpha: float,
    epsilon: float,
    index: np.ndarray,
    values: np.ndarray,
) -> None:
    slots = index.shape[1]
    factor, signs, target = np.empty((slots, slots)), np.empty(slots), np.empty(slots)
    left = np.empty(len(gram), gram.dtype)
    for n in range(start, stop):
        whole, atoms, code, size = correlations[n], index[n], values[n], 0
        slack = epsilon * abs(whole[_strongest(whole)])
        for _ in range(16 * slots):
            for k in range(len(left)):
                left[k] = whole[k]
            for i in range(size):
                row, weight = gram[atoms[i]], code[i]
                for k in range(len(left)):
                    left[k] -= weight * row[k]
            for i in range(size):
                left[atoms[i]] = 0
            atom = _strongest(left)
            if size == slots or not abs(left[atom]) > alpha + slack:
                break
            atoms[size], signs[size], code[size] = atom, np.sign(left[atom]), 0
            known, size = size, size + 1
            # Head for the best code with these signs, dropping each atom whose weight would cross zero on the way.
            while True:
                _extend(factor, gram, atoms, known, size, epsilon * gram[atom, atom])
                for i in range(size):
                    target[i] = whole[atoms[i]] - alpha * signs[i]
                _solve(factor, target, size)
                step, known = 1.0, size
                for i in range(size):
                    if target[i] * signs[i] < 0 and code[i] / (code[i] - target[i]) < step:
                        step, known = code[i] / (code[i] - target[i]), i
                for i in range(size):
                    code[i] += step * (target[i] - code[i])
                if known == size:
                    break
                size -= 1
                for i in range(known, size):
                    atoms[i], signs[i], code[i] = atoms[i + 1], signs[i + 1], code[i + 1]
                code[size] = 0
