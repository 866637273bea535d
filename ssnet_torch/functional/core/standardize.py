"""Bring each image's features to the scale that a random codebook expects."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.core.masks import count_rows
from ssnet_torch.functional.core.normalize import safe_rsqrt


def _total(x: Tensor) -> Tensor:
    return x.sum((1, 2), keepdim=True)


class _Standardize(torch.autograd.Function):
    """``x * factor - shift``. Those two are outputs as well, so that the backward can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        limits = torch.finfo(x.dtype)
        peak = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True)).clamp(min=limits.tiny)
        # Both passes fill one buffer twice, since on the CPU fresh memory costs more than the arithmetic.
        y = x / peak
        mean = _total(y) / count
        scale = safe_rsqrt(_total(y.square_()) / count)
        shift, factor = mean * scale, (scale / peak).clamp(max=limits.max)
        y = y.copy_(x).mul_(factor).sub_(shift).detach()  # Or torch 2.11 compiles its gradient to zero.
        ctx.save_for_backward(y, shift, factor, count)
        return y, shift, factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_shift: Tensor, grad_factor: Tensor) -> tuple[Tensor, None]:
        y, shift, factor, count = ctx.saved_tensors
        buffer = y * grad
        along = (_total(buffer) + grad_shift * shift + grad_factor * factor) / count
        level = (_total(grad) - grad_shift) / count + along * shift
        return buffer.copy_(grad).addcmul_(y, along, value=-1).sub_(level).mul_(factor), None


def standardize(x: Tensor, mask: Tensor | None) -> Tensor:
    """Subtract the mean of all an image's ``(B, N, C)`` values, and divide by their root mean square.

    Dividing by the deviation instead would blow a constant map's rounding errors up. Rows outside the ``(B, N)`` mask
    must come in as zeros. They do not leave as zeros, so what follows must apply the mask.
    """
    return _Standardize.apply(x, count_rows(x, mask) * x.shape[2])[0]
