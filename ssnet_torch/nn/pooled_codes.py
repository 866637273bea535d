"""The classic image descriptor: encode local features, pool the codes over a pyramid, and normalise."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.functional.normalize import l2_normalize, power_normalize
from ssnet_torch.nn.encoder import Encoder, Reduce
from ssnet_torch.nn.pyramid import PyramidPool


class PooledCodes(nn.Module):
    """Map ``LocalFeatures`` to ``(B, cells * F)`` descriptors, without forming a code for each feature.

    Args:
        encoder: Gives codes of width F.
        reduce: ``"mean"`` or ``"max"`` over a cell.
        alpha: The exponent of power normalisation.
        norm: ``"whole"`` scales the result to unit length. ``"levels"`` first gives each cell of a level one length,
            and each level too. ``"histogram"`` gives every cell the same sum of magnitudes, and the result a sum of 1.
        spatial_levels, angle_levels, color_levels: See :class:`PyramidPool`.
        salient: If above 0, a last cell holds the features of at least the image's mean saliency, and this is its
            weight.

    Example:
        >>> from ssnet_torch.functional.features import flatten_maps
        >>> from ssnet_torch.nn.vlad import VLAD
        >>> PooledCodes(VLAD(8, 4, random_start=True), spatial_levels=2)(flatten_maps(torch.rand(2, 8, 6, 6))).shape
        torch.Size([2, 160])
    """

    def __init__(
        self,
        encoder: Encoder,
        *,
        reduce: Reduce = "mean",
        alpha: float = 1.0,
        norm: str = "levels",
        spatial_levels: int | Sequence[int] = 1,
        angle_levels: int | Sequence[int] = 1,
        color_levels: int | Sequence[int] = 1,
        salient: float = 0.0,
    ) -> None:
        super().__init__()
        if norm not in ("levels", "whole", "histogram"):
            raise ValueError(f"Unknown norm {norm!r}: choose 'levels', 'whole' or 'histogram'.")
        self.encoder, self.alpha, self.norm, self.salient = encoder, alpha, norm, salient
        self.pyramid = PyramidPool(
            encoder.out_features,
            spatial_levels=spatial_levels,
            angle_levels=angle_levels,
            color_levels=color_levels,
            reduce=reduce,
        )
        self.out_features = (self.pyramid.num_cells + bool(salient)) * encoder.out_features

    def forward(self, features: LocalFeatures) -> Tensor:
        partitions = self.pyramid.partitions(features)
        if self.salient:
            partitions.append((_above_mean_saliency(features).long() - 1, 1))
        cells = self.encoder.pool_partitions(features.values, partitions, self.pyramid.reduce)
        cells = power_normalize(cells, self.alpha)
        normalize = _l1_normalize if self.norm == "histogram" else l2_normalize
        counts = [count for _, count in partitions]
        weights = [count**-0.5 if self.norm == "levels" else 1.0 for count in counts]
        weights[-1] *= self.salient or 1
        levels = (cells if self.norm == "whole" else normalize(cells)).split(counts, dim=1)
        return normalize(
            torch.cat([weight * level for weight, level in zip(weights, levels, strict=True)], 1).flatten(1)
        )

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, norm={self.norm!r}, salient={self.salient}"


def _l1_normalize(x: Tensor) -> Tensor:
    total = x.abs().sum(-1, keepdim=True)
    return x / torch.where(total == 0, 1, total)


def _above_mean_saliency(features: LocalFeatures) -> Tensor:
    if features.weight is None:
        raise ValueError("These features have no saliency: pass them through SalientFeatures first.")
    # Sums of integers are exact, so padding cannot move the mean across a whole superpixel's saliency.
    steps = torch.where(features.mask, 4096 * features.weight, 0).long()
    return features.mask & (steps * features.mask.sum(1, keepdim=True) >= steps.sum(1, keepdim=True))
