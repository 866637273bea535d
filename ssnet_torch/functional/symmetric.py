"""Products that give symmetric matrices, whose backward passes need half the usual work."""

from typing import Any

import torch
from torch import Tensor


def symmetrize(a: Tensor) -> Tensor:
    """The symmetric part of ``(B, C, C)`` matrices."""
    if a.ndim != 3 or a.shape[1] != a.shape[2]:
        raise ValueError(f"Expected matrices of shape (B, C, C), got {tuple(a.shape)}.")
    return (a + a.mT) / 2


def upper(a: Tensor) -> Tensor:
    """The upper triangles of ``(B, C, C)`` matrices, row by row (SSNet Eq. 31): ``(B, C * (C + 1) / 2)``."""
    width = a.shape[1]
    rows, columns = torch.triu_indices(width, width, device=a.device)
    return a.flatten(1).gather(1, (rows * width + columns).expand(a.shape[0], -1))


def _plus_transpose(triangles: Tensor, width: int) -> Tensor:
    """``U + U.T`` for the upper triangular matrices U that :func:`upper` would turn into ``triangles``."""
    index = torch.arange(width, device=triangles.device)
    position = (index * (2 * width - index - 1) // 2)[:, None] + index
    position = torch.minimum(position, position.T)
    full = triangles.gather(1, position.flatten().expand(triangles.shape[0], -1)).unflatten(1, (width, width))
    full.diagonal(dim1=1, dim2=2).mul_(2)
    return full


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.mT @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            return x @ (grad + grad.mT)


def gram(x: Tensor) -> Tensor:
    """``X.T @ X`` for ``(B, N, C)``: ``(B, C, C)``."""
    return _Gram.apply(x)


class _UpperCongruence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, middle: Tensor) -> Tensor:
        ctx.save_for_backward(x, middle)
        return upper(x.mT @ (middle @ x.to(middle.dtype)).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, middle = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            pulled = (x @ _plus_transpose(grad, x.shape[2])).to(middle.dtype)
            return (middle @ pulled).to(x.dtype), pulled @ x.mT.to(middle.dtype) / 2


def upper_congruence(x: Tensor, middle: Tensor) -> Tensor:
    """Upper of ``X.T @ M @ X``, for ``(B, N, C)`` X and symmetric ``(B, N, N)`` M, which may be of a wider dtype."""
    return _UpperCongruence.apply(x, middle)
