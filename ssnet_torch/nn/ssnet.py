"""SSNet's weighted second-order pooling, as a stage over local features and as a drop-in pool."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.checks import check_maps, check_width
from ssnet_torch.functional.features import LocalFeatures, flatten_maps
from ssnet_torch.functional.gmp import gmp_block_weights
from ssnet_torch.functional.masks import masked
from ssnet_torch.functional.normalize import l2_normalize
from ssnet_torch.functional.precision import widen
from ssnet_torch.functional.regions import pool_regions, region_sizes, regions_at
from ssnet_torch.nn.pca import PCA
from ssnet_torch.nn.regions import SuperpixelPool
from ssnet_torch.nn.second_order import SecondOrder

_BLOCK = 2
_MAX_SCALES = 8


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
        codes, count = self._codes(features), num_regions or self.num_regions
        region = torch.where(features.mask, features.region, -1)
        vectors = self.region_pool(codes, features.xy, region, count)
        traits = self._traits(features)
        means = pool_regions(traits, region, count, reduce="mean")
        return self._pool(features, codes, traits, vectors, means, region_sizes(region, count) > 0)

    def over_blocks(self, features: LocalFeatures, blocks: Tensor) -> Tensor:
        """The same for regions of one size, given as ``(B, R, n)`` rows with -1 for none. It never synchronises."""
        codes, rows = self._codes(features), blocks.clamp(min=0).flatten(1)
        inside = (blocks >= 0) & features.mask.gather(1, rows).view_as(blocks)
        traits = self._traits(features)
        members, member_traits = (
            x.gather(1, rows[..., None].expand(-1, -1, x.shape[2])).unflatten(1, blocks.shape[1:])
            for x in (codes, traits)
        )
        even = weights = inside.to(codes.dtype) / inside.sum(2, keepdim=True).clamp(min=1)
        if (gmp := self.region_pool.weights) is not None:
            settings = {"lambda1": gmp.lambda1, "lambda2": gmp.lambda2, "sigma": gmp.sigma}
            weights = gmp_block_weights(members, member_traits[..., :2], inside, **settings)
        vectors, means = (weights[..., None] * members).sum(2), (even[..., None] * member_traits).sum(2)
        return self._pool(features, codes, traits, vectors, means, inside.any(2))

    def _codes(self, features: LocalFeatures) -> Tensor:
        check_width(self, features.values, self.in_features)
        codes = masked(widen(features.values), features.mask)
        return l2_normalize(codes) if self.unit else codes

    def _traits(self, features: LocalFeatures) -> Tensor:
        """Each feature's x, y and weight."""
        saliency = torch.ones_like(features.xy[..., 0]) if features.weight is None else features.weight
        weight = self.saliency_floor + (1 - self.saliency_floor) * saliency
        return masked(torch.cat([features.xy, weight[..., None]], dim=2), features.mask)

    def _pool(
        self, features: LocalFeatures, codes: Tensor, traits: Tensor, vectors: Tensor, means: Tensor, used: Tensor
    ) -> Tensor:
        parts = [
            (
                l2_normalize(vectors) if self.unit else vectors,
                means[..., :2],
                (1 - self.singles) * _shares(means[..., 2]),
                used,
            )
        ]
        if self.singles:
            parts.append(
                (codes, traits[..., :2], self.singles * _shares(traits[..., 2] * _areas(features)), features.mask)
            )
        rows, xy, shares, mask = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
        if self.coordinates:
            # The constant channel lets the matrix hold the mean too. Rows with no content stay empty.
            place = F.pad(2 * xy - 1, (0, 1), value=0.5) * (rows.detach().norm(dim=2, keepdim=True) != 0)
            rows = torch.cat([rows, self.coordinates * place.to(rows.dtype)], dim=2)
        shares = shares[..., None].to(rows.dtype)
        if self.second_order is None:
            return l2_normalize((shares * rows).sum(1))
        rows = torch.where(shares > 0, shares, 1).sqrt() * (shares != 0) * rows
        # Rows that do not count are zero by now, and only a maximum would notice them.
        return self.second_order(rows, mask if self.second_order.mode == "max" else None)


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-12)


def _areas(features: LocalFeatures) -> Tensor | float:
    """Weights under which every scale counts the same, however many features it has."""
    if features.scale is None:
        return 1.0
    scale = features.scale.clamp(max=_MAX_SCALES - 1)
    sizes = region_sizes(features.replace(scale=scale).by_scale(), _MAX_SCALES).gather(1, scale)
    return 1 / sizes.clamp(min=1).to(widen(features.xy).dtype)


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
            return self.pool.over_blocks(features, _blocks(features.mask.unflatten(1, maps.shape[2:])))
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


def _blocks(mask: Tensor) -> Tensor:
    """The ``(B, R, n)`` cells of each block, counted from the corner of the box around the ``(B, H, W)`` mask."""
    _, height, width = mask.shape
    y, x = (
        used.int().argmax(1)[:, None, None]
        + torch.arange(-(-size // _BLOCK) * _BLOCK, device=mask.device).view(-1, _BLOCK)
        for used, size in ((mask.any(2), height), (mask.any(1), width))
    )
    y, x = y[:, :, None, :, None], x[:, None, :, None, :]
    return torch.where((y < height) & (x < width), y * width + x, -1).flatten(3).flatten(1, 2)
