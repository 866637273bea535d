"""The drop-in pools by name, on a network."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ssnet_torch import nn as layers
from ssnet_torch.models.recipes.salient_parts import salient_backbone, salient_pool
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.packing import Packing, WithSaliency, WithSuperpixels

POOLS: dict[str, Callable[..., Any]] = {
    "second_order": layers.SecondOrderPool,
    "salient": salient_pool,
    "gem": layers.GeMPool,
    "generalized_max": layers.GeneralizedMaxPool,
    "ssnet": layers.SSNetPool,
    "fisher": layers.FisherPool,
    "vlad": layers.VLADPool,
    "spatial_pyramid": layers.SpatialPyramidPool,
    "spatial_pyramid_match": layers.SpatialPyramidMatchKernel,
}
# The layers that a pool hands its further settings to.
_INNER: dict[str, list[Any]] = {
    "second_order": [layers.SecondOrder],
    "ssnet": [layers.WeightedSecondOrder, layers.SecondOrder],
}


@dataclasses.dataclass
class PoolOnNetwork:
    """What ``replace_head`` and the recipe ``drop_in`` are both made of, with every setting of the pool resolved."""

    backbone: Backbone
    packing: Packing
    pool: Any
    settings: dict[str, Any]


def pool_settings(name: str) -> dict[str, Any]:
    """A pool's settings, with their defaults."""
    if name not in POOLS:
        raise ValueError(f"Unknown pool {name!r}. The pools are {', '.join(POOLS)}.")
    settings: dict[str, Any] = {"layers": None} if name == "salient" else {}
    for layer in (POOLS[name], *_INNER.get(name, ())):
        parameters = inspect.signature(layer).parameters.values()
        settings |= {p.name: p.default for p in parameters if p.default is not p.empty and p.name not in settings}
    return settings


def pool_on(network: nn.Module, name: str, settings: dict[str, Any], superpixels: bool = True) -> PoolOnNetwork:
    """Build a pool for a network's maps. With ``superpixels``, the pool ``ssnet`` gets those of the images."""
    known = pool_settings(name)
    if unknown := [key for key in settings if key not in known]:
        raise ValueError(f"The pool {name} has no setting {unknown[0]!r}. It has {', '.join(known)}.")
    settings = known | settings
    packing: Packing
    try:
        if name == "salient":
            backbone = salient_backbone(network, settings.pop("layers"))
            pool, packing = salient_pool(backbone, **settings), WithSaliency(backbone)
            settings["layers"] = list(backbone.layers)
        else:
            backbone = Backbone(network)
            pool = POOLS[name](backbone.channels[0], **settings)
            labelled = name == "ssnet" and superpixels
            packing = WithSuperpixels(backbone, pool.num_regions) if labelled else Packing(backbone)
    except TypeError as error:
        raise ValueError(f"Bad settings for the pool {name}: {error}. It has {', '.join(known)}.") from error
    for part in pool.modules():
        if isinstance(part, layers.SecondOrder):
            settings["alpha"] = part.alpha
    return PoolOnNetwork(backbone, packing, pool, settings)
