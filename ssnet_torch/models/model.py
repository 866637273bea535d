"""The model that every recipe builds: images, then a descriptor, then optionally a head."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images, check_range
from ssnet_torch.models.labels import numbered
from ssnet_torch.nn.backbones.backbone import Backbone


@dataclasses.dataclass
class Method:
    """What a recipe returns.

    Attributes:
        stages: The named stages, in order, from images to ``(B, F)`` descriptors. The last knows ``out_features``.
        head: Builds the head from F and the number of classes.
    """

    stages: dict[str, nn.Module]
    head: Callable[[int, int], nn.Module]


class ImageModel(nn.Module):
    """Map images to ``(B, K)`` logits or, without classes, to ``(B, F)`` descriptors. Made by ``create_model``.

    Images are one ``(B, 3, H, W)`` tensor or a list of ``(3, H, W)`` of any sizes, uint8 or floats in [0, 1].

    Attributes:
        stages: An ``nn.Sequential`` from images to descriptors.
        head: From descriptors to logits.
        out_features: F.
        classes: The K class names.
        multilabel: Whether an image may have several classes.
        blueprint: The arguments that build this model again.
    """

    def __init__(self, method: Method, num_classes: int, blueprint: dict[str, Any]) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for name, stage in method.stages.items():
            self.stages.add_module(name, stage)
        self.out_features: int = self.stages[-1].out_features  # type: ignore[assignment]
        self.head = method.head(self.out_features, num_classes) if num_classes else nn.Identity()
        self.num_classes, self.blueprint = num_classes, blueprint
        self.classes, self.multilabel = numbered(num_classes), False
        self._range_checked = False

    @property
    def backbone(self) -> Backbone:
        """The network that gives the feature maps, for the recipes that use one."""
        for module in self.stages.modules():
            if isinstance(module, Backbone):
                return module
        raise AttributeError("This recipe has no backbone.")

    def describe(self, images: Images) -> Tensor:
        """The ``(B, F)`` descriptors."""
        self._check(images)
        return self.stages(images)

    def forward(self, images: Images) -> Tensor:
        return self.head(self.describe(images))

    def _check(self, images: Images) -> None:
        batched = isinstance(images, Tensor)
        if not batched and (not isinstance(images, list | tuple) or not images):
            raise ValueError("Expected a (B, 3, H, W) tensor or a non-empty list of (3, H, W) tensors.")
        for part in [images] if isinstance(images, Tensor) else images:
            if not isinstance(part, Tensor):
                raise ValueError(f"Expected image tensors, got {type(part).__name__}: see ssnet_torch.data.as_image.")
            if part.ndim != 3 + batched or part.shape[-3] != 3 or 0 in part.shape[-2:]:
                expected = "(B, 3, H, W)" if batched else "(3, H, W)"
                raise ValueError(f"Expected RGB images of shape {expected}, got {tuple(part.shape)}.")
            if part.dtype != torch.uint8 and not part.is_floating_point():
                raise ValueError(f"Expected uint8 or floating-point images, got {part.dtype}.")
            # Reading values stalls a GPU, so only its first batch is looked at.
            if not torch.compiler.is_compiling() and (part.is_cpu or not self._range_checked):
                check_range(part)
        if not torch.compiler.is_compiling():
            self._range_checked = True
