"""RoI-BoW's two stages: cells on key points and on a grid, and their histograms of words."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.features.cells import COLOR_WIDTH, TEXTURE_WIDTH, gabor_texture, hsv_histograms
from ssnet_torch.functional.features.images import Images, image_sides, padded_at_own_size
from ssnet_torch.functional.features.keypoints import dog_keypoints, filter_keypoints
from ssnet_torch.nn.codebooks.assignment import HardAssignment

_MAX_GRID = 64


class CellFeatures(nn.Module):
    """Turn images into ``LocalFeatures``: the roots of each cell's HSV histogram and Gabor texture, joined.

    Cells centred on key points are the region of interest, and have ``region`` 1. The grid's cells have 0, and those
    that a key point's cell mostly covers are masked. The features have no gradient.

    Args:
        grid_size: A cell's side, in pixels.
        keypoints: The most key points that get a cell; 0 gives the plain grid.
        center_bias: See :func:`~ssnet_torch.functional.filter_keypoints`.
        max_side: Images are shrunk to at most this long a side.

    Example:
        >>> CellFeatures(8, keypoints=5)(torch.rand(2, 3, 32, 48)).values.shape
        torch.Size([2, 29, 108])
    """

    out_features = COLOR_WIDTH + TEXTURE_WIDTH

    def __init__(self, grid_size: int = 8, keypoints: int = 0, center_bias: float = 20.0, max_side: int = 192) -> None:
        super().__init__()
        if not 2 <= grid_size <= min(_MAX_GRID, max_side):
            raise ValueError(f"grid_size must be from 2 to {_MAX_GRID} and at most max_side, got {grid_size}.")
        if keypoints < 0:
            raise ValueError(f"keypoints must be 0 or more, got {keypoints}.")
        self.grid_size, self.keypoints, self.center_bias, self.max_side = grid_size, keypoints, center_bias, max_side
        self.needed_side = max_side

    def forward(self, images: Images) -> LocalFeatures:
        return padded_at_own_size(self._extract, self._count, images, self.max_side, max(3, self.grid_size))

    def _count(self, height: int, width: int) -> int:
        return (height // self.grid_size) * (width // self.grid_size) + min(self.keypoints, height * width)

    def _extract(self, images: Tensor, sizes: Tensor | None = None) -> LocalFeatures:
        side = self.grid_size
        extent = torch.stack(image_sides(images, sizes)[::-1], dim=2).long().expand(images.shape[0], -1, -1)
        y, x = (side * torch.arange(n // side, device=images.device) for n in images.shape[2:])
        corners, last = torch.cartesian_prod(y, x).flip(1) + extent % side // 2, extent - side
        mask, corners = (corners <= last).all(2), corners.minimum(last)
        region = torch.zeros_like(corners[..., 0])
        if self.keypoints:
            points, found = filter_keypoints(dog_keypoints(images), self.keypoints, self.center_bias, sizes)
            centred = (points - side // 2).clamp(min=0).minimum(last)
            covered = (4 * (corners[:, :, None] - centred[:, None]).abs() < side).all(3) & found[:, None]
            corners, mask = torch.cat([corners, centred], dim=1), torch.cat([mask & ~covered.any(2), found], dim=1)
            region = torch.cat([region, torch.ones_like(centred[..., 0])], dim=1)
        values = torch.cat([hsv_histograms(images, corners, side), gabor_texture(images, corners, side, sizes)], dim=2)
        xy = (corners.to(values.dtype) + side / 2) / extent
        return LocalFeatures(values=values.sqrt(), xy=xy, mask=mask, region=region)

    def extra_repr(self) -> str:
        return f"{self.grid_size}, keypoints={self.keypoints}, center_bias={self.center_bias}, max_side={self.max_side}"


class CellWords(nn.Module):
    """Count :class:`CellFeatures` by their nearest colour word and texture word, giving ``(B, F)`` unit descriptors.

    Args:
        num_codewords: K, the size of each of the two vocabularies.
        alpha: The exponent that damps each count.
        roi_weight: The region of interest's share of the descriptor's squared length, in which case F is 4 K, with the
            other cells' histograms first. With None all cells are counted together, and F is 2 K.

    Example:
        >>> from ssnet_torch import fit
        >>> cells = CellFeatures(keypoints=5)(torch.rand(2, 3, 32, 48))
        >>> fit(CellWords(4, roi_weight=0.25), [cells], progress=False)(cells).shape
        torch.Size([2, 16])
    """

    def __init__(self, num_codewords: int = 512, alpha: float = 0.25, roi_weight: float | None = None) -> None:
        super().__init__()
        if roi_weight is not None and not 0 < roi_weight < 1:
            raise ValueError(f"roi_weight must lie between 0 and 1, got {roi_weight}.")
        self.alpha, self.shares = alpha, (1.0,) if roi_weight is None else (1 - roi_weight, roi_weight)
        self.color, self.texture = (
            HardAssignment(width, num_codewords, iterations=15, max_samples=max(30_000, 30 * num_codewords))
            for width in (COLOR_WIDTH, TEXTURE_WIDTH)
        )
        self.out_features = 2 * num_codewords * len(self.shares)

    def forward(self, cells: LocalFeatures) -> Tensor:
        count = len(self.shares)
        region = torch.where(cells.mask, 0 if cells.region is None or count == 1 else cells.region, -1)
        color, texture = cells.values.split([COLOR_WIDTH, TEXTURE_WIDTH], dim=2)
        counts = torch.stack([self.color.pool(color, region, count), self.texture.pool(texture, region, count)], dim=2)
        regions = l2_normalize(power_normalize(counts, self.alpha)).flatten(2).unbind(1)
        return l2_normalize(torch.cat([share**0.5 * part for share, part in zip(self.shares, regions, strict=True)], 1))

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, shares={self.shares}"
