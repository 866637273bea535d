"""Put each feature's position into the feature, in place of a pyramid."""

import torch
from torch import nn

from ssnet_torch.functional.checks import check_rows
from ssnet_torch.functional.coordinates import append_coordinates
from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.functional.masks import masked


class CoordinateCoding(nn.Module):
    """Widen the values of :class:`LocalFeatures`. See :func:`~ssnet_torch.functional.append_coordinates`.

    Args:
        in_features: C.
        alpha: The weight of the coordinates, in [0, 1].
        angle: Whether to append the dominant angle too, which makes the width C + 4 instead of C + 2.

    Example:
        >>> from ssnet_torch.functional.features import flatten_maps
        >>> CoordinateCoding(8, alpha=0.2)(flatten_maps(torch.ones(1, 8, 2, 3))).values.shape
        torch.Size([1, 6, 10])
    """

    def __init__(self, in_features: int, alpha: float, *, angle: bool = False) -> None:
        super().__init__()
        self.in_features, self.alpha, self.angle = in_features, alpha, angle
        self.out_features = in_features + (4 if angle else 2)

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        check_rows(features.values, self.in_features, features.mask)
        angle = None
        if self.angle:
            if features.angle is None:
                raise ValueError("These features have no angles: extract them with angles, or set angle=False.")
            angle = torch.where(features.mask, features.angle, 0)
        values = append_coordinates(features.values, features.xy, self.alpha, angle)
        return features.replace(values=masked(values, features.mask))

    def extra_repr(self) -> str:
        return f"{self.in_features}, alpha={self.alpha}, angle={self.angle}"
