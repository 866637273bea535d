"""The linear system of SSNet Eq. 25, for a stack of regions padded to one size."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, operator

# Repeated codes make the system singular when lambda2 is 0, and zero codes make all of it zero. So its diagonal gets
# this share of its mean, and this constant.
RIDGE, FLOOR = 1e-12, 1e-100


def where_float64_works(x: Tensor) -> Tensor:
    """The same tensor, moved to the CPU if its device has no float64."""
    return x.cpu() if x.is_mps else x


def solve(matrix: Tensor, target: Tensor) -> Tensor:
    """Solve symmetric ``(..., n, n)`` systems for ``(..., n)`` targets without waiting for a GPU to report errors."""
    # Once torch.set_num_threads has been called, MKL's batched LU hangs on matrices large enough for it to thread.
    if matrix.is_cpu and matrix.shape[-1] > 96:
        return _solve_singly(matrix, target)
    return torch.linalg.solve_ex(matrix, target[..., None]).result[..., 0]


@operator
def solve_singly(matrix: Tensor, target: Tensor) -> Tensor:
    """Solve one system at a time. It is an operator so that tracing does not unroll the loop."""
    result = target.new_empty(target.shape)
    width = target.shape[-1]
    for a, b, x in zip(
        matrix.reshape(-1, width, width), target.reshape(-1, width), result.view(-1, width), strict=True
    ):
        x.copy_(torch.linalg.solve_ex(a, b).result)
    return result


@solve_singly.register_fake
def _(matrix: Tensor, target: Tensor) -> Tensor:
    return target.new_empty(target.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    matrix, result = ctx.saved_tensors
    grad_target = _solve_singly(matrix, grad)
    return -grad_target[..., None] * result[..., None, :], grad_target


_solve_singly = differentiable(solve_singly, _save, _backward)


def closeness(xy: Tensor, sigma: float) -> Tensor:
    """The ``(..., n, n)`` matrix S of Eq. 24, from ``(..., n, 2)`` positions."""
    x, y = (xy / (2 * sigma**2)).unbind(-1)
    return torch.exp(-(x[..., None] - x[..., None, :]).abs() - (y[..., None] - y[..., None, :]).abs())


def pairs_in(mask: Tensor) -> Tensor:
    """The ``(..., n, n)`` pairs of rows that both lie in a ``(..., n)`` mask."""
    return mask[..., None] & mask[..., None, :]


def gmp_system(gram: Tensor, near: Tensor, pairs: Tensor, lambda1: float, lambda2: float) -> tuple[Tensor, Tensor]:
    """The float64 matrices ``K @ K + lambda1 * K + lambda2 * S`` and ``K``, for the pairs that share a region.

    A row in no region gets a row of the identity in the first and zeros in the second, so its weight is zero.
    """
    gram = torch.where(pairs, gram, 0)
    matrix = (gram @ gram).add(gram, alpha=lambda1).add(torch.where(pairs, near, 0), alpha=lambda2)
    diagonal, sizes = matrix.diagonal(dim1=-2, dim2=-1), pairs.sum(-1)
    traces = torch.where(pairs, diagonal.detach()[..., None, :], 0).sum(-1)
    diagonal.add_(torch.where(sizes > 0, RIDGE * traces / sizes + FLOOR, 1))
    return matrix, gram
