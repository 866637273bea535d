"""Give descriptors of gradients the colour that they leave out."""

import torch
from torch import nn

from ssnet_torch.functional.checks import check_rows
from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.functional.masks import masked
from ssnet_torch.functional.partitions import opponent_colors


class PatchColor(nn.Module):
    """Append to the values of :class:`LocalFeatures` each patch's mean redness and yellowness, which are 0 for greys.

    Args:
        in_features: C. The result has C + 2 values.
        weight: The factor on the two, which lie in [-1, 1].

    Example:
        >>> from ssnet_torch.nn.dense_sift import DenseSIFT
        >>> red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
        >>> PatchColor(128)(DenseSIFT()(red)).values[0, 0, 128:]
        tensor([1.0000, 0.5000])
    """

    def __init__(self, in_features: int, weight: float = 1.0) -> None:
        super().__init__()
        self.in_features, self.out_features, self.weight = in_features, in_features + 2, weight

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        check_rows(features.values, self.in_features, features.mask)
        if features.color is None:
            raise ValueError("These features have no colours: extract them with DenseSIFT.")
        color = masked(self.weight * opponent_colors(features.color), features.mask)
        return features.replace(values=torch.cat([features.values, color], dim=2))

    def extra_repr(self) -> str:
        return f"{self.in_features}, weight={self.weight}"
