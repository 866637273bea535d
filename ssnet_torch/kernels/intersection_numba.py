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
ZERO, HALF, TINY = np.float32(0), np.float32(0.5), np.float32(1e-30)


@jit
def _term(x: Any, y: Any, chi2: bool) -> Any:
    if chi2:
        return (x - y) * ((x - y) / (abs(x) + abs(y) + TINY))
    # This form is one instruction, but it keeps only y's NaN. The caller looks for x's.
    return x if x < y else y


@jit
def _slope(x: Any, y: Any, grad: Any, chi2: bool) -> Any:
    if chi2:
        ratio = (x - y) / (abs(x) + abs(y) + TINY)
        return grad * (ratio + ratio - ratio * (-ratio if x < 0 else ratio))
    return grad if x < y else (grad * HALF if x == y else ZERO)


@jit
def _add_terms(sums: Any, x: Any, y: Any, chi2: bool) -> Any:
    return (
        sums[0] + _term(x, y[0], chi2),
        sums[1] + _term(x, y[1], chi2),
        sums[2] + _term(x, y[2], chi2),
        sums[3] + _term(x, y[3], chi2),
    )


@jit
def _four_rows(x: np.ndarray, first: int, column: int) -> Any:
    """Stretches of four rows. Past the end, the last row stands in."""
    last, part = len(x) - 1, slice(column, column + STRETCH)
    return x[first][part], x[min(first + 1, last)][part], x[min(first + 2, last)][part], x[min(first + 3, last)][part]


@functools.cache
def _loops(chi2: bool) -> tuple[Any, Any]:
    """The forward and backward loops, compiled for one term so that no branch is left in them."""

    @jit
    def forward(start: int, stop: int, corners: np.ndarray, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        (n, m), zero = out.shape, out.dtype.type(0)
        for top, left in corners[start:stop]:
            for column in range(0, a.shape[1], STRETCH):
                for i in range(top, min(top + BLOCK, n), 4):
                    a0, a1, a2, a3 = _four_rows(a, i, column)
                    for j in range(left, min(left + BLOCK, m), 4):
                        b0, b1, b2, b3 = _four_rows(b, j, column)
                        # A 4 x 4 tile stays in registers, so eight loads feed sixteen terms.
                        s0 = s1 = s2 = s3 = (zero, zero, zero, zero)
                        for f in range(len(a0)):
                            y = b0[f], b1[f], b2[f], b3[f]
                            s0, s1 = _add_terms(s0, a0[f], y, chi2), _add_terms(s1, a1[f], y, chi2)
                            s2, s3 = _add_terms(s2, a2[f], y, chi2), _add_terms(s3, a3[f], y, chi2)
                        for p in range(min(4, n - i)):
                            for q in range(min(4, m - j)):
                                out[i + p, j + q] += (s0, s1, s2, s3)[p][q]

    @jit
    def backward(start: int, stop: int, grad: np.ndarray, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        m = len(b)
        for column in range(0, a.shape[1], STRETCH):
            for left in range(0, m, BLOCK):
                for i in range(start, stop):
                    x, total = a[i][column : column + STRETCH], out[i][column : column + STRETCH]
                    for j in range(left, min(left + BLOCK, m), 4):
                        b0, b1, b2, b3 = _four_rows(b, j, column)
                        g0, g1, g2, g3 = grad[i, j], grad[i, j + 1], grad[i, j + 2], grad[i, j + 3]
                        for f in range(len(x)):
                            first = _slope(x[f], b0[f], g0, chi2) + _slope(x[f], b1[f], g1, chi2)
                            total[f] += first + _slope(x[f], b2[f], g2, chi2) + _slope(x[f], b3[f], g3, chi2)

    return forward, backward


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def pair_sums(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    out = a.new_zeros(len(a), len(b))
    if a.numel() == 0:
        return out
    corners = torch.cartesian_prod(torch.arange(0, len(a), BLOCK), torch.arange(0, len(b), BLOCK))
    symmetric = a.is_set_to(b)
    if symmetric:
        corners = corners[corners[:, 0] <= corners[:, 1]]
    parallel_for(_loops(chi2)[0], len(corners), *_arrays(corners, a, b, out))
    out[a.amax(1).isnan()] = torch.nan
    return out.triu_().add_(out.triu(1).T) if symmetric else out


def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    out = a.new_zeros(a.shape)
    grad = torch.nn.functional.pad(grad, (0, -len(b) % 4))
    parallel_for(_loops(chi2)[1], len(a), *_arrays(grad, a, b, out))
    return out
