"""Differentiable matrix products in full precision."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.kernels.product import product, summed_product


def product_for(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` in the shape and layout of x. A pass over tensors of two layouts is many times slower."""
    multiply = summed_product if x.ndim == 2 < left.ndim == right.ndim else product
    if x.stride(-1) != 1 and not torch.compiler.is_compiling():
        return multiply(right.mT, left.mT).mT.sum_to_size(x.shape)
    return multiply(left, right).sum_to_size(x.shape)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        return product(a, b, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product_for(a, grad, b.mT) if wanted[0] else None,
            product_for(b, a.mT, grad) if wanted[1] else None,
            grad.flatten(0, -2).sum(0) if wanted[2] else None,
        )


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b``, plus a bias for each column, for matrices or batches of them, whatever autocast is doing.

    Under ``torch.compile`` a plain product gets a half-precision backward even in a block with autocast off.
    """
    # Dynamo cannot trace an autograd.Function that is given one tensor twice.
    inputs = widen(a), widen(b.view_as(b) if a is b else b), widen(bias)
    return _Matmul.apply(*inputs) if torch.is_grad_enabled() else product(*inputs)
