"""Vectors of locally aggregated descriptors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import nearest_codewords, soft_form
from ssnet_torch.functional.codebooks.codes import Partitions, covered, pool_partitions, whole_images
from ssnet_torch.functional.codebooks.mixture import lift, posteriors
from ssnet_torch.functional.codebooks.statistics import mixture_statistics, region_moments, suits_sparse_kernel
from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.core.products import matmul


def vlad(x: Tensor, codebook: Tensor, mask: Tensor | None = None, *, sigma: float | Tensor | None = None) -> Tensor:
    """Sum the residuals of the rows that are assigned to each codeword.

    This is VLFeat's ``vl_vlad_encode`` before its last step, which scales to unit length.

    Args:
        x: ``(B, N, C)``.
        codebook: ``(K, C)``.
        mask: ``(B, N)`` bool, True where a row counts.
        sigma: Assign softly, as :func:`soft_assign` does, instead of to the nearest codeword.

    Returns:
        ``(B, K * C)``.

    Example:
        >>> vlad(torch.tensor([[[1.0], [2.0], [9.0]]]), torch.tensor([[0.0], [10.0]]))
        tensor([[ 3., -1.]])
    """
    check_rows(x, codebook.shape[-1], mask)
    return region_vlads(x, codebook, whole_images(x, mask), sigma)[:, 0]


@full_precision
def soft_shares(x: Tensor, codebook: Tensor, sigma: float | Tensor) -> Tensor:
    """``(B, N, K)``: :func:`soft_assign`, with the shares that soft VLAD neglects at zero."""
    center, weight = soft_form(codebook.to(x.dtype), sigma)
    return posteriors(matmul(lift(x, center, squares=False), weight.T))


def _soft_vlads(x: Tensor, codebook: Tensor, partitions: Partitions, sigma: float | Tensor) -> Tensor:
    if suits_sparse_kernel(x, codebook):
        ones = torch.ones_like(codebook)
        mixture = codebook, ones * sigma**2, ones[:, 0] / len(codebook)
        return mixture_statistics(x, *mixture, partitions)[1][:, :, 0].flatten(2)
    center, weight = soft_form(codebook, sigma)
    lifted = lift(x, center, covered(partitions), squares=False)
    moments = region_moments(posteriors(matmul(lifted, weight.T)), lifted, partitions)
    return (moments[..., :-1] - moments[..., -1:] * (codebook - center)).flatten(2)


@full_precision
def region_vlads(x: Tensor, codebook: Tensor, partitions: Partitions, sigma: float | Tensor | None = None) -> Tensor:
    """``(B, R, K * C)``: :func:`vlad` of each region, with partitions joined along R."""
    codebook = codebook.to(x.dtype)
    if sigma is not None:
        return _soft_vlads(x, codebook, partitions, sigma)
    x = masked(x, covered(partitions))
    index = nearest_codewords(x, codebook)[..., 0]
    residuals, size = x + F.embedding(index, -codebook), len(codebook)
    slots = [(torch.where(region < 0, -1, region * size + index), count * size) for region, count in partitions]
    sums = pool_partitions(residuals, slots, "sum").flatten(1)
    return (sums + nan_unless_finite(sums)).unflatten(1, (-1, codebook.numel()))


@full_precision
def projected_vlad(
    x: Tensor,
    projection: Tensor,
    origin: Tensor,
    codebook: Tensor,
    sigma: float | Tensor,
    mask: Tensor | None,
    weights: Tensor | None = None,
) -> Tensor:
    """``(B, K * D)`` soft :func:`vlad` of ``(x - origin) @ projection.T``, for a ``(D, C)`` projection.

    Scores and sums are linear in the ``(B, N, C)`` rows, so K codewords and K sums are projected in place of the N
    rows. Those outside the mask must be finite. ``(B, N, 1)`` weights, which are zero there, multiply the rows' codes.
    """
    projection = projection.to(x.dtype)
    codebook = codebook.to(x.dtype) + matmul(origin[None].to(x.dtype), projection.T)
    center, weight = soft_form(codebook, sigma)
    bias = weight[:, -1] - (weight[:, :-1] * center).sum(1)
    # As a batch of products, this reads the rows in whatever layout they have.
    scores = matmul(x, matmul(weight[:, :-1], projection).T.expand(x.shape[0], -1, -1), bias)
    shares = masked(posteriors(scores), mask) if weights is None else posteriors(scores) * weights
    return (matmul(matmul(shares.mT, x), projection.T) - shares.sum(1)[..., None] * codebook).flatten(1)
