"""What the encoders share: their checks, and codes that are held as a few ``(index, value)`` pairs for each row."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.regions import region_sizes

Partitions = Sequence[tuple[Tensor, int]]
"""Pairs of ``(B, N)`` int64 regions, with -1 for rows left out, and the number of regions."""


def check_rows(x: Tensor, width: int, mask: Tensor | None = None) -> None:
    """Raise unless ``x`` is ``(B, N, width)`` floats and ``mask`` is ``(B, N)`` bool."""
    if x.ndim != 3 or x.shape[2] != width or not x.is_floating_point():
        raise ValueError(f"Expected float features of shape (B, N, {width}), got {x.dtype} {tuple(x.shape)}.")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:2]):
        raise ValueError(f"Expected a bool mask of shape {tuple(x.shape[:2])}, got {mask.dtype} {tuple(mask.shape)}.")


def masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    """``(B, N, C)`` rows, with zeros outside the mask."""
    return rows if mask is None else torch.where(mask[..., None], rows, 0)


def nan_unless_finite(rows: Tensor) -> Tensor:
    """``(..., 1)``: zero for finite rows and NaN for the others, to add where choosing codewords would hide NaN."""
    total = rows.detach().sum(-1, keepdim=True)
    # Inductor would fold a product with zero away.
    return torch.where(total.isfinite(), torch.zeros_like(total), torch.nan)


def whole_images(x: Tensor, mask: Tensor | None) -> Partitions:
    """The partition of ``(B, N, C)`` rows that has one region for each image."""
    return [(x.new_zeros(x.shape[:2], dtype=torch.int64) if mask is None else mask.long() - 1, 1)]


def covered(partitions: Partitions) -> Tensor:
    """``(B, N)`` bool: the rows that lie in some region."""
    return torch.stack([region >= 0 for region, _ in partitions]).any(0)


def joined_sizes(partitions: Partitions) -> Tensor:
    """``(B, R)`` int64: the rows in each region, with partitions joined along R."""
    return torch.cat([region_sizes(region, count) for region, count in partitions], dim=1)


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
            result = zeros.scatter_add(1, slots, values).unflatten(1, shape) / sizes.clamp(min=1)
        else:
            # Zero values are padding. A row that does not use a codeword has a zero there, which is counted after.
            used = values != 0
            result = zeros.scatter_reduce(1, slots, torch.where(used, values, -torch.inf), "amax", include_self=False)
            users = zeros.scatter_add(1, slots, used.to(values.dtype)).unflatten(1, shape)
            result = result.unflatten(1, shape)
            result = torch.where(users < sizes, result.relu(), result)
        pooled.append(result[:, 1:])
    return torch.cat(pooled, dim=1) + nan_unless_finite(values)[..., None]
