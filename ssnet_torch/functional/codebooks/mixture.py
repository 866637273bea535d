"""Densities and posteriors under a mixture of Gaussians with diagonal covariances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul

NEGLIGIBLE = 1e-6
"""Priors and posteriors below this count as zero, as in VLFeat."""


# The score of a component that is ignored. Minus infinity would give NaN in a product with zero.
_NEVER = -1e30


def linear_form(means: Tensor, variances: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
    """With ``y = x - center``, the joint log densities are ``cat([y, y * y, 1]) @ weight.T``."""
    if means.ndim != 2 or variances.shape != means.shape or priors.shape != means.shape[:1]:
        shapes = ", ".join(str(tuple(part.shape)) for part in (means, variances, priors))
        raise ValueError(f"Expected means and variances of shape (K, C) and priors of shape (K,), got {shapes}.")
    # Rounding costs most where a Gaussian is narrow, so the origin goes nearest to those.
    precisions = 1 / variances
    center = ((means * precisions).sum(0) / precisions.sum(0)).detach()
    means = means - center
    pull = means * precisions
    bias = priors.clamp(min=NEGLIGIBLE).log() - 0.5 * (means * pull + (2 * math.pi * variances).log()).sum(1)
    return center, torch.cat([pull, -0.5 * precisions, bias.masked_fill(priors < NEGLIGIBLE, _NEVER)[:, None]], dim=1)


def lift(x: Tensor, center: Tensor, mask: Tensor | None = None, *, squares: bool = True) -> Tensor:
    """``cat([y, y * y, 1])`` or ``cat([y, 1])`` of ``y = x - center``, and zeros outside the mask.

    With the column of ones, a product also adds a bias or sums the weights, which spares a pass over N x K.
    """
    y = masked(x - center, mask)
    ones = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x.dtype)
    return torch.cat([y, y * y, ones] if squares else [y, ones], dim=-1)


@full_precision
def log_densities(x: Tensor, means: Tensor, variances: Tensor, priors: Tensor) -> Tensor:
    """``(..., K)``: the log of each component's prior times its density, at ``(..., C)`` rows."""
    center, weight = linear_form(means.to(x.dtype), variances.to(x.dtype), priors.to(x.dtype))
    return matmul(lift(x, center), weight.T)


def posteriors(densities: Tensor) -> Tensor:
    """``(..., K)`` membership probabilities, from the result of :func:`log_densities`."""
    # Scores far below the best would give subnormal shares and gradients, which slow products down.
    shares = F.threshold(densities - densities.detach().amax(-1, keepdim=True), -40.0, _NEVER).softmax(-1)
    return F.threshold(shares, NEGLIGIBLE, 0.0)
