"""A spatial pyramid for each scale of ``LocalFeatures``."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.functional.pyramid import feature_pyramid
from ssnet_torch.nn.pyramid import SpatialPyramidPool


class ScalePyramids(nn.Module):
    """The spatial pyramid of each scale, joined so that the intersection of two is the mean of their DSPMKs.

    It maps ``LocalFeatures`` of width C to ``(B, num_scales * cells * C)``.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> ScalePyramids(8, num_scales=1)(flatten_maps(torch.rand(2, 8, 5, 7))).shape
        torch.Size([2, 168])
    """

    def __init__(self, in_features: int, num_scales: int, levels: int = 3) -> None:
        super().__init__()
        self.num_scales, self.levels = num_scales, levels
        self.out_features = num_scales * SpatialPyramidPool(in_features, levels).out_features

    def forward(self, features: LocalFeatures) -> Tensor:
        partition = features.by_scale()
        scales = [features.replace(mask=partition == index) for index in range(self.num_scales)]
        return torch.cat([feature_pyramid(scale, self.levels) for scale in scales], dim=1) / self.num_scales
