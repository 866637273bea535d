"""Matrix products that keep full precision under autocast, also when compiled."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision


class _CompiledProduct(torch.autograd.Function):
    """Under ``torch.compile``, a plain product gets a half-precision backward even in a block with autocast off."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            grad_b = a.flatten(0, -2).T @ grad.flatten(0, -2) if b.ndim == 2 else a.mT @ grad
            return (grad @ b.mT).sum_to_size(a.shape), grad_b.sum_to_size(b.shape)


def _compiling_a_backward() -> bool:
    return torch.compiler.is_compiling() and torch.is_grad_enabled()


@full_precision
def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b + bias`` for matrices or batches of them, in float32 or better."""
    # Dynamo cannot trace an autograd.Function that is given one tensor twice.
    product = _CompiledProduct.apply(a, b.view_as(b)) if _compiling_a_backward() else a @ b
    return product if bias is None else product + bias


@full_precision
def baddbmm(base: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    """``beta * base + alpha * a @ b`` for batches of matrices, in float32 or better."""
    if _compiling_a_backward():
        return beta * base + alpha * matmul(a, b)
    return torch.baddbmm(base, a, b, beta=beta, alpha=alpha)
