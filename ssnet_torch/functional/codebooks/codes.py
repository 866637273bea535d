"""Pool over several partitions at once, and codes that are held as a few ``(index, value)`` pairs for each row."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.normalize import l1_normalize
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.regions.pooling import pool_regions, region_sizes

Partitions = Sequence[tuple[Tensor, int]]
"""Pairs of ``(B, N)`` int64 regions, with -1 for rows left out, and the number of regions."""

# Up to so many regions, one product is quicker than a pass over the rows for each partition.
_FEW_REGIONS = 64


def whole_images(x: Tensor, mask: Tensor | None) -> Partitions:
    """The partition of ``(B, N, C)`` rows that has one region for each image."""
    return [(x.new_zeros(x.shape[:2], dtype=torch.int64) if mask is None else mask.long() - 1, 1)]


def covered(partitions: Partitions) -> Tensor:
    """``(B, N)`` bool: the rows that lie in some region."""
    return torch.stack([region >= 0 for region, _ in partitions]).any(0)


def joined_sizes(partitions: Partitions) -> Tensor:
    """``(B, R)`` int64: the rows in each region, with partitions joined along R."""
    return torch.cat([region_sizes(region, count) for region, count in partitions], dim=1)


def memberships(partitions: Partitions, dtype: torch.dtype) -> Tensor:
    """``(B, R, N)``: one where a region holds a row and else zero, with partitions joined along R."""
    parts = [region[:, None] == torch.arange(count, device=region.device)[:, None] for region, count in partitions]
    return torch.cat(parts, dim=1).to(dtype)


def pool_partitions(x: Tensor, partitions: Partitions, reduce: Literal["sum", "mean", "max"]) -> Tensor:
    """``(B, R, C)``: :func:`pool_regions` of ``(B, N, C)`` rows, with partitions joined along R."""
    if reduce == "max" or len(partitions) == 1 or sum(count for _, count in partitions) > _FEW_REGIONS:
        return torch.cat([pool_regions(x, region, count, reduce=reduce) for region, count in partitions], dim=1)
    sums = matmul(memberships(partitions, x.dtype), masked(x, covered(partitions)))
    return sums / joined_sizes(partitions).clamp(min=1)[..., None] if reduce == "mean" else sums


def expand_codes(index: Tensor, values: Tensor, num_codewords: int, mask: Tensor | None = None) -> Tensor:
    """Dense ``(B, N, K)`` codes from ``(B, N, T)`` pairs."""
    values = masked(values, mask)
    return nan_unless_finite(values).expand(-1, -1, num_codewords).scatter_add(2, index, values)


def pool_codes(index: Tensor, values: Tensor, num_codewords: int, partitions: Partitions, reduce: str) -> Tensor:
    """``(B, R, K)`` means or maxima of the codes that ``(B, N, T)`` pairs stand for, without expanding them."""
    values = masked(values, covered(partitions)).flatten(1)
    pooled = []
    for region, count in partitions:
        # The rows left out fall in an extra region at the front.
        slots = ((region[..., None] + 1) * num_codewords + index).flatten(1)
        shape = (count + 1, num_codewords)
        zeros = values.new_zeros(values.shape[0], shape[0] * shape[1])
        sizes = F.pad(region_sizes(region, count), (1, 0))[..., None]
        if reduce == "mean":
            sums = pool_regions(values[..., None], slots, zeros.shape[1])[..., 0]
            result = sums.unflatten(1, shape) / sizes.clamp(min=1)
        else:
            # Zero values are padding. A row that does not use a codeword has a zero there, which is counted after.
            used = values != 0
            result = zeros.scatter_reduce(1, slots, torch.where(used, values, -torch.inf), "amax", include_self=False)
            users = zeros.scatter_add(1, slots, used.to(values.dtype)).unflatten(1, shape)
            result = result.unflatten(1, shape)
            result = torch.where(users < sizes, result.relu(), result)
        pooled.append(result[:, 1:])
    return torch.cat(pooled, dim=1) + nan_unless_finite(values)[..., None]


def mix_regions(pooled: Tensor, region: Tensor, weights: Tensor) -> Tensor:
    """The ``(B, 1, F)`` mean of ``(B, R, F)`` regions, each counting as the sum of its rows' ``(B, N)`` weights."""
    shares = l1_normalize(pool_regions(weights[..., None].to(pooled.dtype), region, pooled.shape[1])[..., 0])
    return (shares[..., None] * pooled).sum(1, keepdim=True)
