"""Sum a term over the entries of every pair of rows, with no n x m x F tensor.

The term is ``min(x, y)``, or with ``chi2`` it is ``(x - y) ** 2 / (|x| + |y|)``. Both are symmetric, so one
gradient loop serves both arguments.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("ssnet_torch::pair_sums", mutates_args=())
def pair_sums(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """The ``(n, m)`` sums for ``(n, F)`` and ``(m, F)`` rows, both float32 or both float64."""
    from ssnet_torch.kernels import intersection_numba

    return intersection_numba.pair_sums(a.cpu(), b.cpu(), chi2).to(a.device)


@pair_sums.register_kernel("cuda")
def _(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    from ssnet_torch.kernels import intersection_triton

    with torch.cuda.device(a.device):
        return intersection_triton.pair_sums(a, b, chi2)


@pair_sums.register_fake
def _(a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0])


@torch.library.custom_op("ssnet_torch::pair_sums_backward", mutates_args=())
def pair_sums_backward(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    """The ``(n, F)`` gradient of ``a``. Equal entries share the minimum's gradient evenly."""
    from ssnet_torch.kernels import intersection_numba

    return intersection_numba.pair_sums_backward(grad.cpu(), a.cpu(), b.cpu(), chi2).to(a.device)


@pair_sums_backward.register_kernel("cuda")
def _(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    from ssnet_torch.kernels import intersection_triton

    with torch.cuda.device(a.device):
        return intersection_triton.pair_sums_backward(grad, a, b, chi2)


@pair_sums_backward.register_fake
def _(grad: Tensor, a: Tensor, b: Tensor, chi2: bool) -> Tensor:
    return a.new_empty(a.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.chi2 = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    a, b = ctx.saved_tensors
    grad_a = pair_sums_backward(grad, a, b, ctx.chi2) if ctx.needs_input_grad[0] else None
    grad_b = pair_sums_backward(grad.T, b, a, ctx.chi2) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


pair_sums.register_autograd(_backward, setup_context=_save)
