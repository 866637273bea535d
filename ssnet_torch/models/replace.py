"""Put one of our pools in place of a classifier's own."""

import copy
from typing import Any

from torch import Tensor, nn

from ssnet_torch.models.backbones import network_name
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.labels import numbered
from ssnet_torch.models.pools import create_pool, pool_settings
from ssnet_torch.models.registry import check_width, plain_settings
from ssnet_torch.nn.backbones.backbone import IMAGENET, Backbone
from ssnet_torch.nn.backbones.readers import family
from ssnet_torch.nn.regions.superpixels import Superpixels


class PooledClassifier(nn.Module):
    """A backbone, a pool and a linear head, with timm's interface. Made by :func:`replace_head`.

    Attributes:
        num_features: C, the width of ``forward_features``.
        head_hidden_size: F, the width of the descriptor.
    """

    def __init__(
        self, backbone: Backbone, pool: nn.Module, superpixels: Superpixels | None, blueprint: dict[str, Any]
    ) -> None:
        super().__init__()
        self.backbone, self.superpixels, self.pool, self.blueprint = backbone, superpixels, pool, blueprint
        self.num_features = backbone.channels[0]
        self.head_hidden_size = self.out_features = pool.out_features
        self.multilabel = False
        self.pretrained_cfg = self.default_cfg = _config(backbone)
        self.reset_classifier(blueprint["num_classes"])

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Start a new head; with 0 classes the model gives descriptors."""
        if global_pool is not None:
            raise ValueError("The pool cannot be changed here: call replace_head on the original model again.")
        if num_classes < 0:
            raise ValueError(f"num_classes must be positive, or 0 for descriptors; got {num_classes}.")
        head = LinearHead(self.head_hidden_size, num_classes) if num_classes else nn.Identity()  # type: ignore[arg-type]
        self.head: nn.Module = head.to(self.backbone.mean).train(self.training)
        self.num_classes = self.blueprint["num_classes"] = self.pretrained_cfg["num_classes"] = num_classes
        self.classes = numbered(num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """``(B, C, H, W)`` maps, whatever the layout inside the backbone."""
        maps = self.backbone(x)[0]
        if self.superpixels is not None:
            # timm's convention hands forward_head the maps alone, so the images' regions travel on them.
            maps.regions = self.superpixels((x.detach() * self.backbone.std + self.backbone.mean).clamp(0, 1))
        return maps

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Logits, or descriptors with ``pre_logits``. Maps not straight from ``forward_features`` get grid regions."""
        descriptors = self.pool(x, None, *x.regions) if hasattr(x, "regions") else self.pool(x)
        return descriptors if pre_logits else self.head(descriptors)

    def describe(self, x: Tensor) -> Tensor:
        """The ``(B, F)`` descriptors."""
        return self.forward_head(self.forward_features(x), pre_logits=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.describe(x))


def replace_head(
    model: nn.Module, pool: str | nn.Module = "second_order", num_classes: int | None = None, **settings: Any
) -> PooledClassifier:
    """A new model from a timm or torchvision classifier, with one of our pools in place of its own.

    It takes the same normalised input, and leaves ``model`` as it is. It can be trained at once;
    :func:`ssnet_torch.fit` gives it a better start.

    Args:
        model: The classifier.
        pool: A module with ``out_features``, or one of ``"second_order"``, ``"generalized_max"``, ``"ssnet"``,
            ``"fisher"``, ``"vlad"``, ``"spatial_pyramid"`` and ``"spatial_pyramid_match"``. ``"ssnet"`` computes
            superpixels and saliency from the input.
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
    backbone, superpixels = Backbone(copy.deepcopy(model)), None
    blueprint: dict[str, Any] = {"backbone": network_name(model), "num_classes": num_classes, "pool": None}
    if isinstance(pool, str):
        blueprint |= {"pool": pool, "settings": plain_settings(pool_settings(pool) | settings)}
        pool = create_pool(pool, backbone.channels[0], **blueprint["settings"])
        superpixels = Superpixels(pool.num_regions) if blueprint["pool"] == "ssnet" else None  # type: ignore[arg-type]
    elif settings or not hasattr(pool, "out_features"):
        raise ValueError("A pool given as a module must have out_features, and takes no further settings.")
    elif (width := getattr(pool, "in_channels", backbone.channels[0])) != backbone.channels[0]:
        raise ValueError(f"The pool has {width} in_channels, but the network's maps have {backbone.channels[0]}.")
    check_width(pool.out_features, blueprint.get("settings", ()))
    result = PooledClassifier(backbone, pool.to(backbone.mean), superpixels, blueprint).train(model.training)
    # Parts that the caller had put in a mode of their own, such as frozen BatchNorm, stay in it.
    modes = {name: part.training for name, part in model.named_modules()}
    for name, part in backbone.net.named_modules():
        part.training = modes.get(name, model.training)
    return result


def _config(backbone: Backbone) -> dict[str, Any]:
    config = IMAGENET | copy.deepcopy(getattr(backbone.net, "pretrained_cfg", {}))
    if family(backbone.net) != "timm":
        config["input_size"] = (3, backbone.usual_size, backbone.usual_size)
    if isinstance(config.get("first_conv"), str):
        config["first_conv"] = f"backbone.net.{config['first_conv']}"
    return config | {"classifier": "head"}
