"""Stages that change where local features lie, or which of them are kept."""

import torch
from torch import nn

from ssnet_torch.functional.features import LocalFeatures


class FoldAcross(nn.Module):
    """Fold the right half of the image onto the left, so that x is the distance from the nearer side, in [0, 0.5].

    After ``DenseSIFT(mirror=True)``, it leaves an image and its mirror image with the same features.

    Example:
        >>> from ssnet_torch.functional.features import flatten_maps
        >>> FoldAcross()(flatten_maps(torch.ones(1, 8, 1, 4))).xy[0, :, 0]
        tensor([0.1250, 0.3750, 0.3750, 0.1250])
    """

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        x, y = features.xy.unbind(2)
        return features.replace(xy=torch.stack([torch.minimum(x, 1 - x), y], dim=2))


class Thinning(nn.Module):
    """Keep one in every ``stride`` of the :class:`LocalFeatures`, for a costly branch that needs fewer than the rest.

    Example:
        >>> from ssnet_torch.functional.features import flatten_maps
        >>> Thinning(3)(flatten_maps(torch.arange(7.0).view(1, 1, 1, 7))).values.flatten()
        tensor([0., 3., 6.])
    """

    def __init__(self, stride: int) -> None:
        super().__init__()
        if stride < 1:
            raise ValueError(f"Expected a stride of at least 1, which keeps every feature; got {stride}.")
        self.stride = stride

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return LocalFeatures(**{name: part[:, :: self.stride] for name, part in features.tensors().items()})

    def extra_repr(self) -> str:
        return f"{self.stride}"
