"""A Gaussian mixture's sufficient statistics in each region, which Fisher vectors, soft VLAD and EM are made from."""

from typing import Any

import torch
from torch import Tensor

from ssnet_torch.functional.codebooks.codes import Partitions, covered, memberships
from ssnet_torch.functional.codebooks.mixture import NEGLIGIBLE, lift, linear_form, posteriors
from ssnet_torch.functional.core.masks import eager_on_cpu
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.kernels.mixture import sparse_statistics, sparse_statistics_backward


@full_precision
def mixture_statistics(
    x: Tensor, means: Tensor, variances: Tensor, priors: Tensor, partitions: Partitions
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum ``(B, N, C)`` rows' posteriors and weighted residuals over regions, with partitions joined along R.

    Returns:
        ``(B, R, K)`` sums of posteriors; ``(B, R, 2, K, C)`` sums of posteriors times ``x - mean`` and times its
        square; and, with no gradient, the ``(B,)`` log likelihoods of the rows that lie in some region.
    """
    means = means.to(x.dtype)
    center, weight = linear_form(means, variances.to(x.dtype), priors.to(x.dtype))
    return (_Sparse.apply if suits_sparse_kernel(x) else _dense)(x, means, weight, center, partitions)


def suits_sparse_kernel(x: Tensor) -> bool:
    """Whether :func:`mixture_statistics` will sum over only the components that matter to each row."""
    return x.dtype == torch.float32 and eager_on_cpu(x)


def region_moments(shares: Tensor, lifted: Tensor, partitions: Partitions) -> Tensor:
    """``(B, R, K, W)`` sums of ``(B, N, K)`` shares times ``(B, N, W)`` rows, which are zero outside all regions."""
    if len(partitions) == 1 and partitions[0][1] == 1:
        return matmul(shares.mT, lifted)[:, None]
    # A product, unlike a selection, carries one row's NaN to all of the image's regions.
    members = memberships(partitions, shares.dtype)[..., None].unbind(1)
    return torch.stack([matmul((shares * member).mT, lifted) for member in members], dim=1)


def _dense(
    x: Tensor, means: Tensor, weight: Tensor, center: Tensor, partitions: Partitions
) -> tuple[Tensor, Tensor, Tensor]:
    mask = covered(partitions)
    lifted = lift(x, center, mask)
    densities = matmul(lifted, weight.T)
    shares = posteriors(densities)
    first, second, mass = region_moments(shares, lifted, partitions).split([x.shape[2], x.shape[2], 1], dim=-1)
    means = means - center
    residuals = first - mass * means
    sums = torch.stack([residuals, second - means * (first + residuals)], dim=2)
    # Any component's log density less its log posterior is the row's, so no exponential is taken twice.
    likelihood = densities.detach().amax(-1) - shares.detach().amax(-1).log()
    return mass[..., 0], sums, torch.where(mask, likelihood, 0).sum(1)


class _Sparse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, means: Tensor, weight: Tensor, center: Tensor, partitions: Partitions) -> Any:
        labels, total = [], 0
        for region, count in partitions:
            labels.append(torch.where(region < 0, region, region + total) if total else region)
            total += count
        regions = torch.stack(labels, dim=1)
        counts, sums, likelihood = sparse_statistics(x, regions, total, means, center, weight, NEGLIGIBLE)
        ctx.save_for_backward(x, means, weight, center, regions, counts, sums)
        ctx.mark_non_differentiable(likelihood)
        ctx.partitions = partitions
        return counts, sums, likelihood

    @staticmethod
    def backward(ctx: Any, grad_counts: Tensor, grad_sums: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, means, weight, center, regions, counts, sums = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative is wanted, which the loop cannot give. Copies keep the three gradients apart.
            inputs = [part.clone().requires_grad_() for part in (x, means, weight)]
            outputs = _dense(inputs[0], inputs[1], inputs[2], center, ctx.partitions)[:2]
            return *torch.autograd.grad(outputs, inputs, (grad_counts, grad_sums), create_graph=True), None, None
        grad_x, grad_weight = sparse_statistics_backward(
            grad_counts, grad_sums, x, regions, means, center, weight, NEGLIGIBLE
        )
        pull = torch.addcmul(counts[..., None] * grad_sums[:, :, 0], sums[:, :, 0], grad_sums[:, :, 1], value=2)
        return grad_x, -pull.sum((0, 1)), grad_weight, None, None
