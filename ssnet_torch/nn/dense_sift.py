"""Dense SIFT at several scales, from images of any sizes."""

from collections.abc import Sequence

from torch import Tensor, nn

from ssnet_torch.functional.dense_sift import dense_sift
from ssnet_torch.functional.features import LocalFeatures, join_scales
from ssnet_torch.functional.images import Images, at_own_size


class DenseSIFT(nn.Module):
    """:func:`~ssnet_torch.functional.dense_sift` for each of ``bin_sizes``, joined along N.

    Images are shrunk to at most ``max_side``, and a side too short for the largest bin is stretched.

    Example:
        >>> import torch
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
        max_side: int = 320,
        min_contrast: float = 1e-4,
    ) -> None:
        super().__init__()
        if not bin_sizes or min(step, *bin_sizes) < 1:
            raise ValueError(f"Expected a step and one or more bin_sizes of at least 1, got {step} and {bin_sizes}.")
        self.min_side = 3 * max(bin_sizes) + 1
        if max_side < self.min_side:
            raise ValueError(f"A bin size of {max(bin_sizes)} needs a max_side of {self.min_side}, got {max_side}.")
        self.step, self.bin_sizes, self.max_side, self.min_contrast = step, tuple(bin_sizes), max_side, min_contrast
        self.root, self.opponent, self.rotation_invariant = root, opponent, rotation_invariant
        self.out_features = 384 if opponent else 128

    def forward(self, images: Images) -> LocalFeatures:
        return at_own_size(self._extract, images, self.max_side, self.min_side)

    def _extract(self, images: Tensor) -> LocalFeatures:
        return join_scales(
            [
                dense_sift(
                    images,
                    self.step,
                    bin_size,
                    root=self.root,
                    opponent=self.opponent,
                    rotation_invariant=self.rotation_invariant,
                    min_contrast=self.min_contrast,
                )
                for bin_size in self.bin_sizes
            ]
        )

    def extra_repr(self) -> str:
        return (
            f"step={self.step}, bin_sizes={self.bin_sizes}, root={self.root}, opponent={self.opponent}, "
            f"rotation_invariant={self.rotation_invariant}, max_side={self.max_side}, min_contrast={self.min_contrast}"
        )
