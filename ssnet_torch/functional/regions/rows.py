"""The rows that go into SSNet's second-order matrix, and their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.normalize import safe_sqrt
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.pooling import region_sizes

_MAX_SCALES = 8


def scale_areas(features: LocalFeatures) -> Tensor | float:
    """``(B, N)`` weights under which every scale counts the same, however many features it has."""
    if features.scale is None:
        return 1.0
    scale = features.scale.clamp(max=_MAX_SCALES - 1)
    sizes = region_sizes(features.replace(scale=scale).by_scale(), _MAX_SCALES).gather(1, scale)
    return 1 / sizes.clamp(min=1).to(widen(features.xy).dtype)


def with_places(rows: Tensor, xy: Tensor, weight: float) -> Tensor:
    """Append to ``(B, N, C)`` rows their centred positions, and a constant that lets the matrix hold their mean too.

    Rows with no content stay empty.
    """
    place = F.pad(2 * xy - 1, (0, 1), value=0.5) * (rows.detach().norm(dim=2, keepdim=True) != 0)
    return torch.cat([rows, weight * place.to(rows.dtype)], dim=2)


def weigh_outer_products(rows: Tensor, shares: Tensor) -> Tensor:
    """Scale ``(B, N, C)`` rows so that their outer products have these ``(B, N, 1)`` weights, which may be zero."""
    return (safe_sqrt(shares) if shares.requires_grad else shares.sqrt()) * rows


def grid_blocks(mask: Tensor, side: int) -> Tensor:
    """The ``(B, R, n)`` cells of each block, counted from the corner of the box around the ``(B, H, W)`` mask."""
    _, height, width = mask.shape
    y, x = (
        used.int().argmax(1)[:, None, None] + torch.arange(-(-size // side) * side, device=mask.device).view(-1, side)
        for used, size in ((mask.any(2), height), (mask.any(1), width))
    )
    y, x = y[:, :, None, :, None], x[:, None, :, None, :]
    return torch.where((y < height) & (x < width), y * width + x, -1).flatten(3).flatten(1, 2)
