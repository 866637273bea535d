"""Dense SIFT at several scales, from images of any sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures, join_scales
from ssnet_torch.functional.features.dense_sift import dense_sift_scales, grid_length
from ssnet_torch.functional.features.images import Images, padded_at_own_size
from ssnet_torch.functional.features.sift_variants import log_contrast, mirrored


class DenseSIFT(nn.Module):
    """:func:`~ssnet_torch.functional.dense_sift` for each of ``bin_sizes``, joined along N.

    Images are shrunk to at most ``max_side``, and a side too short for the largest bin is stretched.

    Args:
        mirror: Whether patches in the right half of the image are described as their mirror images.
        contrast: If above 0, a last value holds the logarithm of the patch's mean gradient, which SIFT's normalisation
            discards, and this is its weight. It is 0 for a flat patch.

    Example:
        >>> features = DenseSIFT()([torch.rand(3, 32, 48), torch.rand(3, 1, 1)])
        >>> features.values.shape, features.mask.sum(1)
        (torch.Size([2, 89, 128]), tensor([89, 21]))
    """

    def __init__(
        self,
        step: int = 4,
        bin_sizes: Sequence[int] = (4, 6, 8),
        *,
        root: bool = True,
        opponent: bool = False,
        rotation_invariant: bool = False,
        mirror: bool = False,
        contrast: float = 0.0,
        max_side: int = 320,
        min_contrast: float = 1e-4,
    ) -> None:
        super().__init__()
        if not bin_sizes or min(step, *bin_sizes) < 1:
            raise ValueError(f"Expected a step and one or more bin_sizes of at least 1, got {step} and {bin_sizes}.")
        if mirror and rotation_invariant:
            raise ValueError("mirror needs upright descriptors: switch it or rotation_invariant off.")
        self.min_side = 3 * max(bin_sizes) + 1
        if max_side < self.min_side:
            raise ValueError(f"A bin size of {max(bin_sizes)} needs a max_side of {self.min_side}, got {max_side}.")
        self.step, self.bin_sizes, self.max_side, self.min_contrast = step, tuple(bin_sizes), max_side, min_contrast
        self.root, self.opponent, self.rotation_invariant = root, opponent, rotation_invariant
        self.mirror, self.contrast, self.needed_side = mirror, contrast, max_side
        self.out_features = (384 if opponent else 128) + bool(contrast)

    def forward(self, images: Images) -> LocalFeatures:
        return padded_at_own_size(self._extract, self._count, images, self.max_side, self.min_side)

    def _count(self, height: int, width: int) -> int:
        return sum(grid_length(height, self.step, n) * grid_length(width, self.step, n) for n in self.bin_sizes)

    def _extract(self, images: Tensor, sizes: Tensor | None = None) -> LocalFeatures:
        settings = self.root, self.opponent, self.rotation_invariant, self.min_contrast
        features = join_scales(dense_sift_scales(images, self.step, self.bin_sizes, *settings, sizes))
        values = features.values
        if self.mirror:
            values = torch.where(features.xy[..., :1] > 0.5, mirrored(values), values)
        if self.contrast:
            contrast = log_contrast(images, self.step, self.bin_sizes)
            values = torch.cat([values, self.contrast * contrast[..., None]], dim=2)
        return features.replace(values=values)

    def extra_repr(self) -> str:
        return (
            f"step={self.step}, bin_sizes={self.bin_sizes}, root={self.root}, opponent={self.opponent}, "
            f"rotation_invariant={self.rotation_invariant}, mirror={self.mirror}, contrast={self.contrast}, "
            f"max_side={self.max_side}, min_contrast={self.min_contrast}"
        )
