"""Bring images of any sizes into the batches that stages work on."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, join_images
from ssnet_torch.functional.core.precision import widen

Images = Tensor | Sequence[Tensor]
"""One ``(B, 3, H, W)`` tensor, or a list of ``(3, H, W)`` of any sizes; uint8, or floats in [0, 1]."""


def check_range(images: Tensor) -> None:
    """Refuse float images that were normalised already, or that run to 255."""
    if images.is_floating_point() and images.numel():
        low, high = (float(value) for value in images.detach().nan_to_num(0, 0, 0).aminmax())
        # The margin lets through the overshoot of bicubic resizing.
        if low < -0.25 or high > 1.25:
            raise ValueError(
                f"Float images must lie in [0, 1], but these run from {low:.2f} to {high:.2f}. The model normalises "
                "them itself: if they are normalised already, leave that step out; if they run to 255, pass uint8."
            )


def as_floats(images: Tensor) -> Tensor:
    """uint8 or float images as floats in [0, 1], of at least single precision."""
    return images / 255 if images.dtype == torch.uint8 else widen(images)


def resize(images: Images, size: tuple[int, int]) -> Tensor:
    """Stretch images to one ``(height, width)``, giving ``(B, 3, height, width)`` floats in [0, 1]."""
    if not isinstance(images, Tensor):
        return torch.cat([resize(image[None], size) for image in images])
    images = as_floats(images.contiguous())  # Images with channels last resize at half the speed.
    if tuple(images.shape[-2:]) == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def own_size(height: int, width: int, max_side: int, min_side: int = 1) -> tuple[int, int]:
    """An image's size once shrunk to at most ``max_side``, with any side under ``min_side`` stretched to that.

    Example:
        >>> own_size(3000, 4000, max_side=640)
        (480, 640)
    """
    factor = min(1.0, max_side / max(height, width))
    return max(min_side, round(height * factor)), max(min_side, round(width * factor))


def at_own_size(
    extract: Callable[[Tensor], LocalFeatures], images: Images, max_side: int, min_side: int = 1
) -> LocalFeatures:
    """Extract features from images at their own size, in groups of equal size, since padding would change them."""
    if isinstance(images, Tensor):
        return extract(resize(images, own_size(images.shape[-2], images.shape[-1], max_side, min_side)))
    groups: dict[tuple[int, int], list[int]] = {}
    for position, image in enumerate(images):
        groups.setdefault(own_size(image.shape[-2], image.shape[-1], max_side, min_side), []).append(position)
    features = [extract(resize([images[position] for position in group], size)) for size, group in groups.items()]
    return join_images(features, list(groups.values()))


def crop_regions(images: Tensor, labels: Tensor, chosen: Tensor, side: int) -> Tensor:
    """The ``(B * S, 3, side, side)`` boxes around the ``(B, S)`` chosen regions of ``(B, h, w)`` labels."""
    inside = labels[:, None] == chosen[..., None, None]
    steps = (torch.arange(side, device=images.device, dtype=images.dtype) + 0.5) / side

    def span(used: Tensor) -> Tensor:
        start, stop = used.int().argmax(2, keepdim=True), used.shape[2] - used.flip(2).int().argmax(2, keepdim=True)
        return 2 * (start + steps * (stop - start)) / used.shape[2] - 1

    grid = torch.stack(torch.broadcast_tensors(span(inside.any(2))[:, :, None], span(inside.any(3))[..., None]), dim=-1)
    crops = F.grid_sample(images, grid.flatten(1, 2), padding_mode="border", align_corners=False)
    return crops.unflatten(2, (-1, side)).transpose(1, 2).flatten(0, 1)
