"""Power and L2 normalisation, with gradients that are finite at zero."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision

_MAX_SLOPE = 1e3


class _SignedPower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.alpha = alpha
        # Compiled by torch 2.11, a function whose output comes straight from an in-place step gets a zero gradient.
        return x.abs().pow_(alpha).mul_(x.sign()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        slope = x.abs().pow_(ctx.alpha - 1).clamp(max=_MAX_SLOPE / ctx.alpha)
        return slope.mul_(ctx.alpha).mul_(grad), None


@full_precision
def power_normalize(x: Tensor, alpha: float = 0.5) -> Tensor:
    """Damp large entries: ``sign(x) * |x| ** alpha`` (SSNet Eq. 30).

    Values are exact. The slope is capped at 1000 near zero, where the exact one is infinite.

    Args:
        x: Any shape.
        alpha: The exponent, in (0, 1].

    Example:
        >>> power_normalize(torch.tensor([-4.0, 0.0, 9.0]))
        tensor([-2.,  0.,  3.])
    """
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be in (0, 1], got {alpha}.")
    return x if alpha == 1 else _SignedPower.apply(x, alpha)


def safe_rsqrt(x: Tensor) -> Tensor:
    """``1 / sqrt(x)``, but zero with a zero gradient where x is too small for that gradient to be finite.

    Infinity gives NaN, so that an overflow is not mistaken for an empty input.
    """
    return F.threshold(x.nan_to_num(torch.nan, torch.nan), torch.finfo(x.dtype).tiny ** 0.5, torch.inf).rsqrt()


class _SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(x)
        return (x * x).sum(axes, keepdim=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (2 * grad), None


def sum_of_squares(x: Tensor, *axes: int) -> Tensor:
    """The axes are kept. Its backward is one pass over x, where autograd's is three."""
    return _SumOfSquares.apply(x, axes)


class _UnitLength(torch.autograd.Function):
    """The scale is an output as well, so that the backward can itself be differentiated.

    The result is not saved, since a dropout after a pool may change it in place.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        scale = safe_rsqrt((x * x).sum(-1, keepdim=True))
        ctx.save_for_backward(x, scale)
        return x * scale, scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_scale: Tensor) -> Tensor:
        x, scale = ctx.saved_tensors
        along = ((grad * x).sum(-1, keepdim=True) + grad_scale) * scale * scale
        return torch.addcmul(grad, x, along, value=-1).mul_(scale)


@full_precision
def l2_normalize(x: Tensor) -> Tensor:
    """Scale the last axis to unit length. A zero vector stays zero and gets a zero gradient.

    Example:
        >>> l2_normalize(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    return _UnitLength.apply(x)[0]


def l1_normalize(x: Tensor) -> Tensor:
    """Scale the last axis so that its magnitudes sum to one. A zero vector stays zero."""
    total = x.abs().sum(-1, keepdim=True)
    return x / torch.where(total == 0, 1, total)


def intra_normalize(terms: Tensor, power: float) -> Tensor:
    """Divide each codeword's part of ``(..., orders, K, C)`` terms by a power of its length."""
    return terms * power_normalize(safe_rsqrt(sum_of_squares(terms, -3, -1)), power)
