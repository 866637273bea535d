"""The CPU loops of the intersection and chi-squared kernels."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.kernels.threads import jit, parallel_for

# Two blocks of rows, a stretch of columns at a time, fit in the second-level cache.
BLOCK, STRETCH = 64, 1024
# Constants are float32 so that they take the type of the data.
HALF, TINY = np.float32(0.5), np.float32(1e-30)


@jit
def _term(x: Any, y: Any, chi2: bool) -> Any:
    if chi2:
        return (x - y) * ((x - y) / (abs(x) + abs(y) + TINY))
    # This form is one instruction, but it keeps only y's NaN. The caller looks for x's.
    return x if x < y else y


@jit
def _add_slope(total: Any, x: Any, y: Any, grad: Any, chi2: bool) -> Any:
    if chi2:
        ratio = (x - y) / (abs(x) + abs(y) + TINY)
        return total + grad * (ratio + ratio - ratio * (-ratio if x < 0 else ratio))
    # Two masked additions are quicker than a choice among three values.
    total = total + grad * HALF if x < y else total
    return total + grad * HALF if x <= y else total


@jit
def _add_terms(sums: Any, x: Any, y: Any, chi2: bool) -> Any:
    return (
        sums[0] + _term(x, y[0], chi2),
        sums[1] + _term(x, y[1], chi2),
        sums[2] + _term(x, y[2], chi2),
        sums[3] + _term(x, y[3], chi2),
    )


@jit
def _four_rows(first: int, count: int) -> Any:
    """The numbers of four rows. Past the end, the last row stands in."""
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@jit
def _stretch(column: int, width: int) -> range:
    """Unsigned column numbers, which Numba need not check for counting from the end."""
    return range(np.uint64(column), np.uint64(min(column + STRETCH, width)))


@functools.cache
def _loops(chi2: bool) -> tuple[Any, Any]:
    """The forward and backward loops, compiled for one term so that no branch is left in them."""

    @jit
    def forward(start: int, stop: int, corners: np.ndarray, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        (n, m), zero = out.shape, out.dtype.type(0)
        for top, left in corners[start:stop]:
            for column in range(0, a.shape[1], STRETCH):
                for i in range(top, min(top + BLOCK, n), 4):
                    i0, i1, i2, i3 = _four_rows(i, n)
                    for j in range(left, min(left + BLOCK, m), 4):
                        j0, j1, j2, j3 = _four_rows(j, m)
                        # A 4 x 4 tile stays in registers, so eight loads feed sixteen terms.
                        s0 = s1 = s2 = s3 = (zero, zero, zero, zero)
                        for f in _stretch(column, a.shape[1]):
                            y = b[j0, f], b[j1, f], b[j2, f], b[j3, f]
                            s0, s1 = _add_terms(s0, a[i0, f], y, chi2), _add_terms(s1, a[i1, f], y, chi2)
                            s2, s3 = _add_terms(s2, a[i2, f], y, chi2), _add_terms(s3, a[i3, f], y, chi2)
                        for p in range(min(4, n - i)):
                            for q in range(min(4, m - j)):
                                out[i + p, j + q] += (s0, s1, s2, s3)[p][q]

    @jit
    def backward(start: int, stop: int, grad: np.ndarray, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        m, zero = len(b), out.dtype.type(0)
        for column in range(0, a.shape[1], STRETCH):
            for left in range(0, m, BLOCK):
                for i in range(start, stop):
                    for j in range(left, min(left + BLOCK, m), 4):
                        j0, j1, j2, j3 = _four_rows(j, m)
                        g0, g1, g2, g3 = grad[i, j], grad[i, j + 1], grad[i, j + 2], grad[i, j + 3]
                        for f in _stretch(column, a.shape[1]):
                            x = a[i, f]
                            total = _add_slope(_add_slope(zero, x, b[j0, f], g0, chi2), x, b[j1, f], g1, chi2)
                            out[i, f] += _add_slope(_add_slope(total, x, b[j2, f], g2, chi2), x, b[j3, f], g3, chi2)

    return forward, backward


def pair_sums(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    out = a.new_zeros(len(a), len(b))
    if a.numel() == 0:
        return out
    corners = torch.cartesian_prod(torch.arange(0, len(a), BLOCK), torch.arange(0, len(b), BLOCK))
    symmetric = a.is_set_to(b)
    if symmetric:
        corners = corners[corners[:, 0] <= corners[:, 1]]
    parallel_for(_loops(chi2)[0], len(corners), corners, a, b, out)
    out[a.amax(1).isnan()] = torch.nan
    return out.triu_().add_(out.triu(1).T) if symmetric else out


def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    out = a.new_zeros(a.shape)
    grad = torch.nn.functional.pad(grad, (0, -len(b) % 4))
    parallel_for(_loops(chi2)[1], len(a), grad, a, b, out)
    return out
