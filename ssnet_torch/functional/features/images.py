"""Bring images of any sizes into the batches that stages work on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures, join_images, move_padding_last
from ssnet_torch.functional.core.precision import widen

Images = Tensor | Sequence[Tensor]
"""One ``(B, 3, H, W)`` tensor, or a list of ``(3, H, W)`` of any sizes; uint8, or floats in [0, 1]."""

_STACKED_VALUES = 2**27


def check_range(images: Tensor) -> None:
    """Refuse float images that were normalised already, or that run to 255."""
    if images.is_floating_point() and images.numel():
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if not (math.isfinite(low) and math.isfinite(high)):
            return check_range(images.detach().nan_to_num(0, 0, 0))
        # The margin lets through the overshoot of bicubic resizing.
        if low < -0.25 or high > 1.25:
            raise ValueError(
                f"Float images must lie in [0, 1], but these run from {low:.2f} to {high:.2f}. If they are "
                "normalised already, leave that step out; if they run to 255, pass uint8 or divide by 255."
            )


def as_floats(images: Tensor) -> Tensor:
    """uint8 or float images as floats in [0, 1], of at least single precision."""
    return images / 255 if images.dtype == torch.uint8 else widen(images)


def _positions_by(keys: Sequence[Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return groups


def constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """Numbers in the dtype and on the device of another tensor, without waiting for that device."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def image_sides(images: Tensor, sizes: Tensor | None) -> tuple[Tensor, ...]:
    """The ``(B, 1)`` heights and widths of images that were padded from ``(B, 2)`` sizes; ``(1, 1)`` without sizes."""
    return (constant([list(images.shape[-2:])], images) if sizes is None else sizes).split(1, dim=1)


def resize(images: Images, size: tuple[int, int]) -> Tensor:
    """Stretch images to one ``(height, width)``, giving ``(B, 3, height, width)`` floats in [0, 1]."""
    if not isinstance(images, Tensor):
        # On a GPU, images of one shape share their launches. On the CPU, stacking them would only cost a copy.
        resized: dict[int, Tensor] = {}
        for shape, group in _positions_by([(image.shape, image.dtype) for image in images]).items():
            step = 1 if images[0].is_cpu else max(1, _STACKED_VALUES // shape[0].numel())
            for part in (group[start : start + step] for start in range(0, len(group), step)):
                stack = images[part[0]][None] if len(part) == 1 else torch.stack([images[i] for i in part])
                resized.update(zip(part, resize(stack, size).unbind(), strict=True))
        return torch.stack([resized[position] for position in range(len(images))])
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
    groups = _positions_by([own_size(image.shape[-2], image.shape[-1], max_side, min_side) for image in images])
    features = [extract(resize([images[position] for position in group], size)) for size, group in groups.items()]
    return join_images(features, list(groups.values()))


def padded_at_own_size(
    extract: Callable[..., LocalFeatures],
    count: Callable[[int, int], int],
    images: Images,
    max_side: int,
    min_side: int,
) -> LocalFeatures:
    """:func:`at_own_size`, but a GPU takes all the sizes in one batch, padded by repeating the last row and column.

    Args:
        extract: Given the batch and its images' ``(B, 2)`` heights and widths, it masks what lies in the padding.
        count: The most features that an image of a height and a width has.
    """
    if isinstance(images, Tensor) or images[0].is_cpu or len({image.shape for image in images}) == 1:
        return at_own_size(extract, images, max_side, min_side)
    sizes = [own_size(image.shape[-2], image.shape[-1], max_side, min_side) for image in images]
    height, width = (max(sides) for sides in zip(*sizes, strict=True))
    batch = torch.cat(
        [
            F.pad(resize(image[None], size), (0, width - size[1], 0, height - size[0]), mode="replicate")
            for image, size in zip(images, sizes, strict=True)
        ]
    )
    return move_padding_last(extract(batch, constant(sizes, batch)), max(count(*size) for size in sizes))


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
