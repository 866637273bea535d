"""The spatial pyramid whose intersection is the deep spatial pyramid match kernel (DSPMK Eq. 1-3)."""

import torch
from torch import Tensor

from ssnet_torch.functional.features import LocalFeatures, flatten_maps
from ssnet_torch.functional.masks import masked
from ssnet_torch.functional.precision import matmul, widen


def spatial_pyramid(maps: Tensor, levels: int = 3, mask: Tensor | None = None) -> Tensor:
    """Sum maps over grids of 1, 2 x 2, 4 x 4, ... cells, scaled so that the intersection of two is DSPMK Eq. 3.

    Activations are clamped at zero, and a position that straddles cells is shared among them by area.

    Args:
        maps: ``(B, C, H, W)``.
        levels: How many grids.
        mask: ``(B, H, W)`` bool, False for padding. The grids cover the box around the rest.

    Returns:
        ``(B, cells * C)``, 21 cells for three levels: coarsest first, row by row, with each cell's channels together.
        A row sums to 1, or to 0 if its map has nothing positive.

    Example:
        >>> spatial_pyramid(torch.tensor([[[[1.0, 3.0]]]]), levels=2)
        tensor([[0.5000, 0.0625, 0.1875, 0.0625, 0.1875]])
    """
    return feature_pyramid(flatten_maps(maps, mask), levels)


def feature_pyramid(features: LocalFeatures, levels: int = 3) -> Tensor:
    """:func:`spatial_pyramid` of local features that tile their images, on grids that may differ between images.

    Several scales add up in one pyramid. For a pyramid of one of them, mask the others.

    Example:
        >>> feature_pyramid(flatten_maps(torch.rand(2, 8, 5, 7))).shape
        torch.Size([2, 168])
    """
    side = finest_side(levels)
    values = masked(widen(features.values), features.mask)
    xy = torch.where(features.mask[..., None], features.xy.to(values.dtype), 1)
    across, down = _shares(xy, _extent(xy, features.scale), side).unbind(2)
    area = (down[..., :, None] * across[..., None, :]).flatten(2)
    # Unlike a clamp, the product does not hide an activation of -inf.
    return stack_levels(matmul(area.mT, values * (values > 0)), levels)


def finest_side(levels: int) -> int:
    """How many cells the finest grid has along a side."""
    if levels < 1:
        raise ValueError(f"A pyramid needs at least one level, got levels={levels}.")
    return 2 ** (levels - 1)


def stack_levels(cells: Tensor, levels: int) -> Tensor:
    """The whole pyramid, from the ``(B, cells, C)`` non-negative sums of its finest grid."""
    total = cells.sum((1, 2), keepdim=True)
    # Every level has the same total, so this is Eq. 1 for all of them.
    grid = (cells / torch.where(total < 1e-20, 1, total)).unflatten(1, (finest_side(levels), -1))
    parts = []
    # Eq. 3, with its terms collected, halves the weight at each coarser level but the last.
    for depth in range(1, levels):
        parts.append(grid.flatten(1) / 2**depth)
        grid = grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).sum((2, 4))
    return torch.cat([grid.flatten(1) / 2 ** (levels - 1), *reversed(parts)], dim=1)


def _extent(xy: Tensor, scale: Tensor | None) -> Tensor:
    """Each feature's width and height: twice the gap between the image's edge and the first centre of its scale."""
    if scale is None:
        return 2 * xy.amin(1, keepdim=True)
    index = scale[..., None].expand_as(xy)
    return 2 * torch.ones_like(xy).scatter_reduce(1, index, xy, "amin").gather(1, index)


def _shares(centre: Tensor, extent: Tensor, side: int) -> Tensor:
    """How much of each interval lies in each of ``side`` even parts of [0, 1], along a new last axis."""
    edges = torch.arange(side + 1, dtype=centre.dtype, device=centre.device) / side
    before = ((edges - centre[..., None]) / extent[..., None].clamp(min=1e-6) + 0.5).clamp(0, 1)
    return before[..., 1:] - before[..., :-1]
