"""Small stages that change which values local features have, where they lie, or which are kept."""

import torch
from torch import nn

from ssnet_torch.functional.core.checks import check_rows
from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.normalize import l2_normalize
from ssnet_torch.functional.features.maps import append_coordinates
from ssnet_torch.functional.pyramids.partitions import opponent_colors


class Channels(nn.Module):
    """Keep the values of :class:`LocalFeatures` from ``start`` up to ``stop``.

    Example:
        >>> import torch
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> Channels(1, 3)(flatten_maps(torch.arange(4.0).view(1, 4, 1, 1))).values
        tensor([[[1., 2.]]])
    """

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop, self.out_features = start, stop, stop - start

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return features.replace(values=features.values[..., self.start : self.stop])

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}"


class CoordinateCoding(nn.Module):
    """Widen the values of :class:`LocalFeatures`. See :func:`~ssnet_torch.functional.append_coordinates`.

    Args:
        in_features: C.
        alpha: The weight of the coordinates, in [0, 1].
        angle: Whether to append the dominant angle too, which makes the width C + 4 instead of C + 2.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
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


class PatchColor(nn.Module):
    """Append to the values of :class:`LocalFeatures` each patch's mean redness and yellowness, which are 0 for greys.

    Args:
        in_features: C. The result has C + 2 values.
        weight: The factor on the two, which lie in [-1, 1].

    Example:
        >>> from ssnet_torch.nn.features.dense_sift import DenseSIFT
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


class FoldAcross(nn.Module):
    """Fold the right half of the image onto the left, so that x is the distance from the nearer side, in [0, 0.5].

    After ``DenseSIFT(mirror=True)``, it leaves an image and its mirror image with the same features.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> FoldAcross()(flatten_maps(torch.ones(1, 8, 1, 4))).xy[0, :, 0]
        tensor([0.1250, 0.3750, 0.3750, 0.1250])
    """

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        x, y = features.xy.unbind(2)
        return features.replace(xy=torch.stack([torch.minimum(x, 1 - x), y], dim=2))


class Thinning(nn.Module):
    """Keep one in every ``stride`` of the :class:`LocalFeatures`, for a costly branch that needs fewer than the rest.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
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


class UnitLength(nn.Module):
    """Scale each of the :class:`LocalFeatures` to unit length.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> UnitLength()(flatten_maps(torch.tensor([3.0, 4.0]).view(1, 2, 1, 1))).values
        tensor([[[0.6000, 0.8000]]])
    """

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return features.replace(values=l2_normalize(masked(features.values, features.mask)))
