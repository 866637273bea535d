"""Sum a term over the entries of every pair of rows, with no n x m x F tensor.

The term is ``min(x, y)``, or with ``chi2`` it is ``(x - y) ** 2 / (|x| + |y|)``. Both are symmetric, so one
gradient loop serves both arguments.
"""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, differentiable_as, operator, run_loops


@operator
def pair_sums_forward(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """The ``(n, m)`` sums for ``(n, F)`` and ``(m, F)`` rows, both float32 or both float64."""
    return run_loops("intersection", "pair_sums", a, b, chi2)


@operator
def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """The ``(n, F)`` gradient of ``a``. Equal entries share the minimum's gradient evenly."""
    return run_loops("intersection", "pair_sums_backward", grad, a, b, chi2)


def _backward_in_torch(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """Only a second derivative takes this form, which does hold n x m x F values."""
    x = a[:, None]
    if not chi2:
        return (grad[..., None] * (1 + (b - x).sign()) / 2).sum(1)
    total = x.abs() + b.abs()
    ratio = (x - b) / torch.where(total == 0, 1, total)
    return (grad[..., None] * ratio * (2 - torch.where(x < 0, -ratio, ratio))).sum(1)


pair_sums_forward.register_fake(lambda a, b, chi2: a.new_empty(a.shape[0], b.shape[0]))
pair_sums_backward.register_fake(lambda grad, a, b, chi2: a.new_empty(a.shape))
_gradient = differentiable_as(pair_sums_backward, _backward_in_torch)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.chi2 = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b = ctx.saved_tensors
    grad_a = _gradient(grad, a, b, ctx.chi2) if ctx.needs_input_grad[0] else None
    grad_b = _gradient(grad.T, b, a, ctx.chi2) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


pair_sums = differentiable(pair_sums_forward, _save, _backward)
