"""Posteriors and sufficient statistics under a mixture of Gaussians with diagonal covariances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codes import Partitions, covered
from ssnet_torch.functional.masks import masked, nan_unless_finite
from ssnet_torch.functional.precision import full_precision, matmul
from ssnet_torch.kernels.mixture import sparse_statistics

NEGLIGIBLE = 1e-6
"""Priors and posteriors below this count as zero, as in VLFeat."""


def _linear_form(means: Tensor, variances: Tensor, priors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With ``y = x - center``, the joint log densities are ``cat([y, y * y]) @ weight.T + bias``."""
    if means.ndim != 2 or variances.shape != means.shape or priors.shape != means.shape[:1]:
        shapes = ", ".join(str(tuple(part.shape)) for part in (means, variances, priors))
        raise ValueError(f"Expected means and variances of shape (K, C) and priors of shape (K,), got {shapes}.")
    # Rounding costs most where a Gaussian is narrow, so the origin goes nearest to those.
    precisions = 1 / variances
    center = ((means * precisions).sum(0) / precisions.sum(0)).detach()
    means = means - center
    pull = means * precisions
    bias = priors.clamp(min=NEGLIGIBLE).log() - 0.5 * (means * pull + (2 * math.pi * variances).log()).sum(1)
    return center, torch.cat([pull, -0.5 * precisions], dim=1), bias.masked_fill(priors < NEGLIGIBLE, -torch.inf)


def _lift(x: Tensor, center: Tensor) -> Tensor:
    y = x - center
    return torch.cat([y, y * y], dim=-1)


@full_precision
def log_densities(x: Tensor, means: Tensor, variances: Tensor, priors: Tensor) -> Tensor:
    """``(..., K)``: the log of each component's prior times its density, at ``(..., C)`` rows."""
    center, weight, bias = _linear_form(means.to(x.dtype), variances.to(x.dtype), priors.to(x.dtype))
    return matmul(_lift(x, center), weight.T) + bias


def posteriors(densities: Tensor) -> Tensor:
    """``(..., K)`` membership probabilities, from the result of :func:`log_densities`."""
    return F.threshold(densities.softmax(-1), NEGLIGIBLE, 0.0)


@full_precision
def mixture_statistics(
    x: Tensor, means: Tensor, variances: Tensor, priors: Tensor, partitions: Partitions
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum ``(B, N, C)`` rows' posteriors and weighted residuals over regions, with partitions joined along R.

    Returns:
        ``(B, R, K)`` sums of posteriors; ``(B, R, 2, K, C)`` sums of posteriors times ``x - mean`` and times its
        square; and the ``(B,)`` log likelihoods of the rows that lie in some region.
    """
    means, variances, priors = means.to(x.dtype), variances.to(x.dtype), priors.to(x.dtype)
    center, weight, bias = _linear_form(means, variances, priors)
    differentiated = torch.is_grad_enabled() and any(part.requires_grad for part in (x, means, variances, priors))
    if x.is_cpu and x.dtype == torch.float32 and not differentiated and not torch.compiler.is_compiling():
        regions, total = [], 0
        for region, count in partitions:
            regions.append(torch.where(region < 0, region, region + total) if total else region)
            total += count
        counts, sums, likelihood = sparse_statistics(
            x, torch.stack(regions, dim=1), total, means, center, weight, bias, NEGLIGIBLE
        )
        sums[likelihood.isnan()] = torch.nan
        return counts, sums, likelihood

    mask = covered(partitions)
    x = masked(x, mask)
    lifted = _lift(x, center)
    densities = matmul(lifted, weight.T) + bias
    weights = posteriors(densities)
    lifted = torch.cat([lifted, 1 + nan_unless_finite(x)], dim=-1)
    members = [region == label for region, count in partitions for label in range(count)]
    moments = torch.stack([matmul(masked(weights, member).mT, lifted) for member in members], dim=1)
    first, second, mass = moments.split([x.shape[2], x.shape[2], 1], dim=-1)
    means = means - center
    residuals = first - mass * means
    sums = torch.stack([residuals, second - means * (first + residuals)], dim=2)
    return mass[..., 0], sums, torch.where(mask, densities.logsumexp(-1), 0).sum(1)
