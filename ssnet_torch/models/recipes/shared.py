"""The choices that several recipes make in the same way."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.readers import TooFewLayers, block_count
from ssnet_torch.nn.second_order.descriptors import Sketch

SIDE = 224
# How far through a transformer's blocks the layers lie.
_DEPTHS = (1 / 3, 2 / 3, 5 / 6, 1)


def usual_layers(network: nn.Module) -> list[int]:
    """Blocks spread over a transformer's depth, or the last four stages of any other network."""
    if count := block_count(network):
        return sorted({max(1, round(depth * count)) - count - 1 for depth in _DEPTHS})
    return [-4, -3, -2, -1]


def backbone_at(
    network: nn.Module, layers: Sequence[int] | None, preferred: Sequence[int], grid: int | None = None, **options: bool
) -> Backbone:
    """The network at ``layers``; by default at those of the preferred ones that it has, or else at its last."""
    if layers and len(set(layers)) < len(layers):
        raise ValueError(f"Name each layer once: got layers={list(layers)}.")
    try:
        return Backbone(network, layers or preferred or (-1,), grid, **options)
    except TooFewLayers:
        if layers or not preferred:
            raise
        return backbone_at(network, None, preferred[1:], grid, **options)


def finest_grid(scales: Sequence[int] | None) -> int:
    """Cells finer than 16 pixels of the largest scale, or of 448, cost more and add nothing."""
    return max(2 * SIDE, *scales or [0]) // 16


def sketched(pool: Any, out_features: int | None, normalize: bool = True) -> dict[str, nn.Module]:
    """The stage ``pool`` and, if it is wider than ``out_features``, one that sketches it down to that."""
    if out_features is None or out_features >= pool.out_features:
        return {"pool": pool}
    return {"pool": pool, "sketch": Sketch(pool.out_features, out_features, normalize=normalize)}
