# mypy: allow-untyped-defs
"""The CUDA loops of the intersection and chi-squared kernels.

Like a matrix product without tensor cores, each keeps a tile of its result in registers and adds one outer
combination of a column and a row at each step.
"""

import triton
import triton.language as tl
from torch import Tensor

# One warp takes a tile, so each thread holds 16 x 4 sums and twenty loads feed them all.
ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)
# About as many programs as keep a large GPU busy.
PROGRAMS = 2048
# Told that these are multiples of 16, Triton picks a layout that loads each entry of the column four times.
SIZES = ["n", "m", "width"]


@triton.jit
def _tile(width):
    """The row numbers, as a column, and the column numbers, as a row, of this program's tile."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    rows = program // across * ROWS + tl.arange(0, ROWS)
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)
    return rows[:, None], columns[None, :]


@triton.jit(do_not_specialize=SIZES)
def forward_kernel(a_t, b_t, out, n, m, width, share, CHI2: tl.constexpr):
    i, j = _tile(m)
    part = tl.program_id(1).to(tl.int64)
    x_at, y_at = a_t + part * share * n + i, b_t + part * share * m + j
    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    for _ in tl.range(0, tl.minimum(share, width - tl.program_id(1) * share), loop_unroll_factor=4):
        x, y = tl.load(x_at, i < n, 0.0), tl.load(y_at, j < m, 0.0)
        if CHI2:
            total += (x - y) * ((x - y) / (tl.abs(x) + tl.abs(y) + 1e-30))
        else:
            total += tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
        x_at += n
        y_at += m
    tl.store(out + (part * n + i) * m + j, total, (i < n) & (j < m))


@triton.jit(do_not_specialize=SIZES)
def backward_kernel(grad_t, a, b, out, n, m, width, CHI2: tl.constexpr):
    i, f = _tile(width)
    inside = (i < n) & (f < width)
    x = tl.load(a + i * width + f, inside, 0.0)
    grad_at, y_at = grad_t + i, b + f
    total = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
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


def _count_tiles(height: int, width: int) -> int:
    return triton.cdiv(height, ROWS.value) * triton.cdiv(width, COLUMNS.value)


def pair_sums(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    (n, width), m = a.shape, len(b)
    if not (n and m and width):
        return a.new_zeros(n, m)
    tiles = _count_tiles(n, m)
    # A small result has too few tiles to fill the GPU, so the sum is shared out as well.
    share = max(64, triton.cdiv(width, triton.cdiv(PROGRAMS, tiles)))
    parts = a.new_empty(triton.cdiv(width, share), n, m)
    forward_kernel[tiles, len(parts)](a.T.contiguous(), b.T.contiguous(), parts, n, m, width, share, chi2, num_warps=1)
    return parts.sum(0)


def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    (n, width), m = a.shape, len(b)
    if not (n and m and width):
        return a.new_zeros(n, width)
    out, tiles = a.new_empty(n, width), _count_tiles(n, width)
    backward_kernel[(tiles,)](grad.T.contiguous(), a.contiguous(), b.contiguous(), out, n, m, width, chi2, num_warps=1)
    return out
