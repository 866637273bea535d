"""The models: images, then a descriptor, then optionally a head."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images, check_range
from ssnet_torch.models.heads.layers import keep_gain_outside
from ssnet_torch.models.heads.novelty import Novelty
from ssnet_torch.models.labels import numbered
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.parts import Branches


@dataclasses.dataclass
class Method:
    """What a recipe returns.

    Attributes:
        stages: The named stages, in order, from images to ``(B, F)`` descriptors. The last knows ``out_features``.
        head: Builds the head from F and the number of classes.
        resolved: The values that it chose for settings that were left as None, which a checkpoint records.
    """

    stages: dict[str, nn.Module]
    head: Callable[[int, int], nn.Module]
    resolved: dict[str, Any] = dataclasses.field(default_factory=dict)


class Model(nn.Module):
    """What the models from ``create_model`` and ``replace_head`` share.

    Attributes:
        head: From descriptors to logits.
        out_features: F. It falls when fitting drops parts of the descriptor.
        classes: The K class names.
        multilabel: Whether an image may have several classes.
        intensity_range: The values that black and white have in image files of more than 8 bits, if any were fitted to.
        novelty: Once the head is solved, a module from descriptors and logits to each image's novelty in [0, 1].
        blueprint: The arguments that build this model again.
    """

    head: Any

    def __init__(self, blueprint: dict[str, Any]) -> None:
        super().__init__()
        self.blueprint, self.num_classes = blueprint, blueprint["num_classes"]
        self.classes, self.multilabel = numbered(self.num_classes), False
        self.intensity_range: list[float] | None = None
        self.novelty: Any = None
        self.register_load_state_dict_pre_hook(_make_room)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "head":
            keep_gain_outside(value)
        super().__setattr__(name, value)

    @property
    def last_stage(self) -> Any:
        """The module that gives the descriptor."""
        raise NotImplementedError

    @property
    def out_features(self) -> int:
        return self.last_stage.out_features

    def describe(self, images: Any) -> Tensor:
        """The ``(B, F)`` descriptors."""
        raise NotImplementedError

    def forward(self, images: Any) -> Tensor:
        return self.head(self.describe(images))

    def drop_stale_novelty(self) -> None:
        """Novelty compares with the logits of held-out images, which say nothing once the head has changed."""
        if self.novelty is not None and not torch.equal(self.novelty.bias, self.head.bias):
            self.novelty = None

    def weigh_parts(self, weights: dict[str, float]) -> None:
        """Give the descriptor's parts these relative lengths, and drop the rest.

        The head follows, so that its logits stay the same as long as it made no use of the dropped parts.
        """
        parts: Branches = self.last_stage
        before, widths = parts.weights, parts.kept_widths
        parts.weigh(weights)
        if isinstance(self.head, nn.Linear):
            weight = self.head.weight.detach()
            old = dict(zip(widths, weight.split(list(widths.values()), dim=1), strict=True))
            columns = [
                old[name] * (before[name] / parts.weights[name])
                if name in old
                else weight.new_zeros(len(weight), width)
                for name, width in parts.kept_widths.items()
            ]
            _resize(self.head, torch.cat(columns, dim=1))


def _resize(head: nn.Linear, weight: Tensor) -> None:
    # The parameter stays the same object, which an optimiser may already hold. While an earlier output lives, autograd
    # expects gradients of the old shape, and only a change of dtype makes it forget that.
    head.weight.grad, head.weight.data = None, weight.new_empty(0, dtype=torch.complex64)
    head.weight.data = weight.new_empty(0)
    with torch.no_grad():  # Unlike assigning to data, this reaches tensor subclasses.
        head.weight.set_(weight)  # type: ignore[call-overload]
    head.in_features = weight.shape[1]


def _make_room(model: Model, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Stored weights may have lost other parts than these have, and may or may not come with a novelty."""
    if f"{prefix}head.bias" in state:
        model.novelty = Novelty(model.head.bias) if f"{prefix}novelty.bias" in state else None
    stored = state.get(f"{prefix}head.weight")
    if isinstance(model.last_stage, Branches) and isinstance(model.head, nn.Linear) and stored is not None:
        name = next(name for name, module in model.named_modules() if module is model.last_stage)
        lengths = state.get(f"{prefix}{name}.lengths", model.last_stage.lengths).tolist()
        width = sum(size for size, length in zip(model.last_stage.widths.values(), lengths, strict=False) if length)
        if width == stored.shape[1] != model.head.in_features:
            _resize(model.head, model.head.weight.new_zeros(model.num_classes, width))


class ImageModel(Model):
    """Map images to ``(B, K)`` logits or, without classes, to ``(B, F)`` descriptors. Made by ``create_model``.

    Images are one ``(B, 3, H, W)`` tensor or a list of ``(3, H, W)`` of any sizes, uint8 or floats in [0, 1].
    They may have as many channels as the backbone takes.
    Its ``stages`` are an ``nn.Sequential`` from images to descriptors.
    """

    def __init__(self, method: Method, blueprint: dict[str, Any]) -> None:
        super().__init__(blueprint)
        self.stages = nn.Sequential()
        for name, stage in method.stages.items():
            self.stages.add_module(name, stage)
        self.head = method.head(self.out_features, self.num_classes) if self.num_classes else nn.Identity()
        self._range_checked = False
        self._channels = {3, *(part.in_channels for part in self.stages.modules() if isinstance(part, Backbone))}

    @property
    def last_stage(self) -> Any:
        return self.stages[-1]

    @property
    def backbone(self) -> Backbone:
        """The network that gives the feature maps, for the recipes that use one."""
        for module in self.stages.modules():
            if isinstance(module, Backbone):
                return module
        raise AttributeError("This recipe has no backbone.")

    @property
    def needed_side(self) -> int | None:
        """How far an image's shorter side can be shrunk with no loss to this model, if its stages say so."""
        return max((part.needed_side for part in self.stages.modules() if hasattr(part, "needed_side")), default=None)  # type: ignore[type-var, return-value]

    def describe(self, images: Images) -> Tensor:
        self._check(images)
        return self.stages(images)

    def _check(self, images: Images) -> None:
        batched = isinstance(images, Tensor)
        if not batched and (not isinstance(images, list | tuple) or not images):
            raise ValueError("Expected a (B, 3, H, W) tensor or a non-empty list of (3, H, W) tensors.")
        for part in [images] if isinstance(images, Tensor) else images:
            if not isinstance(part, Tensor):
                raise ValueError(f"Expected image tensors, got {type(part).__name__}: see ssnet_torch.data.as_image.")
            if part.ndim != 3 + batched or part.shape[-3] not in self._channels or 0 in part.shape[-2:]:
                expected = "(B, 3, H, W)" if batched else "(3, H, W)"
                raise ValueError(f"Expected RGB images of shape {expected}, got {tuple(part.shape)}.")
            if part.dtype != torch.uint8 and not part.is_floating_point():
                raise ValueError(f"Expected uint8 or floating-point images, got {part.dtype}.")
            # Reading values stalls a GPU, so only its first batch is looked at.
            if not torch.compiler.is_compiling() and (part.is_cpu or not self._range_checked):
                check_range(part)
        if not torch.compiler.is_compiling():
            self._range_checked = True
