"""The Gram matrices of regions on the CPU, and their gradient, from the codes where they lie."""

from typing import Any

import numpy as np

from ssnet_torch.kernels.threads import jit


@jit
def _add_products(sums: Any, x: Any, y: Any) -> Any:
    x = np.float64(x)
    return sums[0] + x * y[0], sums[1] + x * y[1], sums[2] + x * y[2], sums[3] + x * y[3]


@jit
def _four(rows: np.ndarray, region: int, first: int) -> Any:
    """Four of a region's row numbers. Past the end, the last stands in."""
    own, last = rows[region], rows.shape[1] - 1
    return own[first], own[min(first + 1, last)], own[min(first + 2, last)], own[min(first + 3, last)]


@jit
def fill_grams(start: int, stop: int, codes: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Float64 ``(G, n, n)`` dot products of the ``(G, n)`` rows of ``(M, C)`` codes, a 4 x 4 tile at a time."""
    n = rows.shape[1]
    for region in range(start, stop):
        for i in range(0, n, 4):
            i0, i1, i2, i3 = _four(rows, region, i)
            for j in range(i, n, 4):
                j0, j1, j2, j3 = _four(rows, region, j)
                s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0, 0.0)
                for c in range(codes.shape[1]):
                    y = codes[j0, c], codes[j1, c], codes[j2, c], codes[j3, c]
                    s0, s1 = _add_products(s0, codes[i0, c], y), _add_products(s1, codes[i1, c], y)
                    s2, s3 = _add_products(s2, codes[i2, c], y), _add_products(s3, codes[i3, c], y)
                for p in range(min(4, n - i)):
                    for q in range(min(4, n - j)):
                        out[region, i + p, j + q] = out[region, j + q, i + p] = (s0, s1, s2, s3)[p][q]


@jit
def add_mixtures(
    start: int, stop: int, codes: np.ndarray, rows: np.ndarray, left: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """``out[rows] += left @ right @ codes[rows]``, for ``(G, n, 4)`` and ``(G, 4, n)`` factors."""
    mixed = np.empty((4, codes.shape[1]))
    for region in range(start, stop):
        mixed[:] = 0
        for i, row in enumerate(rows[region]):
            for k in range(4):
                factor = right[region, k, i]
                for c in range(codes.shape[1]):
                    mixed[k, c] += factor * codes[row, c]
        for i, row in enumerate(rows[region]):
            f0, f1, f2, f3 = left[region, i, 0], left[region, i, 1], left[region, i, 2], left[region, i, 3]
            for c in range(codes.shape[1]):
                out[row, c] += f0 * mixed[0, c] + f1 * mixed[1, c] + f2 * mixed[2, c] + f3 * mixed[3, c]
