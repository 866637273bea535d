"""The element-wise maximum of outer products, fused so that no B x N x C x C tensor exists."""

from typing import Any

import torch
from torch import Tensor


def _allocate(x: Tensor) -> tuple[Tensor, Tensor]:
    images, _, width = x.shape
    shape = (images, width * (width + 1) // 2)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


def _loops(x: Tensor) -> Any:
    if x.is_cuda:
        from ssnet_torch.kernels import second_order_max_triton

        return second_order_max_triton
    from ssnet_torch.kernels import second_order_max_numba

    return second_order_max_numba


def _reachable(x: Tensor) -> Tensor:
    """Devices other than CUDA go through the CPU."""
    return (x if x.is_cuda else x.cpu()).detach().contiguous()


@torch.library.custom_op("ssnet_torch::outer_max", mutates_args=())
def outer_max(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each ``i <= j``, the largest ``x[b, n, i] * x[b, n, j]`` over N > 0 rows, and the first n that gives it."""
    rows = _reachable(x)
    best, winner = _allocate(rows)
    _loops(x).forward(rows, best, winner)
    return best.to(x.device), winner.to(x.device)


@torch.library.custom_op("ssnet_torch::outer_max_backward", mutates_args=())
def outer_max_backward(grad: Tensor, x: Tensor, winner: Tensor) -> Tensor:
    """The gradient of :func:`outer_max` with respect to x."""
    rows = _reachable(x)
    grad_x = torch.empty_like(rows)
    _loops(x).backward(_reachable(grad), rows, _reachable(winner), grad_x)
    return grad_x.to(x.device)


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _grad_winner: None) -> Tensor | None:
    return None if grad is None else outer_max_backward(grad, *ctx.saved_tensors)


outer_max.register_fake(_allocate)
outer_max_backward.register_fake(lambda grad, x, winner: x.new_empty(x.shape))
outer_max.register_autograd(_backward, setup_context=_save)
