"""Put one of our pools in place of a classifier's own."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.models.architectures import architecture_of
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.labels import numbered
from ssnet_torch.models.model import Model
from ssnet_torch.models.recipes.pools import PoolOnNetwork, pool_on
from ssnet_torch.models.registry import check_width, plain_settings
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.packing import Packing
from ssnet_torch.nn.backbones.preprocessing import for_channels
from ssnet_torch.nn.backbones.readers import body_of, family
from ssnet_torch.nn.backbones.stride import with_last_stride

_NET = "backbone.net."


class PooledClassifier(Model):
    """A backbone, a pool and a linear head, with timm's interface. Made by :func:`replace_head`.

    Attributes:
        num_features: C, the width of ``forward_features``.
        head_hidden_size: F, the width of the descriptor.
        drop_rate: The share of the descriptor that training drops before the head; that of a timm original.
    """

    def __init__(self, made: PoolOnNetwork, blueprint: dict[str, Any]) -> None:
        super().__init__(blueprint)
        self.backbone, self.packing = made.backbone, made.packing
        self.pool, self.num_features = made.pool.to(made.backbone.mean), made.packing.channels
        self.pretrained_cfg = self.default_cfg = _config(made.backbone)
        net = made.backbone.net
        self.drop_rate: float = getattr(net, "drop_rate", 0.0) or getattr(net, "_model_args", {}).get("drop_rate", 0.0)
        self.reset_classifier(self.num_classes)

    @property
    def last_stage(self) -> Any:
        return self.pool

    @property
    def head_hidden_size(self) -> int:
        return self.out_features

    @property
    def group_matcher(self) -> Callable[..., dict[str, Any]]:
        """The original's groups of parameters, for layer-wise decay. Only a timm model has them."""
        own: Any = self.backbone.net.group_matcher
        return lambda coarse=False: {name: _within_net(group) for name, group in own(coarse=coarse).items()}

    def no_weight_decay(self) -> set[str]:
        """The parameters that the original spares, such as its class token."""
        return {_NET + name for name in getattr(self.backbone.net, "no_weight_decay", set)()}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Save memory in training by computing the backbone's activations twice."""
        net: Any = self.backbone.net
        if self.backbone.family == "transformers":
            (net.gradient_checkpointing_enable if enable else net.gradient_checkpointing_disable)()
        elif hasattr(net, "set_grad_checkpointing"):
            net.set_grad_checkpointing(enable)
        elif enable:
            raise ValueError(f"{type(net).__name__} has no gradient checkpointing: use timm's version of it.")

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Start a new head; with 0 classes the model gives descriptors."""
        if global_pool is not None:
            raise ValueError("The pool cannot be changed here: call replace_head on the original model again.")
        if num_classes < 0:
            raise ValueError(f"num_classes must be positive, or 0 for descriptors; got {num_classes}.")
        head = LinearHead(self.out_features, num_classes) if num_classes else nn.Identity()
        self.head, self.novelty = head.to(self.backbone.mean).train(self.training), None
        self.num_classes = self.blueprint["num_classes"] = self.pretrained_cfg["num_classes"] = num_classes
        self.classes = numbered(num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """``(B, C, H, W)`` maps, whatever the backbone's layout, with all else that the pool needs as channels."""
        return self.packing.pack(self.backbone.read(x), self._images(x) if self.packing.needs_images else x)

    def _images(self, x: Tensor) -> Tensor:
        mean, std = self.backbone.mean, self.backbone.std
        if x.shape[1] > 1:
            mean, std = for_channels(mean, x.shape[1]), for_channels(std, x.shape[1])
        return (x.detach() * std + mean).clamp(0, 1)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits, or descriptors with ``pre_logits``."""
        descriptors = self.pool(self.packing.unpack(x))
        if pre_logits:
            return descriptors
        return self.head(F.dropout(descriptors, self.drop_rate, self.training) if self.drop_rate else descriptors)

    def describe(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images), pre_logits=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def replace_head(
    model: nn.Module,
    pool: str | nn.Module = "second_order",
    num_classes: int | None = None,
    *,
    last_stride: int | None = None,
    **settings: Any,
) -> PooledClassifier:
    """A new model from a timm, torchvision or transformers model, with one of our pools in place of its own.

    It takes the same normalised input, and leaves ``model`` as it is. It can be trained at once;
    :func:`ssnet_torch.fit` gives it a better start.

    Args:
        model: The classifier.
        pool: A module with ``out_features``, or one of ``"second_order"``, ``"salient"``, ``"ssnet"``, ``"gem"``,
            ``"generalized_max"``, ``"fisher"``, ``"vlad"``, ``"spatial_pyramid"`` and ``"spatial_pyramid_match"``.
            ``"ssnet"`` computes superpixels and saliency from the input.
        num_classes: K; 0 for descriptors. By default, as many as the model had.
        last_stride: 1 keeps a CNN's last stage from downsampling, which gives the pool four times the cells.
        **settings: For the named pool.

    Example:
        >>> import timm, torch
        >>> model = replace_head(timm.create_model("resnet18"), "second_order", num_classes=17, reduce_to=64)
        >>> model(torch.randn(2, 3, 64, 64)).shape
        torch.Size([2, 17])
    """
    if num_classes is None and family(model) == "transformers":
        num_classes = getattr(model, "num_labels", 0)
    elif num_classes is None:
        linears = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
        num_classes = getattr(model, "num_classes", linears[-1] if linears else 0)
    blueprint: dict[str, Any] = architecture_of(model) | {"num_classes": num_classes, "pool": None}
    blueprint["last_stride"], network = last_stride, with_last_stride(copy.deepcopy(model), last_stride)
    if isinstance(pool, str):
        made = pool_on(network, pool, plain_settings(settings))
        blueprint |= {"pool": pool, "settings": made.settings}
    elif settings or not hasattr(pool, "out_features"):
        raise ValueError("A pool given as a module must have out_features, and takes no further settings.")
    else:
        backbone = Backbone(network)
        if (width := getattr(pool, "in_channels", backbone.channels[0])) != backbone.channels[0]:
            raise ValueError(f"The pool has {width} in_channels, but the network's maps have {backbone.channels[0]}.")
        made = PoolOnNetwork(backbone, Packing(backbone), pool, {})
    check_width(made.pool.out_features, made.settings)
    result = PooledClassifier(made, blueprint).train(model.training)
    # Parts that the caller had put in a mode of their own, such as frozen BatchNorm, stay in it.
    modes = {name: part.training for name, part in body_of(model).named_modules()}
    for name, part in made.backbone.net.named_modules():
        part.training = modes.get(name, model.training)
    return result


def _config(backbone: Backbone) -> dict[str, Any]:
    config = copy.deepcopy(backbone.config)
    if family(backbone.net) != "timm":
        config["input_size"] = (backbone.in_channels, *backbone.usual_shape)
    if isinstance(config.get("first_conv"), str):
        config["first_conv"] = _NET + config["first_conv"]
    return config | {"classifier": "head"}


def _within_net(group: Any) -> Any:
    """One of timm's groups, a pattern or a list of patterns and ranks, for the names that parameters have here."""
    if not isinstance(group, str):
        return [(_within_net(pattern), rank) for pattern, rank in group]
    unanchored = re.sub(r"(?<!\[)\^", "", group)
    return f"{re.escape(_NET)}(?:{unanchored})"
