"""A backbone's own saliency, on one grid with the maps of its layers."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps


def salient_maps(maps: Sequence[Tensor], attention: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """The ``(B, C, H, W)`` maps on the grid of the second last, and the ``(B, 1, H, W)`` saliency, whose peak is 1.

    The saliency is a transformer's attention from the class token, or else each cell's squared length in the last map.
    """
    saliency = maps[-1].square().mean(1, keepdim=True) if attention is None else attention
    saliency = saliency + 1e-20  # In an empty map, all cells count alike.
    grid = maps[-2:][0].shape[2:]
    return [_resample(map_, grid) for map_ in maps], _resample(saliency / saliency.amax((2, 3), keepdim=True), grid)


def salient_layers(maps: Sequence[Tensor], saliency: Tensor, tokens: Sequence[Tensor]) -> list[LocalFeatures]:
    """Each of the maps on one grid as local features, with the saliency and, if there are any, its class token."""
    cells = flatten_maps(saliency)
    cells = cells.replace(weight=cells.values[..., 0])
    layers = [cells.replace(values=map_.flatten(2).mT) for map_ in maps]
    return [layer.replace(token=token[:, None]) for layer, token in zip(layers, tokens, strict=False)] or layers


def _resample(maps: Tensor, grid: Sequence[int]) -> Tensor:
    if maps.shape[2:] == grid:
        return maps
    return F.interpolate(maps, tuple(grid), mode="area" if maps.shape[2] > grid[0] else "bilinear")
