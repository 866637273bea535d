"""SSNet's weighted second-order pooling, as one stage over local features and as a drop-in pool."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.checks import check_maps, check_width
from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.regions.pooling import regions_at
from ssnet_torch.functional.regions.rows import grid_blocks
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.features.stages import UnitLength
from ssnet_torch.nn.pool_input import as_rows
from ssnet_torch.nn.regions.stages import AppendPosition, PoolRegions, SaliencyFloor, WeightedMean, WeightedMoments

_BLOCK = 2


class WeightedSecondOrder(nn.Module):
    """Steps 4.3-7 of SSNet's Algorithm 1 in one module: ``LocalFeatures`` with regions to ``(B, F)`` unit descriptors.

    The paper's own form is ``unit=False, singles=0, saliency_floor=1, coordinates=0``.

    Args:
        in_features: D.
        num_regions: R.
        unit: Whether codes and regions' vectors are scaled to unit length.
        singles, gmp, lambda1, lambda2, sigma: See :class:`PoolRegions`.
        saliency_floor: See :class:`SaliencyFloor`.
        coordinates: The weight of :class:`AppendPosition`.
        second_order: Whether to pool outer products, or else to take the rows' weighted mean.
        **pooling: Settings of :class:`SecondOrder`.

    Example:
        >>> import torch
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
        self.unit = UnitLength() if unit else nn.Identity()
        self.floor = SaliencyFloor(saliency_floor)
        self.regions = PoolRegions(num_regions, singles=singles, gmp=gmp, lambda1=lambda1, lambda2=lambda2, sigma=sigma)
        self.position = AppendPosition(in_features, coordinates)
        width = self.position.out_features
        self.second_order = WeightedMoments(width, **pooling) if second_order else WeightedMean(width)
        self.in_features, self.num_regions, self.out_features = in_features, num_regions, self.second_order.out_features

    def forward(self, features: LocalFeatures, num_regions: int | Tensor | None = None) -> Tensor:
        check_width(self, features.values, self.in_features)
        regions = self.regions(self.floor(self.unit(features)), num_regions)
        return self.second_order(self.position(self.unit(regions)))


class SSNetPool(nn.Module):
    """SSNet as a drop-in for global average pooling: ``(B, C, H, W)`` maps to ``(B, F)`` unit descriptors.

    Given superpixel labels it pools over those; otherwise over blocks of 2 x 2 cells, without synchronising a GPU.
    ``(B, N, C)`` tokens have no positions, so their order does not matter, and without labels each is its own region.

    Args:
        in_channels: C.
        reduce_to: D, the width that a trainable projection narrows the channels to first; None keeps them all.
        num_regions: The bound on the labels, when no saliency comes with them.
        **settings: Those of :class:`WeightedSecondOrder` and :class:`SecondOrder`, such as ``out_features``.

    Example:
        >>> import torch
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
        self,
        maps: Tensor | LocalFeatures,
        mask: Tensor | None = None,
        labels: Tensor | None = None,
        saliency: Tensor | None = None,
    ) -> Tensor:
        """Pool the maps.

        Args:
            maps: ``(B, C, H, W)``, ``(B, N, C)`` tokens, or ``LocalFeatures`` that have their regions.
            mask: ``(B, H, W)`` or ``(B, N)`` bool, False for padding.
            labels: ``(B, h, w)`` superpixels of the unpadded images, at any resolution; for tokens, ``(B, N)``.
            saliency: ``(B, R)`` non-negative scores of those superpixels.
        """
        if isinstance(maps, LocalFeatures):
            return self.pool(self._reduced(maps))
        if labels is None and saliency is not None:
            raise ValueError("saliency scores superpixels, so it needs their labels.")
        if maps.ndim == 3:
            features = self._reduced(_unplaced(*as_rows(self, maps, self.in_channels, mask)[:2], labels))
            if labels is None:
                singly = torch.arange(maps.shape[1], device=maps.device).expand_as(features.mask)
                return self.pool(features, singly[..., None])
        else:
            check_maps(self, maps, self.in_channels)
            features = self._reduced(flatten_maps(maps, mask))
            if labels is None:
                return self.pool(features, grid_blocks(features.mask.unflatten(1, maps.shape[2:]), _BLOCK))
            features.region = regions_at(labels, features.xy)
        if saliency is None:
            return self.pool(features)
        if saliency.ndim != 2 or saliency.shape[0] != maps.shape[0]:
            raise ValueError(
                f"Expected saliency of shape ({maps.shape[0]}, R), a score for each label, got {tuple(saliency.shape)}."
            )
        saliency = widen(saliency) + 1e-12
        features.weight = (saliency / saliency.amax(1, keepdim=True)).gather(1, features.region)  # type: ignore[arg-type]
        return self.pool(features, saliency.shape[1])

    def _reduced(self, features: LocalFeatures) -> LocalFeatures:
        return features if self.reduce is None else features.replace(values=self.reduce(features.values, features.mask))


def _unplaced(tokens: Tensor, mask: Tensor | None, labels: Tensor | None) -> LocalFeatures:
    """Tokens as local features that all lie at the image's centre."""
    if labels is not None and labels.shape != tokens.shape[:2]:
        raise ValueError(f"Expected labels of shape {tuple(tokens.shape[:2])}, got {tuple(labels.shape)}.")
    xy = tokens.new_full((*tokens.shape[:2], 2), 0.5)
    mask = torch.ones_like(xy[..., 0], dtype=torch.bool) if mask is None else mask
    return LocalFeatures(values=tokens, xy=xy, mask=mask, region=None if labels is None else labels.long())
