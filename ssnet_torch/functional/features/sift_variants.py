"""What can be added to dense SIFT: mirror invariance, and the contrast that its normalisation discards."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.normalize import safe_sqrt

# A gradient of about one 8-bit level a pixel, below which contrast is mostly noise.
_FAINT = 0.003


def mirrored(values: Tensor) -> Tensor:
    """``(B, N, C)`` descriptors in a mirror, which reverses each row of cells and takes the angle t to pi - t."""
    order = torch.arange(values.shape[2], device=values.device).view(-1, 4, 8).flip(1, 2).roll(5, 2)
    return values.gather(2, order.flatten().expand_as(values))


def log_contrast(images: Tensor, step: int, bin_sizes: Sequence[int]) -> Tensor:
    """``(B, N)``, from the gradients in the square that the centres of each patch's cells span."""
    grey = images.mean(1, keepdim=True)
    square = grey.diff(dim=2)[..., :-1].square() + grey.diff(dim=3)[..., :-1, :].square()
    lengths = safe_sqrt(square)
    means = [F.avg_pool2d(F.avg_pool2d(lengths, (3 * n, 1), (step, 1)), (1, 3 * n), (1, step)) for n in bin_sizes]
    return (torch.cat([mean.flatten(1) for mean in means], dim=1) / _FAINT).log1p()
