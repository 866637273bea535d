"""The CUDA loops of the intersection and chi-squared kernels.

Like a matrix product without tensor cores, each keeps a tile of its result in registers and adds one outer
combination of a column and a row at each step.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE = 64
# About as many programs as keep a large GPU busy.
PROGRAMS = 1024


@triton.jit
def _tile(width, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The row numbers, as a column, and the column numbers, as a row, of this program's tile."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, TILE)
    rows, columns = program // across * TILE + tl.arange(0, TILE), program % across * TILE + tl.arange(0, TILE)
    return rows[:, None], columns[None, :]


@triton.jit
def forward_kernel(a_t, b_t, out, n, m, width, share, CHI2: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    i, j = _tile(m, TILE)
    part = tl.program_id(1).to(tl.int64)
    x_at, y_at = a_t + part * share * n + i, b_t + part * share * m + j
    total = tl.zeros((TILE, TILE), out.dtype.element_ty)
    for _ in tl.range(0, tl.minimum(share, width - tl.program_id(1) * share), loop_unroll_factor=4):
        x, y = tl.load(x_at, i < n, 0.0), tl.load(y_at, j < m, 0.0)
        if CHI2:
            total += (x - y) * ((x - y) / (tl.abs(x) + tl.abs(y) + 1e-30))
        else:
            total += tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
        x_at += n
        y_at += m
    tl.store(out + (part * n + i) * m + j, total, (i < n) & (j < m))


@triton.jit
def backward_kernel(grad_t, a, b, out, n, m, width, CHI2: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    i, f = _tile(width, TILE)
    inside = (i < n) & (f < width)
    x = tl.load(a + i * width + f, inside, 0.0)
    grad_at, y_at = grad_t + i, b + f
    total = tl.zeros((TILE, TILE), out.dtype.element_ty)
    for _ in tl.range(0, m, loop_unroll_factor=4):
        grad, y = tl.load(grad_at, i < n, 0.0), tl.load(y_at, f < width, 0.0)
        if CHI2:
            ratio = (x - y) / (tl.abs(x) + tl.abs(y) + 1e-30)
            total += grad * ratio * (2 - tl.where(x < 0, -ratio, ratio))
        else:
            total += tl.where(x < y, grad, tl.where(x == y, 0.5 * grad, 0.0))
        grad_at += n
        y_at += width
    tl.store(out + i * width + f, total, inside)


def pair_sums(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    (n, width), m = a.shape, len(b)
    if not (n and m and width):
        return a.new_zeros(n, m)
    tiles = triton.cdiv(n, TILE) * triton.cdiv(m, TILE)
    # A small result has too few tiles to fill the GPU, so the sum is shared out as well.
    share = max(TILE, triton.cdiv(width, triton.cdiv(PROGRAMS, tiles)))
    parts = a.new_empty(triton.cdiv(width, share), n, m)
    forward_kernel[tiles, len(parts)](a.T.contiguous(), b.T.contiguous(), parts, n, m, width, share, chi2, TILE)
    return parts.sum(0)


def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    (n, width), m = a.shape, len(b)
    if not (n and m and width):
        return a.new_zeros(n, width)
    out, tiles = a.new_empty(n, width), triton.cdiv(n, TILE) * triton.cdiv(width, TILE)
    backward_kernel[(tiles,)](grad.T.contiguous(), a.contiguous(), b.contiguous(), out, n, m, width, chi2, TILE)
    return out
