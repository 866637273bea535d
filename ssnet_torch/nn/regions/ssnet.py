"""SSNet's weighted second-order pooling, as a stage over local features and as a drop-in pool."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.checks import check_maps, check_width
from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.normalize import l1_normalize, l2_normalize
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.gmp import gmp_block_weights
from ssnet_torch.functional.regions.pooling import pool_regions, region_sizes, regions_at
from ssnet_torch.functional.regions.rows import grid_blocks, scale_areas, weigh_outer_products, with_places
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.regions.gmp import SuperpixelPool
from ssnet_torch.nn.second_order.pooling import SecondOrder

_BLOCK = 2
# The regions' (B, R, D) vectors, their (B, R, 3) mean x, y and weight, and which of them exist.
_Regions = tuple[Tensor, Tensor, Tensor]


class WeightedSecondOrder(nn.Module):
    """Pool ``LocalFeatures`` that have regions to ``(B, F)`` unit descriptors (SSNet Algorithm 1, steps 4.3-7).

    Each region's codes are pooled under GMP weights. The regions' vectors and the single codes, all of unit length and
    weighted by saliency, then go into one second-order matrix. The paper's own form is ``unit=False, singles=0,
    saliency_floor=1, coordinates=0``.

    Args:
        in_features: D.
        num_regions: R.
        unit: Whether codes and regions' vectors are scaled to unit length.
        singles: The single codes' share of the matrix. They keep the variety inside a region, which Eq. 26 loses.
        saliency_floor: The weight of the least salient feature, where the most salient has 1.
        coordinates: How much each row's position counts, as three more channels.
        second_order: Whether to pool outer products, or else to take the rows' weighted mean.
        gmp, lambda1, lambda2, sigma: See :class:`SuperpixelPool`.
        **pooling: Settings of :class:`SecondOrder`.

    Example:
        >>> features = flatten_maps(torch.rand(2, 8, 4, 4)).replace(region=torch.randint(3, (2, 16)))
        >>> WeightedSecondOrder(8, 3)(features).shape
        torch.Size([2, 66])
    """

    def __init__(
        self,
        in_features: int,
        num_regions: int,
        *,
        unit: bool = True,
        singles: float = 0.5,
        saliency_floor: float = 0.5,
        coordinates: float = 0.3,
        second_order: bool = True,
        gmp: bool = True,
        lambda1: float = 1.0,
        lambda2: float = 0.1,
        sigma: float = 1.0,
        **pooling: Any,
    ) -> None:
        super().__init__()
        if not (0 <= singles <= 1 and 0 <= saliency_floor <= 1):
            raise ValueError(f"singles and saliency_floor must lie in [0, 1], got {singles} and {saliency_floor}.")
        self.in_features, self.num_regions, self.unit, self.singles = in_features, num_regions, unit, singles
        self.saliency_floor, self.coordinates = saliency_floor, coordinates
        self.region_pool = SuperpixelPool(gmp=gmp, lambda1=lambda1, lambda2=lambda2, sigma=sigma)
        width = in_features + (3 if coordinates else 0)
        self.second_order = SecondOrder(width, **pooling) if second_order else None
        self.out_features = self.second_order.out_features if self.second_order else width

    def forward(self, features: LocalFeatures, num_regions: int | None = None) -> Tensor:
        if features.region is None:
            raise ValueError("These features have no regions: pass them through SalientFeatures first.")
        region, count = torch.where(features.mask, features.region, -1), num_regions or self.num_regions

        def pool(codes: Tensor, traits: Tensor) -> _Regions:
            vectors = self.region_pool(codes, features.xy, region, count)
            return vectors, pool_regions(traits, region, count, reduce="mean"), region_sizes(region, count) > 0

        return self._describe(features, pool)

    def over_blocks(self, features: LocalFeatures, blocks: Tensor) -> Tensor:
        """The same for regions of one size, given as ``(B, R, n)`` rows with -1 for none. It never synchronises."""
        rows = blocks.clamp(min=0).flatten(1)
        inside = (blocks >= 0) & features.mask.gather(1, rows).view_as(blocks)

        def pool(codes: Tensor, traits: Tensor) -> _Regions:
            codes, traits = (
                x.gather(1, rows[..., None].expand(-1, -1, x.shape[2])).unflatten(1, blocks.shape[1:])
                for x in (codes, traits)
            )
            even = weights = inside.to(codes.dtype) / inside.sum(2, keepdim=True).clamp(min=1)
            if (gmp := self.region_pool.weights) is not None:
                settings = {"lambda1": gmp.lambda1, "lambda2": gmp.lambda2, "sigma": gmp.sigma}
                weights = gmp_block_weights(codes, traits[..., :2], inside, **settings)
            return (weights[..., None] * codes).sum(2), (even[..., None] * traits).sum(2), inside.any(2)

        return self._describe(features, pool)

    def _describe(self, features: LocalFeatures, pool: Callable[[Tensor, Tensor], _Regions]) -> Tensor:
        check_width(self, features.values, self.in_features)
        codes = self._scaled(masked(widen(features.values), features.mask))
        saliency = torch.ones_like(features.xy[..., 0]) if features.weight is None else features.weight
        weight = self.saliency_floor + (1 - self.saliency_floor) * saliency
        traits, parts = masked(torch.cat([features.xy, weight[..., None]], dim=2), features.mask), []
        if self.singles < 1:
            vectors, means, used = pool(codes, traits)
            shares = (1 - self.singles) * l1_normalize(means[..., 2])
            parts.append((self._scaled(vectors), means[..., :2], shares, used))
        if self.singles > 0:
            shares = self.singles * l1_normalize(traits[..., 2] * scale_areas(features))
            parts.append((codes, traits[..., :2], shares, features.mask))
        rows, xy, shares, mask = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        rows = with_places(rows, xy, self.coordinates) if self.coordinates else rows
        shares = shares[..., None].to(rows.dtype)
        if self.second_order is None:
            return l2_normalize((shares * rows).sum(1))
        # Rows that do not count become zero, and only a maximum would notice them.
        return self.second_order(weigh_outer_products(rows, shares), mask if self.second_order.mode == "max" else None)

    def _scaled(self, rows: Tensor) -> Tensor:
        return l2_normalize(rows) if self.unit else rows


class SSNetPool(nn.Module):
    """SSNet as a drop-in for global average pooling: ``(B, C, H, W)`` maps to ``(B, F)`` unit descriptors.

    Given superpixel labels it pools over those; otherwise over blocks of 2 x 2 cells, without synchronising a GPU.

    Args:
        in_channels: C.
        reduce_to: D, the width that a trainable projection narrows the channels to first; None keeps them all.
        num_regions: The bound on the labels, when no saliency comes with them.
        **settings: Those of :class:`WeightedSecondOrder` and :class:`SecondOrder`, such as ``out_features``.

    Example:
        >>> pool, maps = SSNetPool(512, reduce_to=29), torch.rand(2, 512, 7, 7)
        >>> pool(maps).shape, pool(maps, labels=torch.randint(9, (2, 224, 224)), saliency=torch.rand(2, 9)).shape
        (torch.Size([2, 528]), torch.Size([2, 528]))
    """

    def __init__(self, in_channels: int, reduce_to: int | None = 256, num_regions: int = 100, **settings: Any) -> None:
        super().__init__()
        width = in_channels if reduce_to is None else min(in_channels, reduce_to)
        self.reduce = PCA(in_channels, width, random_start=True) if width < in_channels else None
        self.pool = WeightedSecondOrder(width, num_regions, **settings)
        self.in_channels, self.num_regions, self.out_features = in_channels, num_regions, self.pool.out_features

    def forward(
        self, maps: Tensor, mask: Tensor | None = None, labels: Tensor | None = None, saliency: Tensor | None = None
    ) -> Tensor:
        """Pool the maps.

        Args:
            maps: ``(B, C, H, W)``.
            mask: ``(B, H, W)`` bool, False for padding.
            labels: ``(B, h, w)`` superpixels of the unpadded images, at any resolution.
            saliency: ``(B, R)`` non-negative scores of those superpixels.
        """
        check_maps(self, maps, self.in_channels)
        if labels is None and saliency is not None:
            raise ValueError("saliency scores superpixels, so it needs their labels.")
        features = flatten_maps(maps, mask)
        if self.reduce is not None:
            features = features.replace(values=self.reduce(features.values, features.mask))
        if labels is None:
            return self.pool.over_blocks(features, grid_blocks(features.mask.unflatten(1, maps.shape[2:]), _BLOCK))
        features.region = regions_at(labels, features.xy)
        if saliency is None:
            return self.pool(features)
        if saliency.ndim != 2 or saliency.shape[0] != maps.shape[0]:
            raise ValueError(
                f"Expected saliency of shape ({maps.shape[0]}, R), a score for each label, got {tuple(saliency.shape)}."
            )
        saliency = widen(saliency) + 1e-12
        features.weight = (saliency / saliency.amax(1, keepdim=True)).gather(1, features.region)
        return self.pool(features, saliency.shape[1])
