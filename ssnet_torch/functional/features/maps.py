"""Make wider local features from a network's maps: across layers, and across neighbouring cells."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps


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
