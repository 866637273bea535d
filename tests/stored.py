"""The networks and inputs of the models in tests/fixtures/format_1, which the release wrote."""

from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn
from torchvision import models

from tests.photos import labelled

FOLDER = Path(__file__).parent / "fixtures" / "format_1"


class Stages(nn.ModuleList):
    """Four maps, at strides of 4 to 32."""

    def __init__(self):
        super().__init__([nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 5, 2, 2), nn.Conv2d(5, 6, 2, 2), nn.Conv2d(6, 8, 2, 2)])

    def forward(self, x):
        return [x := layer(x).tanh() for layer in self]


NETWORKS = {
    "named": lambda: None,
    "stages": Stages,
    "wide": partial(nn.Conv2d, 3, 260, 2, stride=32),
    "timm": partial(timm.create_model, "convnext_atto", depths=(1, 1, 1, 1), dims=(4, 4, 8, 8), num_classes=3),
    "vit": partial(timm.create_model, "vit_tiny_patch16_224", img_size=64, embed_dim=8, depth=4, num_heads=2),
    "torchvision": partial(models.VisionTransformer, 64, 16, 3, 2, 8, 8, num_classes=3),
}


def inputs(model):
    """Two images of different sizes for a recipe, and a normalised batch for a model from ``replace_head``."""
    images = labelled(2, first=30)[0][2:4]
    if "recipe" in model.blueprint:
        return images
    return torch.cat([nn.functional.interpolate(image[None] / 64 - 2, (64, 64)) for image in images])
