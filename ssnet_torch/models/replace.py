"""Put one of our pools in place of a classifier's own."""

import copy
from typing import Any

from torch import Tensor, nn

from ssnet_torch.models.backbones import network_name
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.labels import numbered
from ssnet_torch.models.model import Model
from ssnet_torch.models.recipes.pools import PoolOnNetwork, pool_on
from ssnet_torch.models.registry import check_width, plain_settings
from ssnet_torch.nn.backbones.backbone import IMAGENET, Backbone
from ssnet_torch.nn.backbones.packing import Packing
from ssnet_torch.nn.backbones.readers import family


class PooledClassifier(Model):
    """A backbone, a pool and a linear head, with timm's interface. Made by :func:`replace_head`.

    Attributes:
        num_features: C, the width of ``forward_features``.
        head_hidden_size: F, the width of the descriptor.
    """

    def __init__(self, made: PoolOnNetwork, blueprint: dict[str, Any]) -> None:
        super().__init__(blueprint)
        self.backbone, self.packing = made.backbone, made.packing
        self.pool, self.num_features = made.pool.to(made.backbone.mean), made.packing.channels
        self.pretrained_cfg = self.default_cfg = _config(made.backbone)
        self.reset_classifier(self.num_classes)

    @property
    def last_stage(self) -> Any:
        return self.pool

    @property
    def head_hidden_size(self) -> int:
        return self.out_features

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
        images = (x.detach() * self.backbone.std + self.backbone.mean).clamp(0, 1) if self.packing.needs_images else x
        return self.packing.pack(self.backbone.read(x), images)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits, or descriptors with ``pre_logits``."""
        descriptors = self.pool(self.packing.unpack(x))
        return descriptors if pre_logits else self.head(descriptors)

    def describe(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images), pre_logits=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def replace_head(
    model: nn.Module, pool: str | nn.Module = "second_order", num_classes: int | None = None, **settings: Any
) -> PooledClassifier:
    """A new model from a timm or torchvision classifier, with one of our pools in place of its own.

    It takes the same normalised input, and leaves ``model`` as it is. It can be trained at once;
    :func:`ssnet_torch.fit` gives it a better start.

    Args:
        model: The classifier.
        pool: A module with ``out_features``, or one of ``"second_order"``, ``"salient"``, ``"ssnet"``,
            ``"generalized_max"``, ``"fisher"``, ``"vlad"``, ``"spatial_pyramid"`` and ``"spatial_pyramid_match"``.
            ``"ssnet"`` computes superpixels and saliency from the input.
        num_classes: K; 0 for descriptors. By default, as many as the model had.
        **settings: For the named pool.

    Example:
        >>> import timm, torch
        >>> model = replace_head(timm.create_model("resnet18"), "second_order", num_classes=17, reduce_to=64)
        >>> model(torch.randn(2, 3, 64, 64)).shape
        torch.Size([2, 17])
    """
    if num_classes is None:
        linears = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
        num_classes = getattr(model, "num_classes", linears[-1] if linears else 0)
    blueprint: dict[str, Any] = {"backbone": network_name(model), "num_classes": num_classes, "pool": None}
    if isinstance(pool, str):
        made = pool_on(copy.deepcopy(model), pool, plain_settings(settings))
        blueprint |= {"pool": pool, "settings": made.settings}
    elif settings or not hasattr(pool, "out_features"):
        raise ValueError("A pool given as a module must have out_features, and takes no further settings.")
    else:
        backbone = Backbone(copy.deepcopy(model))
        if (width := getattr(pool, "in_channels", backbone.channels[0])) != backbone.channels[0]:
            raise ValueError(f"The pool has {width} in_channels, but the network's maps have {backbone.channels[0]}.")
        made = PoolOnNetwork(backbone, Packing(backbone), pool, {})
    check_width(made.pool.out_features, made.settings)
    result = PooledClassifier(made, blueprint).train(model.training)
    # Parts that the caller had put in a mode of their own, such as frozen BatchNorm, stay in it.
    modes = {name: part.training for name, part in model.named_modules()}
    for name, part in made.backbone.net.named_modules():
        part.training = modes.get(name, model.training)
    return result


def _config(backbone: Backbone) -> dict[str, Any]:
    config = IMAGENET | copy.deepcopy(getattr(backbone.net, "pretrained_cfg", {}))
    if family(backbone.net) != "timm":
        config["input_size"] = (3, backbone.usual_size, backbone.usual_size)
    if isinstance(config.get("first_conv"), str):
        config["first_conv"] = f"backbone.net.{config['first_conv']}"
    return config | {"classifier": "head"}
