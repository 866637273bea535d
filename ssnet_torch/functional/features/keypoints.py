"""Difference-of-Gaussian key points, and a filter that keeps the most important (RoI-BoW)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.precision import full_precision
from ssnet_torch.functional.features.images import image_sides

_SIGMAS = tuple(0.8 * 2 ** (level / 2) for level in range(6))


@full_precision
def dog_keypoints(images: Tensor, threshold: float = 0.01) -> Tensor:
    """``(B, H, W)``: the strength of each extremum of the difference of Gaussians over space and scale, and else 0.

    Args:
        images: ``(B, 3, H, W)`` in [0, 1], at least 3 x 3.
        threshold: The strength that a key point must exceed, as a share of the range of grey.

    Example:
        >>> image = torch.zeros(1, 3, 20, 30)
        >>> image[..., 8:13, 18:23] = 1
        >>> divmod(int(dog_keypoints(image).argmax()), 30)
        (10, 20)
    """
    from kornia.color import rgb_to_grayscale
    from kornia.filters import gaussian_blur2d

    grey = rgb_to_grayscale(images.detach())
    blurs = [gaussian_blur2d(grey, 2 * math.ceil(3 * sigma) + 1, (sigma, sigma), "replicate") for sigma in _SIGMAS]
    response = torch.cat(blurs, dim=1).diff(dim=1)
    inner = response[:, 1:-1, 1:-1, 1:-1]
    extreme = torch.where(inner > 0, inner == _largest_around(response), -inner == _largest_around(-response))
    return F.pad(torch.where(extreme & (inner.abs() > threshold), inner.abs(), 0).amax(1), (1, 1, 1, 1))


def _largest_around(x: Tensor) -> Tensor:
    """The maximum of each whole 3 x 3 x 3 block, an axis at a time."""
    for axis in (1, 2, 3):
        before, middle, after = (x.narrow(axis, start, x.shape[axis] - 2) for start in range(3))
        x = before.maximum(middle).maximum(after)
    return x


@full_precision
def filter_keypoints(
    strength: Tensor, count: int, center_bias: float = 20.0, sizes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Keep the key points that have many strong neighbours and lie near the centre, as those of a subject do.

    A point's importance is the sum of the roots of all points' strengths, under a Gaussian about it whose deviation is
    an eighth of the image's longer side, times ``exp(-center_bias * d ** 2)``. There d is its distance from the centre,
    with each side taken as 1.

    Args:
        strength: ``(B, H, W)``, from :func:`dog_keypoints`.
        count: The most points to keep.
        center_bias: 0 treats all places alike.
        sizes: The ``(B, 2)`` heights and widths of images that were padded by repeating their last row and column.

    Returns:
        ``(B, N, 2)`` int64 pixels, x first and the most important first, and a ``(B, N)`` mask of those that are key
        points. N is ``count``, or ``H * W`` if that is less.

    Example:
        >>> strength = torch.zeros(1, 9, 9)
        >>> strength[0, 0, 0], strength[0, 4, 5] = 1, 1
        >>> filter_keypoints(strength, 1)
        (tensor([[[5, 4]]]), tensor([[True]]))
    """
    _, height, width = strength.shape
    y, x = (torch.arange(side, dtype=strength.dtype, device=strength.device) for side in (height, width))
    tall, wide = (side[..., None] for side in image_sides(strength, sizes))
    if sizes is not None:
        strength = torch.where((y[:, None] < tall - 1) & (x < wide - 1), strength, 0)
    down, across = (torch.exp(-0.5 * ((axis[:, None] - axis) * 8 / tall.maximum(wide)) ** 2) for axis in (y, x))
    off_center = ((y[:, None] + 0.5) / tall - 0.5) ** 2 + ((x + 0.5) / wide - 0.5) ** 2
    importance = (down @ strength.sqrt() @ across).log() - center_bias * off_center
    kept = torch.where(strength > 0, importance, -torch.inf).flatten(1).topk(min(count, height * width))
    return torch.stack([kept.indices % width, kept.indices // width], dim=2), kept.values > -torch.inf
