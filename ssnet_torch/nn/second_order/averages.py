"""Descriptors of the whole image, from each layer's average or class token."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.masks import masked
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.core.pca import channel_spread, principal_components
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.functional.regions.pooling import pool_regions
from ssnet_torch.functional.regions.rows import scale_areas
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.nn.second_order.pooling import SecondOrder

# With fewer images than this, the mean is too noisy to subtract.
_LEAST_IMAGES = 20


class FirstOrder(nn.Module):
    """Each layer's class token, or its average where it has none, at unit length: parts for :class:`Branches`.

    They are named ``"first_order LAYER"``. The last layer's comes first, and is what a linear probe sees.

    Args:
        channels: C by each layer's name.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> pool = FirstOrder({-2: 8, -1: 4})
        >>> pool.parts, pool([flatten_maps(torch.rand(2, 8, 6, 6)), flatten_maps(torch.rand(2, 4, 3, 3))]).shape
        ({'first_order -1': 4, 'first_order -2': 8}, torch.Size([2, 12]))
    """

    def __init__(self, channels: Mapping[Any, int]) -> None:
        super().__init__()
        self.parts = {f"first_order {name}": width for name, width in reversed(list(channels.items()))}
        self.kept = list(self.parts)

    @property
    def out_features(self) -> int:
        return sum(self.parts[name] for name in self.kept)

    def forward(self, layers: list[LocalFeatures]) -> Tensor:
        vectors = [_summary(layer) for name, layer in zip(self.parts, layers[::-1], strict=True) if name in self.kept]
        widest = max(vector.shape[1] for vector in vectors)
        padded = [F.pad(x, (0, widest - x.shape[1])) if x.shape[1] < widest else x for x in vectors]
        units = l2_normalize(torch.stack(padded, dim=1))
        return torch.cat([units[:, place, : vector.shape[1]] for place, vector in enumerate(vectors)], dim=1)


def _summary(layer: LocalFeatures) -> Tensor:
    """The class token or the average, up to a factor. Every scale counts the same."""
    if layer.token is not None:
        return layer.token.sum(1)
    values = masked(widen(layer.values), layer.mask)
    return (values if layer.scale is None else values * scale_areas(layer)[..., None]).sum(1)  # type: ignore[index]


class Averages(Fittable):
    """Global average pooling of a list of ``LocalFeatures``, as one ``(B, num_scales * sum(channels))`` unit vector.

    Each average is power-normalised, standardised and scaled to unit length. It standardises only once it
    is fitted, to at least 20 different images.

    Args:
        channels: C for each layer.
        num_scales: How many scales each layer has.
        alpha: The exponent of power normalisation.
        standardize: Whether fitting sets each channel's mean and spread.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> Averages([8, 4])([flatten_maps(torch.rand(2, 8, 6, 6)), flatten_maps(torch.rand(2, 4, 3, 3))]).shape
        torch.Size([2, 12])
    """

    mean: Tensor
    spread: Tensor

    def __init__(
        self, channels: Sequence[int], num_scales: int = 1, alpha: float = 0.5, standardize: bool = True
    ) -> None:
        super().__init__(max_samples=5000, random_start=True)
        self.num_scales, self.alpha, self.standardize = num_scales, alpha, standardize
        # Fitting skips a stage that observes nothing, which saves a pass over the images.
        self.learns = standardize
        self.widths = [width for width in channels for _ in range(num_scales)]
        self.out_features = sum(self.widths)
        self.register_buffer("mean", torch.zeros(self.out_features))
        self.register_buffer("spread", torch.ones(self.out_features))

    def forward(self, layers: list[LocalFeatures]) -> Tensor:
        means = [pool_regions(layer.values, layer.by_scale(), self.num_scales, reduce="mean") for layer in layers]
        if (widths := [part.shape[2] for part in means for _ in range(self.num_scales)]) != self.widths:
            raise ValueError(f"{type(self).__name__} expected averages of widths {self.widths}, got {widths}.")
        rows = power_normalize(torch.cat([part.flatten(1) for part in means], dim=1), self.alpha)
        if self.learns:
            self.observe(rows)
        return self._normalize(rows)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        if self.standardize and len(rows.unique(dim=0)) >= _LEAST_IMAGES:
            self.mean.copy_(rows.mean(0))
            self.spread.copy_(torch.cat([channel_spread(part) for part in rows.split(self.widths, dim=1)]))

    def _normalize(self, rows: Tensor) -> Tensor:
        standard = ((rows - self.mean) / self.spread).split(self.widths, dim=1)
        # A scale with no features stays zero.
        filled = [(part != 0).any(1, keepdim=True) for part in rows.split(self.widths, dim=1)]
        parts = [l2_normalize(part) * used for part, used in zip(standard, filled, strict=True)]
        return torch.cat(parts, dim=1) / len(parts) ** 0.5


class WholeImage(Averages):
    """The whole image as one region: :class:`Averages`, beside the outer product of their principal components.

    In that product, channels of different layers meet.

    Args:
        channels, num_scales, standardize: See :class:`Averages`.
        reduce_to: D, the number of components.

    Example:
        >>> WholeImage([8, 4], reduce_to=3).out_features
        18
    """

    def __init__(
        self, channels: Sequence[int], num_scales: int = 1, reduce_to: int = 128, standardize: bool = True
    ) -> None:
        super().__init__(channels, num_scales, standardize=standardize)
        self.learns, self.random_start = True, False
        # Fitted here, since a PCA stage of its own would cost one more pass over the images.
        self.weight = nn.Parameter(torch.zeros(min(reduce_to, self.out_features), self.out_features))
        self.second_order = SecondOrder(len(self.weight), iterations=1)
        self.out_features += self.second_order.out_features

    def forward(self, layers: list[LocalFeatures]) -> Tensor:
        first = super().forward(layers)
        second = self.second_order(matmul(first, self.weight.T.to(first.dtype))[:, None])
        return torch.cat([first, second], dim=1) / 2**0.5

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        super()._fit(rows, generator)
        self.weight.copy_(principal_components(self._normalize(rows), len(self.weight))[0])
