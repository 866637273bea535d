"""The input that a network expects: its size, its channels and their statistics."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.nn.backbones.readers import family

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}


def input_config(net: Any) -> dict[str, Any]:
    """A network's ``pretrained_cfg``, or what a transformers model's image processor says; ImageNet's otherwise."""
    processor: dict[str, Any] = {}
    if family(net) == "transformers" and net.name_or_path:
        from transformers import ImageProcessingMixin

        with contextlib.suppress(OSError):  # Not every model is published with one.
            processor = ImageProcessingMixin.get_image_processor_dict(net.name_or_path)[0]
    found = {key: tuple(processor[f"image_{key}"]) for key in ("mean", "std") if processor.get(f"image_{key}")}
    if size := processor.get("crop_size") or processor.get("size"):
        side = size if isinstance(size, int) else min(filter(None, size.values()))
        found["input_size"] = (3, side, side)
    return IMAGENET | found | getattr(net, "pretrained_cfg", {})


def input_channels(net: Any) -> int:
    """How many channels a network takes, also where its first convolution was replaced."""
    declared = getattr(net, "in_chans", None) or getattr(getattr(net, "config", None), "num_channels", None)
    stem = next((part for part in net.modules() if isinstance(part, nn.Conv2d | nn.Linear)), None)
    # Some stems first move 2 x 2 blocks of pixels into the channels.
    if not isinstance(stem, nn.Conv2d) or (declared and stem.in_channels % (4 * declared) == 0):
        return declared or 3
    return stem.in_channels


def normalize(images: Tensor, mean: Tensor, std: Tensor, channels: int) -> Tensor:
    """Turn images in [0, 1] into a network's input. The ``(C, 1, 1)`` statistics are repeated for further bands."""
    if channels == 1:
        images = images.mean(1, keepdim=True)
    elif images.shape[1] not in (1, channels):
        raise ValueError(
            f"This backbone takes images of {channels} channels, and these have {images.shape[1]}. "
            f"Image files are read as RGB: pass tensors of shape (B, {channels}, H, W)."
        )
    mean, std = (for_channels(values, channels) for values in (mean, std))
    return torch.addcmul(-mean / std, images, 1 / std)


def for_channels(statistics: Tensor, channels: int) -> Tensor:
    """``(C, 1, 1)`` statistics, cut short or repeated to as many channels."""
    return statistics if len(statistics) == channels else statistics.repeat(channels, 1, 1)[:channels]
