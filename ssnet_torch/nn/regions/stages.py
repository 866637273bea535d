"""The stages of SSNet's Algorithm 1 between the local features and their second-order matrix."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.checks import check_width
from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.normalize import l1_normalize, l2_normalize
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.gmp import gmp_block_weights
from ssnet_torch.functional.regions.pooling import pool_regions, region_sizes
from ssnet_torch.functional.regions.rows import scale_areas, weigh_outer_products, with_places
from ssnet_torch.nn.regions.gmp import SuperpixelPool
from ssnet_torch.nn.second_order.pooling import SecondOrder


class SaliencyFloor(nn.Module):
    """Lift the ``weight`` of :class:`LocalFeatures` to run from ``floor`` to 1. With 1, all features count alike.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> features = flatten_maps(torch.ones(1, 8, 1, 2)).replace(weight=torch.tensor([[0.0, 0.5]]))
        >>> SaliencyFloor(0.5)(features).weight
        tensor([[0.5000, 0.7500]])
    """

    def __init__(self, floor: float) -> None:
        super().__init__()
        if not 0 <= floor <= 1:
            raise ValueError(f"saliency_floor must lie in [0, 1], got {floor}.")
        self.floor = floor

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        if self.floor == 0 and features.weight is not None:
            return features
        return features.replace(weight=self.floor + (1 - self.floor) * _weight_of(features))

    def extra_repr(self) -> str:
        return f"{self.floor}"


class PoolRegions(nn.Module):
    """Make one feature of each region: its features' sum under GMP weights, at their mean position (Eq. 25, 26).

    In the result, ``weight`` is each row's share of the image, by its saliency.

    Args:
        num_regions: R.
        singles: The share that goes to the single features, which then follow the regions' own. They keep the variety
            inside a region, which Eq. 26 loses.
        gmp, lambda1, lambda2, sigma: See :class:`SuperpixelPool`.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> features = flatten_maps(torch.rand(2, 8, 4, 4)).replace(region=torch.randint(3, (2, 16)))
        >>> PoolRegions(3)(features).values.shape
        torch.Size([2, 3, 8])
    """

    def __init__(
        self,
        num_regions: int,
        *,
        singles: float = 0.0,
        gmp: bool = True,
        lambda1: float = 1.0,
        lambda2: float = 0.1,
        sigma: float = 1.0,
    ) -> None:
        super().__init__()
        if not 0 <= singles <= 1:
            raise ValueError(f"singles must lie in [0, 1], got {singles}.")
        self.num_regions, self.singles = num_regions, singles
        self.pool = SuperpixelPool(gmp=gmp, lambda1=lambda1, lambda2=lambda2, sigma=sigma)

    def forward(self, features: LocalFeatures, regions: int | Tensor | None = None) -> LocalFeatures:
        """``regions`` is another R, or else ``(B, R, n)`` rows (-1 for none) of regions that all have one size."""
        codes = masked(widen(features.values), features.mask)
        # Each feature's x, y and weight, which are averaged together.
        placed = masked(torch.cat([features.xy, _weight_of(features)[..., None]], dim=2), features.mask)
        parts = []
        if self.singles < 1:
            if isinstance(regions, Tensor):
                vectors, means, used = self._over_blocks(codes, placed, features.mask, regions)
            else:
                vectors, means, used = self._over_labels(codes, placed, features, regions or self.num_regions)
            parts.append((vectors, means[..., :2], (1 - self.singles) * l1_normalize(means[..., 2]), used))
        if self.singles > 0:
            shares = self.singles * l1_normalize(placed[..., 2] * scale_areas(features))
            parts.append((codes, placed[..., :2], shares, features.mask))
        values, xy, weight, mask = (torch.cat(c, dim=1) if len(c) > 1 else c[0] for c in zip(*parts, strict=True))
        return LocalFeatures(values=values, xy=xy, mask=mask, weight=weight)

    def _over_labels(self, codes: Tensor, placed: Tensor, features: LocalFeatures, count: int) -> tuple[Tensor, ...]:
        if features.region is None:
            raise ValueError("These features have no regions: pass them through SalientFeatures first.")
        region = torch.where(features.mask, features.region, -1)
        vectors = self.pool(codes, features.xy, region, count)
        return vectors, pool_regions(placed, region, count, reduce="mean"), region_sizes(region, count) > 0

    def _over_blocks(self, codes: Tensor, placed: Tensor, mask: Tensor, blocks: Tensor) -> tuple[Tensor, ...]:
        rows = blocks.clamp(min=0).flatten(1)
        inside = (blocks >= 0) & mask.gather(1, rows).view_as(blocks)
        codes, placed = (
            x.gather(1, rows[..., None].expand(-1, -1, x.shape[2])).unflatten(1, blocks.shape[1:])
            for x in (codes, placed)
        )
        even = weights = inside.to(codes.dtype) / inside.sum(2, keepdim=True).clamp(min=1)
        if (gmp := self.pool.weights) is not None:
            settings = {"lambda1": gmp.lambda1, "lambda2": gmp.lambda2, "sigma": gmp.sigma}
            weights = gmp_block_weights(codes, placed[..., :2], inside, **settings)
        return (weights[..., None] * codes).sum(2), (even[..., None] * placed).sum(2), inside.any(2)

    def extra_repr(self) -> str:
        return f"{self.num_regions}, singles={self.singles}"


class AppendPosition(nn.Module):
    """Append to each of the :class:`LocalFeatures` its centred x and y and a constant, all times ``weight``.

    A second-order matrix then also holds where each channel fires, and the features' mean. With 0 it does nothing.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> AppendPosition(1, weight=1.0)(flatten_maps(torch.ones(1, 1, 1, 2))).values[0, 0]
        tensor([ 1.0000, -0.5000,  0.0000,  0.5000])
    """

    def __init__(self, in_features: int, weight: float) -> None:
        super().__init__()
        self.weight, self.out_features = weight, in_features + (3 if weight else 0)

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        if not self.weight:
            return features
        return features.replace(
            values=masked(with_places(widen(features.values), features.xy, self.weight), features.mask)
        )


class WeightedMoments(SecondOrder):
    """Pool :class:`LocalFeatures` to ``(B, F)`` by :class:`SecondOrder`, each counting as its ``weight`` (Eq. 27-32).

    Every scale counts the same, however many features it has. The settings are those of :class:`SecondOrder`.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> WeightedMoments(8)(flatten_maps(torch.rand(2, 8, 4, 4)).replace(weight=torch.rand(2, 16))).shape
        torch.Size([2, 36])
    """

    def forward(self, features: LocalFeatures) -> Tensor:  # type: ignore[override]
        rows = masked(widen(features.values), features.mask)
        # Rows that do not count are zero, and only a maximum would notice them.
        mask = features.mask if self.mode == "max" else None
        return super().forward(weigh_outer_products(rows, _shares_of(features)[..., None].to(rows.dtype)), mask)


class WeightedMean(nn.Module):
    """Pool :class:`LocalFeatures` to their ``(B, C)`` mean under their ``weight``, at unit length.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> WeightedMean(2)(flatten_maps(torch.eye(2).view(1, 2, 1, 2)).replace(weight=torch.tensor([[3.0, 4.0]])))
        tensor([[0.6000, 0.8000]])
    """

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.out_features = in_features

    def forward(self, features: LocalFeatures) -> Tensor:
        check_width(self, features.values, self.out_features)
        return l2_normalize((_shares_of(features)[..., None] * masked(widen(features.values), features.mask)).sum(1))


def _shares_of(features: LocalFeatures) -> Tensor:
    """``(B, N)``: how much each feature counts, up to a factor; 0 for padding."""
    weight = torch.where(features.mask, _weight_of(features), 0)
    return weight if features.scale is None else weight * scale_areas(features)


def _weight_of(features: LocalFeatures) -> Tensor:
    return torch.ones_like(features.xy[..., 0]) if features.weight is None else features.weight
