"""Feed images, as they are read from files, to any classifier."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images, resize
from ssnet_torch.models.model import ImageModel, Model
from ssnet_torch.nn.backbones.preprocessing import IMAGENET, input_channels, normalize
from ssnet_torch.runtime.modes import uncompiled


def prepare(model: nn.Module, images: Images) -> Any:
    """The input that a model expects, from a list of images or a uint8 batch.

    Recipes resize and normalise for themselves. Other models get the size, mean and spread of their ``pretrained_cfg``,
    or else ImageNet's. A batch of floats is taken to be the model's input already.
    """
    model = uncompiled(model)
    if isinstance(model, ImageModel) or (isinstance(images, Tensor) and images.dtype != torch.uint8):
        return images
    config = expected_input(model)
    channels, *size = config["input_size"]
    batch = resize(images, (size[0], size[1]))
    mean, std = (batch.new_tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    return normalize(batch, mean, std, channels)


def expected_input(model: nn.Module) -> dict[str, Any]:
    """The ``mean``, ``std`` and ``input_size`` of a classifier, or of the model from ``replace_head`` that it wraps."""
    ours: Any = next((part for part in model.modules() if isinstance(part, Model)), None)
    if not hasattr(ours, "pretrained_cfg"):
        config: dict[str, Any] = IMAGENET | getattr(model, "pretrained_cfg", {})
        channels = input_channels(model) if hasattr(model, "pretrained_cfg") else 3
        return config | {"input_size": (channels, *config["input_size"][-2:])}
    # A network may have been built for another size or other channels than its weights were trained on.
    size = ours.backbone.usual_shape if ours.backbone.fixed_size else ours.pretrained_cfg["input_size"][-2:]
    return ours.pretrained_cfg | {"input_size": (ours.backbone.in_channels, *size)}


def needs_preparing(model: nn.Module, inputs: Any) -> bool:
    """Whether these are images as they were read, and nothing in the module resizes and normalises them itself."""
    if isinstance(inputs, Tensor):
        raw = inputs.dtype == torch.uint8 and inputs.ndim == 4
    else:
        raw = isinstance(inputs, list | tuple) and all(isinstance(x, Tensor) and x.ndim == 3 for x in inputs)
    return raw and not any(hasattr(part, "needed_side") for part in model.modules())
