"""The spatial pyramid whose intersection is the deep spatial pyramid match kernel (DSPMK Eq. 1-3)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, cell_centres, cell_rows
from ssnet_torch.functional.core.masks import masked, nan_unless_finite
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.core.products import matmul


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
    values, counted = cell_rows(widen(maps), mask)
    return _pyramid(values, cell_centres(maps, mask), counted, None, levels)


def feature_pyramid(features: LocalFeatures, levels: int = 3) -> Tensor:
    """:func:`spatial_pyramid` of local features that tile their images, on grids that may differ between images.

    Several scales add up in one pyramid. For a pyramid of one of them, mask the others.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> feature_pyramid(flatten_maps(torch.rand(2, 8, 5, 7))).shape
        torch.Size([2, 168])
    """
    values = masked(widen(features.values), features.mask)
    return _pyramid(values, features.xy.to(values.dtype), features.mask, features.scale, levels)


def _pyramid(values: Tensor, xy: Tensor, mask: Tensor | None, scale: Tensor | None, levels: int) -> Tensor:
    xy = xy if mask is None else torch.where(mask[..., None], xy, 1)
    across, down = _shares(xy, _extent(xy, scale), finest_side(levels)).unbind(2)
    area = (down[..., :, None] * across[..., None, :]).flatten(2)
    cells = matmul(area.mT, values.relu())
    # Every level has the same total, so this is Eq. 1 for all of them. The clamp hid any activation of -inf.
    total = cells.sum((1, 2), keepdim=True) + nan_unless_finite(values.detach().sum(1, keepdim=True))
    return stack_levels(cells / F.threshold(total, 1e-20, 1.0), levels)


def finest_side(levels: int) -> int:
    """How many cells the finest grid has along a side."""
    if levels < 1:
        raise ValueError(f"A pyramid needs at least one level, got levels={levels}.")
    return 2 ** (levels - 1)


def stack_levels(cells: Tensor, levels: int) -> Tensor:
    """The whole pyramid, from the ``(B, cells, C)`` shares of its finest grid."""
    grid, parts = cells.unflatten(1, (finest_side(levels), -1)), []
    # Eq. 3, with its terms collected, halves the weight at each coarser level but the last.
    for _ in range(1, levels):
        grid = grid / 2
        parts.append(grid.flatten(1))
        grid = grid.unflatten(1, (-1, 2)).sum(2).unflatten(2, (-1, 2)).sum(3)
    return torch.cat([grid.flatten(1), *reversed(parts)], dim=1)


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
