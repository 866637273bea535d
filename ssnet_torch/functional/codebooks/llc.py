"""Locality-constrained linear coding (Wang et al., 2010), in its approximate form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.assignment import nearest_codewords
from ssnet_torch.functional.codebooks.codes import expand_codes
from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import safe_rsqrt
from ssnet_torch.functional.core.precision import full_precision, widest
from ssnet_torch.functional.core.products import matmul


def llc(x: Tensor, codebook: Tensor, mask: Tensor | None = None, *, neighbors: int = 5, ridge: float = 1e-4) -> Tensor:
    """``(B, N, K)`` weights, summing to one, with which each row's nearest codewords rebuild it best.

    Args:
        x: ``(B, N, C)``.
        codebook: ``(K, C)``.
        mask: ``(B, N)`` bool; the other rows give zeros.
        neighbors: How many codewords a row uses.
        ridge: The penalty on the weights, relative to the summed squared distances to those codewords.

    Example:
        >>> llc(torch.tensor([[[1.0]]]), torch.tensor([[0.0], [4.0], [9.0]]), neighbors=2).round(decimals=2)
        tensor([[[0.7500, 0.2500, 0.0000]]])
    """
    check_rows(x, codebook.shape[-1], mask)
    return expand_codes(*llc_pairs(masked(x, mask), codebook, neighbors, ridge), len(codebook), mask)


@full_precision
def llc_pairs(x: Tensor, codebook: Tensor, neighbors: int, ridge: float) -> tuple[Tensor, Tensor]:
    """:func:`llc` as ``(B, N, neighbors)`` indices and values."""
    if ridge <= 0:
        raise ValueError(f"ridge must be positive, got {ridge}.")
    index = nearest_codewords(x, codebook, neighbors)
    offsets = x[:, :, None] + F.embedding(index, -codebook.to(x.dtype))
    products = matmul(offsets, offsets.mT)
    trace = products.diagonal(dim1=2, dim2=3).sum(2)[..., None, None]
    system = products * safe_rsqrt(trace).square() + ridge * torch.eye(neighbors, dtype=x.dtype, device=x.device)
    # Compiled under autocast, a float32 solve would get a half-precision backward.
    system = widest(system)
    weights = torch.linalg.solve_ex(system, torch.ones_like(system[..., :1])).result[..., 0].to(x.dtype)
    return index, weights / weights.sum(2, keepdim=True) + nan_unless_finite(x)
