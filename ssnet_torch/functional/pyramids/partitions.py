"""Partitions of local features by position, dominant angle and colour, for pyramids over each.

Each function returns ``(B, N)`` int64 regions, -1 where a feature is masked.
"""

import math

import torch
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.pooling import quantize


def spatial_partition(features: LocalFeatures, side: int) -> Tensor:
    """``(B, N)``: the cell of a ``side`` x ``side`` grid, counted row by row, that holds each feature's centre.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> spatial_partition(flatten_maps(torch.ones(1, 8, 2, 4)), 2)
        tensor([[0, 0, 1, 1, 2, 2, 3, 3]])
    """
    x, y = quantize(widen(features.xy), side).unbind(-1)
    return torch.where(features.mask, y * side + x, -1)


def angle_partition(features: LocalFeatures, bins: int) -> Tensor:
    """``(B, N)``: the nearest of ``bins`` even directions to each dominant angle.

    Bin 0 is centred on angle 0, so that upright and level edges, the commonest, do not fall on borders.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> angle_partition(flatten_maps(torch.ones(1, 8, 1, 3)).replace(angle=torch.tensor([[0.1, 1.6, 6.2]])), 4)
        tensor([[0, 1, 0]])
    """
    if features.angle is None:
        raise ValueError("An angle pyramid needs features with `angle`: extract them with dominant angles.")
    turns = widen(features.angle) / (2 * math.pi) + 0.5 / bins
    return torch.where(features.mask, quantize(turns % 1, bins), -1)


def color_partitions(features: LocalFeatures, bins: int) -> tuple[Tensor, Tensor]:
    """Two ``(B, N)`` partitions into ``bins`` even steps: from green to red, and from blue to yellow.

    With an odd number of bins, all greys lie in the middle of one.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> red_and_grey = torch.tensor([[[1.0, 0.0, 0.0], [0.5, 0.5, 0.5]]])
        >>> color_partitions(flatten_maps(torch.ones(1, 8, 1, 2)).replace(color=red_and_grey), 3)
        (tensor([[2, 1]]), tensor([[2, 1]]))
    """
    if features.color is None:
        raise ValueError("A colour pyramid needs features with `color`: extract them with their mean colours.")
    steps = quantize((opponent_colors(features.color) + 1) / 2, bins)
    redness, yellowness = torch.where(features.mask[..., None], steps, -1).unbind(-1)
    return redness, yellowness


def opponent_colors(rgb: Tensor) -> Tensor:
    """The ``(..., 2)`` redness and yellowness, in [-1, 1], of ``(..., 3)`` colours."""
    red, green, blue = widen(rgb).unbind(-1)
    return torch.stack([red - green, (red + green) / 2 - blue], dim=-1)


def step_partition(position: Tensor, mask: Tensor, steps: int) -> Tensor:
    """``(B, N)``: which of so many even steps of [0, 1] holds each of the ``(B, N)`` positions."""
    return torch.where(mask, quantize(position, steps), -1)
