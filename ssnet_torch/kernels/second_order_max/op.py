"""The element-wise maximum of outer products, fused so that no B x N x C x C tensor exists."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.kernels.operators import differentiable, differentiable_as, operator, run_loops


@operator
def outer_max_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each ``i <= j``, the largest ``x[b, n, i] * x[b, n, j]`` over N > 0 rows, and the first n that gives it."""
    return run_loops("second_order_max", "forward", x.contiguous())


@operator
def outer_max_backward(grad: Tensor, x: Tensor, winner: Tensor) -> Tensor:
    """The gradient with respect to x."""
    return run_loops("second_order_max", "backward", grad.contiguous(), x.contiguous(), winner.contiguous())


def empty_triangles(x: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the maxima and their rows."""
    shape = (x.shape[0], x.shape[2] * (x.shape[2] + 1) // 2)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


def _backward_in_torch(grad: Tensor, x: Tensor, winner: Tensor) -> Tensor:
    i, j = (winner.long() * x.shape[2] + index for index in torch.triu_indices(x.shape[2], x.shape[2], device=x.device))
    flat = x.flatten(1)
    total = torch.zeros_like(flat).scatter_add(1, i, grad * flat.gather(1, j))
    return total.scatter_add(1, j, grad * flat.gather(1, i)).view(x.shape)


outer_max_forward.register_fake(empty_triangles)
outer_max_backward.register_fake(lambda grad, x, winner: x.new_empty(x.shape))
_gradient = differentiable_as(outer_max_backward, _backward_in_torch)


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _grad_winner: None) -> Tensor | None:
    return None if grad is None else _gradient(grad, *ctx.saved_tensors)


outer_max = differentiable(outer_max_forward, _save, _backward)
