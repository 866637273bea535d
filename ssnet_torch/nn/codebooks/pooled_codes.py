"""The classic image descriptor: encode local features, pool the codes over a pyramid, and normalise."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.codebooks.codes import Partitions, mix_regions
from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.core.normalize import intra_normalize, l1_normalize, l2_normalize, power_normalize
from ssnet_torch.functional.pyramids.partitions import step_partition
from ssnet_torch.nn.codebooks.encoder import Encoder, Reduce, ResidualEncoder
from ssnet_torch.nn.pyramids.pyramid import PyramidPool

_SALIENCY_STEPS = 4


class PooledCodes(nn.Module):
    """Map ``LocalFeatures`` to ``(B, cells * F)`` descriptors, without forming a code for each feature.

    Args:
        encoder: Gives codes of width F.
        reduce: ``"mean"`` or ``"max"`` over a cell.
        alpha: The exponent of power normalisation.
        intra: For Fisher vectors and VLAD, each codeword's terms are then divided by this power of their length, so
            that 1 gives every codeword the same say.
        norm: ``"whole"`` scales the result to unit length. ``"levels"`` first gives each cell of a level one length,
            and each level too. ``"histogram"`` gives every cell the same sum of magnitudes, and the result a sum of 1.
        spatial_levels, angle_levels, color_levels: See :class:`PyramidPool`.
        bands: If above 1, a further level has this many horizontal bands, from the top down.
        salient: If above 0, a last cell holds the salient features, and this is its weight. Features are pooled in
            four steps of saliency, and each step counts as the sum of its features' squared saliencies.

    Example:
        >>> from ssnet_torch.functional.core.local_features import flatten_maps
        >>> from ssnet_torch.nn.codebooks.vlad import VLAD
        >>> PooledCodes(VLAD(8, 4, random_start=True), spatial_levels=2)(flatten_maps(torch.rand(2, 8, 6, 6))).shape
        torch.Size([2, 160])
    """

    def __init__(
        self,
        encoder: Encoder,
        *,
        reduce: Reduce = "mean",
        alpha: float = 1.0,
        intra: float = 0.0,
        norm: str = "levels",
        spatial_levels: int | Sequence[int] = 1,
        angle_levels: int | Sequence[int] = 1,
        color_levels: int | Sequence[int] = 1,
        bands: int = 1,
        salient: float = 0.0,
    ) -> None:
        super().__init__()
        if norm not in ("levels", "whole", "histogram"):
            raise ValueError(f"Unknown norm {norm!r}: choose 'levels', 'whole' or 'histogram'.")
        if intra and not (0 < intra <= 1 and isinstance(encoder, ResidualEncoder)):
            raise ValueError(f"intra must lie in [0, 1], and be 0 except for Fisher vectors and VLAD; got {intra}.")
        if bands < 1:
            raise ValueError(f"bands must be at least 1, which is the whole image; got {bands}.")
        self.encoder, self.alpha, self.intra, self.norm = encoder, alpha, intra, norm
        self.bands, self.salient = bands, salient
        self.pyramid = PyramidPool(
            encoder.out_features,
            spatial_levels=spatial_levels,
            angle_levels=angle_levels,
            color_levels=color_levels,
            reduce=reduce,
        )
        self.out_features = (
            self.pyramid.num_cells + (bands if bands > 1 else 0) + bool(salient)
        ) * encoder.out_features

    def forward(self, features: LocalFeatures) -> Tensor:
        partitions = self.pyramid.partitions(features)
        if self.bands > 1:
            partitions.append((step_partition(features.xy[..., 1], features.mask, self.bands), self.bands))
        counts = [count for _, count in partitions]
        if self.salient:
            cells, counts = self._pool_with_salient(features, partitions), [*counts, 1]
        else:
            cells = self.encoder.pool_partitions(features.values, partitions, self.pyramid.reduce)
        cells = power_normalize(cells, self.alpha)
        if self.intra:
            terms = cells.unflatten(2, (-1, self.encoder.num_codewords, self.encoder.in_features))
            cells = intra_normalize(terms, self.intra).flatten(2)
        normalize = l1_normalize if self.norm == "histogram" else l2_normalize
        weights = [count**-0.5 if self.norm == "levels" else 1.0 for count in counts]
        weights[-1] *= self.salient or 1
        levels = (cells if self.norm == "whole" else normalize(cells)).split(counts, dim=1)
        return normalize(
            torch.cat([weight * level for weight, level in zip(weights, levels, strict=True)], 1).flatten(1)
        )

    def _pool_with_salient(self, features: LocalFeatures, partitions: Partitions) -> Tensor:
        if features.weight is None:
            raise ValueError("These features have no saliency: pass them through SalientFeatures first.")
        # Steps, rather than a weight for each feature, let the encoders' own fast pooling do the work.
        steps = step_partition(features.weight, features.mask, _SALIENCY_STEPS)
        partitions = [*partitions, (steps, _SALIENCY_STEPS)]
        cells = self.encoder.pool_partitions(features.values, partitions, self.pyramid.reduce)
        squares = torch.where(features.mask, features.weight, 0).square()
        salient = mix_regions(cells[:, -_SALIENCY_STEPS:], steps, squares)
        return torch.cat([cells[:, :-_SALIENCY_STEPS], salient], dim=1)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, intra={self.intra}, norm={self.norm!r}, bands={self.bands}, salient={self.salient}"
