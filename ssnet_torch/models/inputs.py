"""Feed images, as they are read from files, to any classifier."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images, resize
from ssnet_torch.models.model import ImageModel
from ssnet_torch.nn.backbones.backbone import IMAGENET
from ssnet_torch.runtime.modes import uncompiled


def prepare(model: nn.Module, images: Images) -> Any:
    """The input that a model expects, from a list of images or a uint8 batch.

    Recipes resize and normalise for themselves. Other models get the size, mean and spread of their ``pretrained_cfg``,
    or else ImageNet's. A batch of floats is taken to be the model's input already.
    """
    model = uncompiled(model)
    if isinstance(model, ImageModel) or (isinstance(images, Tensor) and images.dtype != torch.uint8):
        return images
    config: dict[str, Any] = IMAGENET | getattr(model, "pretrained_cfg", {})
    batch = resize(images, tuple(config["input_size"][-2:]))
    mean, std = (batch.new_tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    return (batch - mean) / std


def needs_preparing(model: nn.Module, inputs: Any) -> bool:
    """Whether these are images as they were read, and nothing in the module resizes and normalises them itself."""
    if isinstance(inputs, Tensor):
        raw = inputs.dtype == torch.uint8 and inputs.ndim == 4
    else:
        raw = isinstance(inputs, list | tuple) and all(isinstance(x, Tensor) and x.ndim == 3 for x in inputs)
    return raw and not any(hasattr(part, "needed_side") for part in model.modules())
