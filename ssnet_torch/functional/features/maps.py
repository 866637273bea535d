"""Make wider local features from a map's cells: across layers, across neighbours, and with their coordinates."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.functional.core.precision import full_precision


def join_layers(maps: list[Tensor]) -> Tensor:
    """Several layers' ``(B, C, H, W)`` maps, each at unit mean square and on the last one's grid, joined along C."""
    if len(maps) == 1:
        return maps[0]
    grid = maps[-1].shape[2:]
    maps = [F.interpolate(map_, grid, mode="area" if map_.shape[2] >= grid[0] else "bilinear") for map_ in maps]
    return torch.cat([map_ * (map_.square().mean((1, 2, 3), keepdim=True) + 1e-12).rsqrt() for map_ in maps], dim=1)


def window_features(maps: Tensor, window: int) -> LocalFeatures:
    """Every whole block of cells as one feature, cell after cell, placed at the block's centre."""
    maps = F.pad(maps, (0, max(0, window - maps.shape[3]), 0, max(0, window - maps.shape[2])))
    blocks = maps.unfold(2, window, 1).unfold(3, window, 1).permute(0, 4, 5, 1, 2, 3).flatten(1, 3)
    features = flatten_maps(blocks)
    covered = features.xy.new_tensor([blocks.shape[3] / maps.shape[3], blocks.shape[2] / maps.shape[2]])
    return features.replace(xy=0.5 + (features.xy - 0.5) * covered)


@full_precision
def append_coordinates(x: Tensor, xy: Tensor, alpha: float, angle: Tensor | None = None) -> Tensor:
    """``[sqrt(1 - alpha) x, sqrt(alpha) xy]``, so that squared distances mix appearance and position by ``alpha``.

    This is Spatial Coordinate Coding (Koniusz and Mikolajczyk, 2011).

    Args:
        x: ``(B, N, C)``.
        xy: ``(B, N, 2)`` in [0, 1].
        alpha: The weight of the coordinates, in [0, 1].
        angle: ``(B, N)`` radians. They join ``xy`` as points on a circle whose diameter is the image's side.

    Example:
        >>> append_coordinates(torch.tensor([[[1.0]]]), torch.tensor([[[0.5, 1.0]]]), alpha=0.36)
        tensor([[[0.8000, 0.3000, 0.6000]]])
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be in [0, 1], got {alpha}.")
    if angle is not None:
        xy = torch.cat([xy, 0.5 * torch.stack([angle.cos(), angle.sin()], dim=-1)], dim=-1)
    factors = torch.cat([x.new_full(x.shape[-1:], math.sqrt(1 - alpha)), x.new_full(xy.shape[-1:], math.sqrt(alpha))])
    return torch.cat([x, xy.to(x.dtype)], dim=-1) * factors
