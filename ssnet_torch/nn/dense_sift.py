"""Dense SIFT at several scales, from images of any sizes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.dense_sift import dense_sift_scales
from ssnet_torch.functional.features import LocalFeatures, join_scales
from ssnet_torch.functional.images import Images, at_own_size
from ssnet_torch.functional.normalize import safe_rsqrt

# A gradient of about one 8-bit level a pixel, below which contrast is mostly noise.
_FAINT = 0.003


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
        self.mirror, self.contrast = mirror, contrast
        self.out_features = (384 if opponent else 128) + bool(contrast)

    def forward(self, images: Images) -> LocalFeatures:
        return at_own_size(self._extract, images, self.max_side, self.min_side)

    def _extract(self, images: Tensor) -> LocalFeatures:
        settings = self.root, self.opponent, self.rotation_invariant, self.min_contrast
        features = join_scales(dense_sift_scales(images, self.step, self.bin_sizes, *settings))
        values = features.values
        if self.mirror:
            values = torch.where(features.xy[..., :1] > 0.5, _mirrored(values), values)
        if self.contrast:
            contrast = _log_contrast(images, self.step, self.bin_sizes)
            values = torch.cat([values, self.contrast * contrast[..., None]], dim=2)
        return features.replace(values=values)

    def extra_repr(self) -> str:
        return (
            f"step={self.step}, bin_sizes={self.bin_sizes}, root={self.root}, opponent={self.opponent}, "
            f"rotation_invariant={self.rotation_invariant}, mirror={self.mirror}, contrast={self.contrast}, "
            f"max_side={self.max_side}, min_contrast={self.min_contrast}"
        )


def _mirrored(values: Tensor) -> Tensor:
    """A mirror reverses each row of cells, and takes the angle t to pi - t."""
    order = torch.arange(values.shape[2], device=values.device).view(-1, 4, 8).flip(1, 2).roll(5, 2)
    return values.gather(2, order.flatten().expand_as(values))


def _log_contrast(images: Tensor, step: int, bin_sizes: Sequence[int]) -> Tensor:
    """``(B, N)``, from the gradients in the square that the centres of each patch's cells span."""
    grey = images.mean(1, keepdim=True)
    square = grey.diff(dim=2)[..., :-1].square() + grey.diff(dim=3)[..., :-1, :].square()
    lengths = square * safe_rsqrt(square)
    means = [F.avg_pool2d(F.avg_pool2d(lengths, (3 * n, 1), (step, 1)), (1, 3 * n), (1, step)) for n in bin_sizes]
    return (torch.cat([mean.flatten(1) for mean in means], dim=1) / _FAINT).log1p()
