"""The drop-in pools by name."""

import inspect
from typing import Any

from torch import nn

from ssnet_torch import nn as layers

POOLS: dict[str, type[nn.Module]] = {
    "second_order": layers.SecondOrderPool,
    "generalized_max": layers.GeneralizedMaxPool,
    "ssnet": layers.SSNetPool,
    "fisher": layers.FisherPool,
    "vlad": layers.VLADPool,
    "spatial_pyramid": layers.SpatialPyramidPool,
    "spatial_pyramid_match": layers.SpatialPyramidMatchKernel,
}


def pool_settings(name: str) -> dict[str, Any]:
    """A pool's settings, with their defaults."""
    if name not in POOLS:
        raise ValueError(f"Unknown pool {name!r}. The pools are {', '.join(POOLS)}.")
    parameters = inspect.signature(POOLS[name]).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def create_pool(name: str, in_channels: int, **settings: Any) -> nn.Module:
    """Build a pool for maps of ``in_channels``."""
    known = pool_settings(name)
    try:
        return POOLS[name](in_channels, **settings)
    except TypeError as error:
        raise ValueError(f"Bad settings for the pool {name}: {error}. It has {', '.join(known)}.") from error
