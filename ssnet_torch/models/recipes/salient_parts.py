"""Second-order pooling under the backbone's own saliency, and the linear probe that it has to beat."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import nn

from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.model import Method
from ssnet_torch.models.recipes.shared import SIDE, backbone_at, finest_grid, sketched, usual_layers
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.extractor import LayerFeatures
from ssnet_torch.nn.backbones.stride import with_last_stride
from ssnet_torch.nn.containers import Chain, OnValues
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.parts import Branches, EachLayer
from ssnet_torch.nn.regions.stages import SaliencyFloor, WeightedMoments
from ssnet_torch.nn.second_order.averages import FirstOrder

BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"


def salient(
    network: nn.Module,
    *,
    scales: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    max_grid: int | None = None,
    standardize: bool = True,
    reduce_to: int = 128,
    saliency: bool = True,
    second_order: bool = True,
    mode: str = "sqrt",
    iterations: int | None = 3,
    alpha: float = 1.0,
    part_weights: dict[str, Any] | None = None,
    out_features: int | None = None,
    last_stride: int | None = None,
    head: str = "ridge",
) -> Method:
    """Second-order pooling of several layers under the backbone's own saliency, beside their class tokens."""
    backbone = salient_backbone(with_last_stride(network, last_stride), layers, max_grid or finest_grid(scales))
    features = LayerFeatures(backbone, scales or (None if backbone.fixed_size else [SIDE]), saliency=True)
    pooling: dict[str, Any] = {"mode": mode, "iterations": iterations, "alpha": alpha}
    moments = cell_moments(saliency, **pooling) if second_order else {}
    pool = _parts(backbone, moments, reduce_to, standardize=standardize, random_start=False).with_prior(part_weights)
    resolved = {"scales": features.scales, "layers": backbone.layers, "max_grid": backbone.grid}
    return Method({"features": features} | sketched(pool, out_features), partial(LinearHead, solver=head), resolved)


def probe(
    network: nn.Module, *, scales: Sequence[int] | None = None, max_grid: int | None = None, head: str = "ridge"
) -> Method:
    """The baseline: the last class token, or the last map's average where there is none."""
    backbone = Backbone(network, grid=max_grid or finest_grid(scales))
    features = LayerFeatures(backbone, scales or (None if backbone.fixed_size else [SIDE]), saliency=True)
    resolved = {"scales": features.scales, "max_grid": backbone.grid}
    return Method({"features": features, "pool": first_order(backbone)}, partial(LinearHead, solver=head), resolved)


salient.default_backbone = probe.default_backbone = BACKBONE  # type: ignore[attr-defined]


def salient_pool(
    backbone: Backbone,
    *,
    standardize: bool = True,
    reduce_to: int = 128,
    saliency: bool = True,
    mode: str = "sqrt",
    iterations: int | None = 3,
    alpha: float = 1.0,
    part_weights: dict[str, Any] | None = None,
    out_features: int | None = None,
) -> nn.Module:
    """The pooling of :func:`salient` as a drop-in pool, which can be trained from its random start."""
    moments = cell_moments(saliency, mode=mode, iterations=iterations, alpha=alpha)
    pool = _parts(backbone, moments, reduce_to, standardize=standardize, random_start=True).with_prior(part_weights)
    stages = sketched(pool, out_features)
    return Chain(*stages.values()) if len(stages) > 1 else pool


def salient_backbone(network: nn.Module, layers: Sequence[int] | None, grid: int | None = None) -> Backbone:
    """The network with its attention, by default at the layers that measure best."""
    return backbone_at(network, layers, usual_layers(network), grid, attention=True)


def cell_moments(saliency: bool, **pooling: Any) -> dict[str, Callable[[int], nn.Module]]:
    """The second-order pools of single cells: weighted by their saliency, and evenly."""
    moments = cache(partial(WeightedMoments, **pooling))
    even: dict[str, Any] = {"moments": lambda width: Chain(SaliencyFloor(1), moments(width))}
    return {"salient_moments": moments, **even} if saliency else even


def first_order(backbone: Backbone) -> FirstOrder:
    """Each layer's class token or average."""
    return FirstOrder(dict(zip(backbone.layers, backbone.channels, strict=True)))


def reducers(backbone: Backbone, reduce_to: int, **settings: bool) -> dict[int, nn.Module]:
    """Each layer's PCA."""
    return {
        layer: OnValues(PCA(width, min(width, reduce_to), **settings))
        for layer, width in zip(backbone.layers, backbone.channels, strict=True)
    }


def _parts(backbone: Backbone, moments: dict[str, Any], reduce_to: int, **pca: bool) -> Branches:
    second_order = [EachLayer(reducers(backbone, reduce_to, **pca), moments)] if moments else []
    return Branches([first_order(backbone), *second_order])
