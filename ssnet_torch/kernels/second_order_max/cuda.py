# mypy: allow-untyped-defs
"""The maximum of outer products and its gradient on CUDA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssnet_torch.kernels.second_order_max.op import empty_triangles

FORWARD_BLOCKS = {"BLOCK_I": 32, "BLOCK_J": 64}
BACKWARD_BLOCKS = {"BLOCK_N": 32, "BLOCK_J": 128}


@triton.jit
def forward_kernel(x, best, winner, count, width, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr):
    """One program fills one block of one image's triangle."""
    b = tl.program_id(0).to(tl.int64)
    top, left = tl.program_id(1).to(tl.int64) * BLOCK_I, tl.program_id(2).to(tl.int64) * BLOCK_J
    if top < left + BLOCK_J:
        i, j = top + tl.arange(0, BLOCK_I), left + tl.arange(0, BLOCK_J)
        value = tl.full((BLOCK_I, BLOCK_J), float("-inf"), x.dtype.element_ty)
        row = tl.zeros((BLOCK_I, BLOCK_J), tl.int32)
        for n in range(count):
            features = x + (b * count + n) * width
            product = tl.load(features + i, i < width, 0)[:, None] * tl.load(features + j, j < width, 0)[None, :]
            row = tl.where(product > value, n, row)
            value = tl.maximum(value, product, propagate_nan=tl.PropagateNan.ALL)
        offset = b * width * (width + 1) // 2 + (i * (2 * width - i - 1) // 2)[:, None] + j[None, :]
        inside = (i[:, None] <= j[None, :]) & (j[None, :] < width)
        tl.store(best + offset, value, inside)
        tl.store(winner + offset, row, inside)


@triton.jit
def backward_kernel(grad, x, winner, grad_x, count, width, BLOCK_N: tl.constexpr, BLOCK_J: tl.constexpr):
    """One program gathers one channel's gradient for a block of rows. With no atomics, the sum is deterministic."""
    program = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(count, BLOCK_N)
    b, i = program // blocks // width, program // blocks % width
    n = (program % blocks * BLOCK_N).to(tl.int32) + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_N, BLOCK_J), x.dtype.element_ty)
    for left in range(0, width, BLOCK_J):
        j = left + tl.arange(0, BLOCK_J).to(tl.int64)
        low, high = tl.minimum(i, j), tl.maximum(i, j)
        offset = b * width * (width + 1) // 2 + low * (2 * width - low - 1) // 2 + high
        row = tl.load(winner + offset, j < width, -1)
        term = tl.load(grad + offset, j < width, 0) * tl.load(x + (b * count + row) * width + j, j < width, 0)
        term = tl.where(j == i, 2 * term, term)
        total += tl.where(row[None, :] == n[:, None], term[None, :], 0)
    tl.store(grad_x + (b * count + n) * width + i, tl.sum(total, 1), n < count)


def forward(x: Tensor) -> tuple[Tensor, Tensor]:
    (images, count, width), (best, winner) = x.shape, empty_triangles(x)
    grid = (images, triton.cdiv(width, FORWARD_BLOCKS["BLOCK_I"]), triton.cdiv(width, FORWARD_BLOCKS["BLOCK_J"]))
    forward_kernel[grid](x, best, winner, count, width, **FORWARD_BLOCKS)
    return best, winner


def backward(grad: Tensor, x: Tensor, winner: Tensor) -> Tensor:
    (images, count, width), grad_x = x.shape, torch.empty_like(x)
    grid = (images * width * triton.cdiv(count, BACKWARD_BLOCKS["BLOCK_N"]),)
    backward_kernel[grid](grad, x, winner, grad_x, count, width, **BACKWARD_BLOCKS)
    return grad_x
