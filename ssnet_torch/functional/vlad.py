"""Vectors of locally aggregated descriptors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.assignment import nearest_codewords
from ssnet_torch.functional.checks import check_rows
from ssnet_torch.functional.codes import Partitions, covered, whole_images
from ssnet_torch.functional.masks import masked, nan_unless_finite
from ssnet_torch.functional.mixture import mixture_statistics
from ssnet_torch.functional.precision import full_precision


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
def as_mixture(codebook: Tensor, sigma: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The means, variances and priors of the mixture whose posteriors are the soft assignments."""
    ones = torch.ones_like(codebook)
    return codebook, ones * sigma**2, ones[:, 0] / len(codebook)


@full_precision
def region_vlads(x: Tensor, codebook: Tensor, partitions: Partitions, sigma: float | Tensor | None = None) -> Tensor:
    """``(B, R, K * C)``: :func:`vlad` of each region, with partitions joined along R."""
    codebook = codebook.to(x.dtype)
    if sigma is not None:
        return mixture_statistics(x, *as_mixture(codebook, sigma), partitions)[1][:, :, 0].flatten(2)
    x = masked(x, covered(partitions))
    index = nearest_codewords(x, codebook)[..., 0]
    residuals = x - F.embedding(index, codebook)
    batch, (size, width) = x.shape[0], codebook.shape
    sums = []
    for region, count in partitions:
        # The rows left out fall in an extra region at the front.
        slots = ((region + 1) * size + index)[..., None].expand_as(x)
        total = x.new_zeros(batch, (count + 1) * size, width).scatter_add(1, slots, residuals)
        sums.append(total.view(batch, count + 1, size * width)[:, 1:])
    return torch.cat(sums, dim=1) + nan_unless_finite(x.flatten(1))[..., None]
