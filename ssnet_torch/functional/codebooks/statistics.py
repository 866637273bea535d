"""A Gaussian mixture's sufficient statistics in each region, which Fisher vectors, soft VLAD and EM are made from."""

import torch
from torch import Tensor

from ssnet_torch.functional.codebooks.codes import Partitions, covered, memberships
from ssnet_torch.functional.codebooks.mixture import NEGLIGIBLE, lift, linear_form, posteriors
from ssnet_torch.functional.core.masks import eager_on_cpu
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.kernels.mixture.op import sparse_statistics


@full_precision
def mixture_statistics(
    x: Tensor, means: Tensor, variances: Tensor, priors: Tensor, partitions: Partitions, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum ``(B, N, C)`` rows' posteriors and weighted residuals over regions, with partitions joined along R.

    ``(B, N, 1)`` weights say how much each row counts in those sums.

    Returns:
        ``(B, R, K)`` sums of posteriors; ``(B, R, 2, K, C)`` sums of posteriors times ``x - mean`` and times its
        square; and, with no gradient, the ``(B,)`` log likelihoods of the rows that lie in some region.
    """
    means = means.to(x.dtype)
    center, weight = linear_form(means, variances.to(x.dtype), priors.to(x.dtype))
    if weights is None and suits_sparse_kernel(x, means, weight):
        return _sparse(x, means, weight, center, partitions)
    return _dense(x, means, weight, center, partitions, weights)


def suits_sparse_kernel(x: Tensor, *model: Tensor) -> bool:
    """Whether :func:`mixture_statistics` will sum over only the components that matter to each row."""
    wants_gradient = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *model))
    return x.dtype == torch.float32 and eager_on_cpu(x) and not wants_gradient


def region_moments(shares: Tensor, lifted: Tensor, partitions: Partitions) -> Tensor:
    """``(B, R, K, W)`` sums of ``(B, N, K)`` shares times ``(B, N, W)`` rows, which are zero outside all regions."""
    if len(partitions) == 1 and partitions[0][1] == 1:
        return matmul(shares.mT, lifted)[:, None]
    # A product, unlike a selection, carries one row's NaN to all of the image's regions.
    members = memberships(partitions, shares.dtype)[..., None].unbind(1)
    return torch.stack([matmul((shares * member).mT, lifted) for member in members], dim=1)


def _dense(
    x: Tensor, means: Tensor, weight: Tensor, center: Tensor, partitions: Partitions, row_weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    mask = covered(partitions)
    lifted = lift(x, center, mask)
    densities = matmul(lifted, weight.T)
    shares = posteriors(densities)
    counted = shares if row_weights is None else shares * row_weights
    first, second, mass = region_moments(counted, lifted, partitions).split([x.shape[2], x.shape[2], 1], dim=-1)
    means = means - center
    residuals = first - mass * means
    sums = torch.stack([residuals, second - means * (first + residuals)], dim=2)
    # Any component's log density less its log posterior is the row's, so no exponential is taken twice.
    likelihood = densities.detach().amax(-1) - shares.detach().amax(-1).log()
    return mass[..., 0], sums, torch.where(mask, likelihood, 0).sum(1)


def _sparse(
    x: Tensor, means: Tensor, weight: Tensor, center: Tensor, partitions: Partitions
) -> tuple[Tensor, Tensor, Tensor]:
    labels, total = [], 0
    for region, count in partitions:
        labels.append(torch.where(region < 0, region, region + total))
        total += count
    return sparse_statistics(x, torch.stack(labels, dim=1), total, means, center, weight, NEGLIGIBLE)
