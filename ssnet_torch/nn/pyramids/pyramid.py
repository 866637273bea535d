"""Layers that pool over pyramids: of space for feature maps, and of space, angle and colour for codes."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.codes import pool_partitions
from ssnet_torch.functional.core.checks import check_maps, check_reduce, check_width
from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.normalize import power_normalize
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.pyramids.match_kernels import intersection_kernel
from ssnet_torch.functional.pyramids.partitions import angle_partition, color_partitions, spatial_partition
from ssnet_torch.functional.pyramids.pyramid import feature_pyramid, finest_side, spatial_pyramid, stack_levels
from ssnet_torch.nn.fittable import Fittable

# Prototypes are stored as logarithms over this factor. An Adam step of 1e-3 then changes an entry by about 1%.
_GAIN = 10.0


class SpatialPyramidPool(nn.Module):
    """Pool ``(B, C, H, W)`` maps, under an optional ``(B, H, W)`` mask, over a spatial pyramid, for a linear head.

    The output is ``sqrt(C * spatial_pyramid(maps))``. The root makes dot products compare histograms well, and the
    factor gives the length of C activations of size 1, so that the learning rates of average pooling carry over.

    Example:
        >>> SpatialPyramidPool(8)(torch.rand(2, 8, 5, 7)).shape
        torch.Size([2, 168])
    """

    def __init__(self, in_channels: int, levels: int = 3) -> None:
        super().__init__()
        self.in_channels, self.levels = in_channels, levels
        self.out_features = in_channels * (4 * finest_side(levels) ** 2 - 1) // 3

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        return power_normalize(self.in_channels * _pyramid(self, maps, mask))

    def extra_repr(self) -> str:
        return f"{self.in_channels}, levels={self.levels}"


class SpatialPyramidMatchKernel(Fittable):
    """The deep spatial pyramid match kernel (DSPMK Eq. 3), against learned prototypes or between two sets of maps.

    Called as a pool, it maps ``(B, C, H, W)`` maps and an optional mask to ``(B, num_prototypes)``. Prototypes are
    valid pyramids whatever the optimiser does. They start at random, or by :func:`ssnet_torch.fit` from sampled images.

    Args:
        in_channels: C.
        levels: How many grids the pyramids have.
        num_prototypes: The output's width. With 0 the layer has no parameters and serves :meth:`gram` only.
        standardize: Whether each image's similarities get a mean of 0 and a variance of 1. The kernel's own values
            lie so close together that a linear head hardly learns from them.

    Example:
        >>> layer = SpatialPyramidMatchKernel(8, num_prototypes=16)
        >>> layer(torch.rand(2, 8, 5, 7)).shape
        torch.Size([2, 16])
        >>> layer.gram(torch.rand(2, 8, 5, 7), torch.rand(3, 8, 9, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self, in_channels: int, levels: int = 3, num_prototypes: int = 256, *, standardize: bool = True
    ) -> None:
        super().__init__(max_samples=num_prototypes, random_start=True)
        if num_prototypes < 0 or (standardize and num_prototypes in (1, 2)):
            raise ValueError(f"Use 3 or more prototypes, or 1 or 2 with standardize=False; got {num_prototypes}.")
        self.in_channels, self.levels, self.standardize = in_channels, levels, standardize
        self.out_features = num_prototypes
        start = torch.randn(num_prototypes, finest_side(levels) ** 2, in_channels) / _GAIN
        self.logits = nn.Parameter(start) if num_prototypes else None
        if num_prototypes:
            self.remember_start()

    def prototypes(self) -> Tensor:
        """The prototypes, one a row, laid out and scaled as by :func:`~ssnet_torch.functional.spatial_pyramid`."""
        if self.logits is None:
            raise ValueError("This layer has no prototypes: call gram(maps, others), or set num_prototypes.")
        return stack_levels((_GAIN * widen(self.logits)).flatten(1).softmax(1).view_as(self.logits), self.levels)

    def forward(self, maps: Tensor, mask: Tensor | None = None) -> Tensor:
        pyramids = _pyramid(self, maps, mask)
        self.observe(pyramids)
        scores = intersection_kernel(pyramids, self.prototypes())
        return F.layer_norm(scores, (self.out_features,), eps=1e-8) if self.standardize else scores

    def gram(
        self, maps: Tensor, others: Tensor | None = None, mask: Tensor | None = None, other_mask: Tensor | None = None
    ) -> Tensor:
        """The ``(n, m)`` kernel values, in [0, 1], between n maps and m of any other size; by default the same ones."""
        a = _pyramid(self, maps, mask)
        b = a if others is None else _pyramid(self, others, other_mask)
        return intersection_kernel(a, b)

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        if self.logits is None:
            return
        count, width = self.logits.flatten(1).shape
        order = torch.randperm(len(rows), generator=generator, device=rows.device)
        cells = F.normalize(rows[order.repeat(-(-count // len(rows)))[:count], -width:].clamp(min=0), p=1)
        # Entries near zero hardly grow, so half the mass is spread out; at random, to part copies of one image.
        floor = torch.empty_like(cells).uniform_(0.5, 1.5, generator=generator) / width
        logits = (cells + floor).log()
        self.logits.copy_((logits - logits.mean(1, keepdim=True)).view_as(self.logits) / _GAIN)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, levels={self.levels}, num_prototypes={self.out_features}"


def _pyramid(layer: SpatialPyramidPool | SpatialPyramidMatchKernel, maps: Tensor, mask: Tensor | None) -> Tensor:
    check_maps(layer, maps, layer.in_channels)
    return spatial_pyramid(maps, layer.levels, mask)


class PyramidPool(nn.Module):
    """Pool the codes in ``LocalFeatures`` over pyramids of space, dominant angle and colour, joined end to end.

    The pyramids share their first level, the whole image, so one level (or none) means no pyramid of that kind.
    In place of a number of levels, a sequence gives the divisions at each, such as ``(1, 2, 3)``.

    Args:
        in_features: C. The output is ``(B, num_cells * C)``, with each cell's channels together.
        spatial_levels: Grids of side 1, 2, 4, ...
        angle_levels: 1, 2, 4, ... directions.
        color_levels: 1, 3, 7, ... steps along each of the two opponent colour axes.
        reduce: ``"mean"`` or ``"max"`` over a cell. An empty cell gives zeros.

    Example:
        >>> PyramidPool(100, spatial_levels=3, angle_levels=5).num_cells
        51
    """

    def __init__(
        self,
        in_features: int,
        *,
        spatial_levels: int | Sequence[int] = 3,
        angle_levels: int | Sequence[int] = 1,
        color_levels: int | Sequence[int] = 1,
        reduce: Literal["mean", "max"] = "mean",
    ) -> None:
        super().__init__()
        check_reduce(reduce)
        self.in_features, self.reduce = in_features, reduce
        self.sides = [1, *_divisions(spatial_levels, lambda level: 2**level)]
        self.angle_bins = _divisions(angle_levels, lambda level: 2**level)
        self.color_bins = _divisions(color_levels, lambda level: 2 ** (level + 1) - 1)
        self.num_cells = sum(side**2 for side in self.sides) + sum(self.angle_bins) + 2 * sum(self.color_bins)
        self.out_features = self.num_cells * in_features

    def partitions(self, features: LocalFeatures) -> list[tuple[Tensor, int]]:
        """Each level's ``(B, N)`` regions and their count, in the output's order. The features' values are not read."""
        return [
            *[(spatial_partition(features, side), side**2) for side in self.sides],
            *[(angle_partition(features, bins), bins) for bins in self.angle_bins],
            *[(region, bins) for bins in self.color_bins for region in color_partitions(features, bins)],
        ]

    def forward(self, features: LocalFeatures) -> Tensor:
        check_width(self, features.values, self.in_features)
        return pool_partitions(widen(features.values), self.partitions(features), self.reduce).flatten(1)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, sides={self.sides}, angle_bins={self.angle_bins}, color_bins={self.color_bins}, "
            f"reduce={self.reduce!r}"
        )


def _divisions(levels: int | Sequence[int], at_level: Callable[[int], int]) -> list[int]:
    """The divisions of the levels below the whole image."""
    if levels < 0 if isinstance(levels, int) else any(count < 1 for count in levels):
        raise ValueError(f"Expected a number of levels, or positive divisions for each level; got {levels}.")
    counts = [at_level(level) for level in range(levels)] if isinstance(levels, int) else levels
    return [count for count in counts if count > 1]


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
