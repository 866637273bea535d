"""Products that give symmetric matrices, whose backward passes need half the usual work."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.products import product_for
from ssnet_torch.kernels.product import product

# A wide product is formed this many rows at a time, which skips most of the lower triangle and its memory.
_STRIP = 256


def _upper_index(height: int, width: int, device: torch.device) -> Tensor:
    rows, columns = torch.triu_indices(height, width, device=device)
    return rows * width + columns


def upper(a: Tensor) -> Tensor:
    """The upper triangles of ``(B, C, C)`` matrices, row by row (SSNet Eq. 31): ``(B, C * (C + 1) / 2)``."""
    return a.flatten(1).gather(1, _upper_index(a.shape[1], a.shape[2], a.device).expand(a.shape[0], -1))


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return product(x.mT, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return product_for(x, x, grad + grad.mT)


def gram(x: Tensor) -> Tensor:
    """``X.T @ X`` for ``(B, N, C)``: ``(B, C, C)``."""
    return _Gram.apply(x)


class _UpperCongruence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, middle: Tensor) -> Tensor:
        ctx.save_for_backward(x, middle)
        mixed = product(middle, x.to(middle.dtype)).to(x.dtype)
        tops = range(0, x.shape[2], _STRIP)
        strips = [upper(product(x[..., top : top + _STRIP].mT, mixed[..., top:])) for top in tops]
        return torch.cat(strips, 1) if len(strips) > 1 else strips[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, middle = ctx.saved_tensors
        # X (U + U.T), where U is the gradient laid out as an upper triangular matrix.
        pulled = x.new_zeros(x.shape)
        for top in range(0, x.shape[2], _STRIP):
            width = x.shape[2] - top
            height = min(_STRIP, width)
            index = _upper_index(height, width, x.device).expand(x.shape[0], -1)
            part, grad = grad[:, : index.shape[1]], grad[:, index.shape[1] :]
            strip = x.new_zeros(x.shape[0], height * width).scatter_(1, index, part).unflatten(1, (height, width))
            pulled[..., top:] += product(x[..., top : top + height], strip)
            pulled[..., top : top + height] += product(x[..., top:], strip.mT)
        pulled = pulled.to(middle.dtype)
        return product(middle, pulled).to(x.dtype), product(pulled, x.mT.to(middle.dtype)) / 2


def upper_congruence(x: Tensor, middle: Tensor) -> Tensor:
    """Upper of ``X.T @ M @ X``, for ``(B, N, C)`` X and symmetric ``(B, N, N)`` M, which may be of a wider dtype."""
    return _UpperCongruence.apply(x, middle)
