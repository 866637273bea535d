"""Power, L1 and L2 normalisation and standardisation, with gradients that are finite at zero."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.masks import count_rows
from ssnet_torch.functional.core.precision import full_precision

_MAX_SLOPE = 1e3


class _SignedPower(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, alpha: float) -> Tensor:
        return x.abs().pow(alpha) * x.sign()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.alpha = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,), alpha = ctx.saved_tensors, ctx.alpha
        # The slope is past its cap here already. Stopping short of zero keeps the second derivative finite.
        least = max((alpha / _MAX_SLOPE) ** (1 / (1 - alpha)) / 2, torch.finfo(x.dtype).tiny ** 0.5)
        return grad * (alpha * x.abs().clamp(min=least).pow(alpha - 1)).clamp(max=_MAX_SLOPE), None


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


def safe_sqrt(x: Tensor) -> Tensor:
    """``sqrt(x)``, but zero with zero derivatives where :func:`safe_rsqrt` is."""
    return x * safe_rsqrt(x)


@full_precision
def l2_normalize(x: Tensor) -> Tensor:
    """Scale the last axis to unit length. A zero vector stays zero and gets a zero gradient.

    Example:
        >>> l2_normalize(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    return x * safe_rsqrt(x.square().sum(-1, keepdim=True))


def l1_normalize(x: Tensor) -> Tensor:
    """Scale the last axis so that its magnitudes sum to one. A zero vector stays zero."""
    total = x.abs().sum(-1, keepdim=True)
    return x / torch.where(total == 0, 1, total)


def intra_normalize(terms: Tensor, power: float) -> Tensor:
    """Divide each codeword's part of ``(..., orders, K, C)`` terms by a power of its length."""
    return terms * power_normalize(safe_rsqrt(terms.square().sum((-3, -1), keepdim=True)), power)


def standardize(x: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
    """Subtract the mean of all an image's ``(B, N, C)`` values, and divide by their root mean square.

    Dividing by the deviation instead would blow a constant map's rounding errors up. Rows outside the ``(B, N)`` mask
    must come in as zeros. They do not leave as zeros, so what follows must apply the mask. ``(B, N, 1)`` weights
    must have a mean of one inside it.
    """
    count = count_rows(x, mask) * x.shape[2]
    # Dividing by the peak keeps the squares in range. It cancels out, so it needs no gradient.
    y = x / x.detach().abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    weighted = y if weights is None else y * weights
    scale = safe_rsqrt((y * weighted).sum((1, 2), keepdim=True) / count)
    return (y - weighted.sum((1, 2), keepdim=True) / count) * scale
