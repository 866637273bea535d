"""Take the stride out of a convolutional network's last stage, which doubles the last map's height and width."""

import contextlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.nn.backbones.backbone import Backbone, sharing_weights
from ssnet_torch.nn.backbones.readers import body_of


def with_last_stride(net: nn.Module, stride: int | None) -> nn.Module:
    """For 1, a network with the same weights whose last stage does not downsample; for None, the network itself."""
    if stride is None:
        return net
    if stride != 1:
        raise ValueError(f"last_stride must be 1, or None to leave the network as it is; got {stride!r}.")
    net = sharing_weights(net)
    before, halving = _trace(net)
    for name, given in halving.items():
        layer: Any = body_of(net).get_submodule(name)
        layer.stride = 1 if isinstance(layer.stride, int) else (1, 1)
        # A window of 2 x 2, as ConvNeXt and VGG have, would lose a row and a column.
        if missing := given.shape[2] - layer(given).shape[2]:
            layer.register_forward_pre_hook(partial(_pad, missing // 2, missing - missing // 2))
        for depth in range(1, name.count(".") + 2):
            body_of(net).get_submodule(".".join(name.split(".")[:depth])).starts_stage = True  # type: ignore[assignment]
    if not halving or _trace(net)[0] <= before:
        raise ValueError(
            f"last_stride=1 needs a last stage that begins with a stride of 2: {type(net).__name__} has none."
        )
    return net


def _trace(net: nn.Module) -> tuple[int, dict[str, Tensor]]:
    """The last map's height, and the input of each layer that halves a map to that height."""
    backbone, seen = Backbone(sharing_weights(net)).eval(), {}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for name, layer in backbone.net.named_modules():
            if getattr(layer, "stride", None) in (2, (2, 2)) and not any(layer.children()):
                hook = layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
                stack.enter_context(hook)
        height = backbone(backbone.blank_input())[0].shape[2]
    return height, {name: x for name, (x, y) in seen.items() if y.shape[2] == height}


def _pad(before: int, after: int, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return F.pad(inputs[0], (before, after, before, after), mode="replicate")
