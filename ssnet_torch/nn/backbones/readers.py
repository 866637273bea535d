"""Ways to read feature maps out of each family of networks. Each gives one ``(B, C, H, W)`` map for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# In torchvision's models, and in timm's VGG and DenseNet, the first child with one of these names starts the head.
_HEAD_NAMES = {"avgpool", "classifier", "fc", "global_pool", "head", "pre_logits"}


class TooFewLayers(ValueError):
    """A layer was asked for that the network does not have."""


def family(net: Any) -> str:
    """Who made a network: ``"timm"``, ``"torchvision"`` or ``"own"``."""
    if hasattr(net, "forward_features") and hasattr(net, "pretrained_cfg"):
        return "timm"
    return "torchvision" if type(net).__module__.startswith("torchvision.models") else "own"


def read_maps(net: Any, x: Tensor, layers: Sequence[int]) -> list[Tensor]:
    """The maps at ``layers``, which count a network's stages (a transformer's blocks) from 0, or back from -1."""
    maker = family(net)
    if maker == "timm" and hasattr(net, "forward_intermediates"):
        return _timm_stages(net, x, layers)
    if maker == "torchvision" and hasattr(net, "class_token"):
        maps = _torchvision_tokens(net, x)
    elif maker == "torchvision" or (maker == "timm" and isinstance(getattr(net, "features", None), nn.Sequential)):
        maps = _chain(net, x)
    else:
        output = net.forward_features(x) if maker == "timm" else net(x)
        maps = [output] if isinstance(output, Tensor) else list(output)
    _check(layers, len(maps))
    return [maps[layer] for layer in layers]


def _check(layers: Sequence[int], count: int) -> None:
    if not layers or not all(-count <= layer < count for layer in layers):
        raise TooFewLayers(f"layers={tuple(layers)} is out of range: this backbone has {count}.")


def _timm_stages(net: Any, x: Tensor, layers: Sequence[int]) -> list[Tensor]:
    count = len(net.feature_info)
    _check(layers, count)
    wanted = sorted({layer % count for layer in layers})
    final, maps = net.forward_intermediates(x, indices=wanted, norm=True, output_fmt="NCHW")
    # The last stage's map comes before EfficientNet's closing convolution, which its classifier does see.
    if wanted[-1] == count - 1 and final.ndim == 4:
        maps[-1] = final.permute(0, 3, 1, 2) if getattr(net, "output_fmt", None) == "NHWC" else final
    return [maps[wanted.index(layer % count)] for layer in layers]


def _chain(net: Any, x: Tensor) -> list[Tensor]:
    """Run the children before the head in turn, and keep the last map of each resolution."""
    if getattr(net, "transform_input", False):
        x = net._transform_input(x)
    maps: list[Tensor] = []
    channels_last = hasattr(net, "permute")  # Swin, until that child has run
    for name, child in net.named_children():
        if name in _HEAD_NAMES:
            break
        if name.lower().startswith("aux"):
            continue
        for step in child if type(child) in (nn.Sequential, nn.ModuleList) else [child]:
            x = step(x)
            channels_last = channels_last and name != "permute"
            current = x.permute(0, 3, 1, 2) if channels_last else x
            if maps and maps[-1].shape[2:] == current.shape[2:]:
                maps.pop()
            maps.append(current)
    if family(net) == "torchvision" and type(net).__name__ == "DenseNet":
        maps[-1] = maps[-1].relu()
    return maps


def _torchvision_tokens(net: Any, x: Tensor) -> list[Tensor]:
    grid = (x.shape[2] // net.patch_size, x.shape[3] // net.patch_size)
    tokens = torch.cat([net.class_token.expand(x.shape[0], -1, -1), net._process_input(x)], dim=1)
    tokens = net.encoder.dropout(tokens + net.encoder.pos_embedding)
    maps = []
    for block in net.encoder.layers:
        tokens = block(tokens)
        maps.append(net.encoder.ln(tokens)[:, 1:].mT.unflatten(2, grid))
    return maps
