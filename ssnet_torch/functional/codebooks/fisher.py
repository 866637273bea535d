"""Fisher vectors: the gradient of a mixture's log likelihood with respect to its means and deviations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.codes import Partitions, joined_sizes, whole_images
from ssnet_torch.functional.codebooks.mixture import NEGLIGIBLE
from ssnet_torch.functional.codebooks.statistics import mixture_statistics
from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.precision import full_precision


def fisher_vector(x: Tensor, means: Tensor, variances: Tensor, priors: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean Fisher code of each image's rows, equal to VLFeat's ``vl_fisher_encode`` with no flags.

    Args:
        x: ``(B, N, C)``.
        means: ``(K, C)``.
        variances: ``(K, C)``.
        priors: ``(K,)``.
        mask: ``(B, N)`` bool, True where a row counts.

    Returns:
        ``(B, 2 * K * C)``: the terms of all the means, then those of all the deviations.

    Example:
        >>> fisher_vector(torch.tensor([[[3.0]]]), torch.zeros(1, 1), torch.ones(1, 1), torch.ones(1))
        tensor([[3.0000, 5.6569]])
    """
    check_rows(x, means.shape[-1], mask)
    return region_fisher_vectors(x, means, variances, priors, whole_images(x, mask))[:, 0]


@full_precision
def region_fisher_vectors(
    x: Tensor, means: Tensor, variances: Tensor, priors: Tensor, partitions: Partitions, weights: Tensor | None = None
) -> Tensor:
    """``(B, R, 2 * K * C)``: :func:`fisher_vector` of each region, with partitions joined along R.

    ``(B, N, 1)`` weights multiply the rows' codes.
    """
    counts, sums, _ = mixture_statistics(x, means, variances, priors, partitions, weights)
    variances, priors = variances.to(x.dtype), priors.to(x.dtype)
    scale = priors.clamp(min=NEGLIGIBLE).rsqrt() / joined_sizes(partitions).clamp(min=1)[..., None]
    first = sums[:, :, 0] * variances.rsqrt()
    second = (sums[:, :, 1] / variances - counts[..., None]) * math.sqrt(0.5)
    return (torch.stack([first, second], dim=2) * scale[:, :, None, :, None]).flatten(2)


@full_precision
def fisher_terms(x: Tensor, index: Tensor, means: Tensor, variances: Tensor, priors: Tensor) -> Tensor:
    """``(..., 2, C)``: what rows add to the parts ``index`` of their codes, for each unit of posterior."""
    scale = priors.clamp(min=NEGLIGIBLE).rsqrt()[:, None]
    first = (x + F.embedding(index, -means)) * F.embedding(index, variances.rsqrt() * scale)
    offset, factor = (F.embedding(index, math.sqrt(0.5) * part) for part in (-scale, 1 / scale))
    second = torch.addcmul(offset, factor, first * first)
    return torch.stack([first, second], dim=-2)
