"""Pools that treat each scale of ``LocalFeatures`` by itself, and join the results."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.functional.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.pyramid import feature_pyramid
from ssnet_torch.functional.regions import pool_regions
from ssnet_torch.nn.pyramid import SpatialPyramidPool


class ScaleAverage(nn.Module):
    """Global average pooling of each scale, power- and L2-normalised, as one ``(B, num_scales * C)`` unit vector."""

    def __init__(self, in_features: int, num_scales: int, alpha: float = 0.5) -> None:
        super().__init__()
        self.num_scales, self.alpha, self.out_features = num_scales, alpha, num_scales * in_features

    def forward(self, features: LocalFeatures) -> Tensor:
        means = pool_regions(features.values, _scale_partition(features), self.num_scales, reduce="mean")
        return l2_normalize(power_normalize(means, self.alpha)).flatten(1) / self.num_scales**0.5


class ScalePyramids(nn.Module):
    """The spatial pyramid of each scale, joined so that the intersection of two is the mean of their DSPMKs."""

    def __init__(self, in_features: int, num_scales: int, levels: int = 3) -> None:
        super().__init__()
        self.num_scales, self.levels = num_scales, levels
        self.out_features = num_scales * SpatialPyramidPool(in_features, levels).out_features

    def forward(self, features: LocalFeatures) -> Tensor:
        partition = _scale_partition(features)
        scales = [features.replace(mask=partition == index) for index in range(self.num_scales)]
        return torch.cat([feature_pyramid(scale, self.levels) for scale in scales], dim=1) / self.num_scales


def _scale_partition(features: LocalFeatures) -> Tensor:
    return torch.where(features.mask, 0 if features.scale is None else features.scale, -1)
