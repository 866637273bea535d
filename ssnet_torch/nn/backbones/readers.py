"""A reader for each kind of network, which gets the maps and class tokens of its layers out of it.

Layers are a network's stages, or a transformer's blocks, counted from 0 or back from -1.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssnet_torch.nn.backbones.attention import LastAttention

# In torchvision's models, and in timm's VGG and DenseNet, the first child with one of these names starts the head.
_HEAD_NAMES = {"avgpool", "classifier", "fc", "global_pool", "head", "pre_logits"}


class Reading(NamedTuple):
    """What a network makes of a batch of images.

    Attributes:
        maps: ``(B, C, H, W)`` for each layer.
        tokens: ``(B, C)`` class tokens for each layer, or none.
        attention: ``(B, 1, H, W)``, from the last block's class token to the patches, if it was asked for.
    """

    maps: list[Tensor]
    tokens: list[Tensor]
    attention: Tensor | None = None


Reader = Callable[[Any, Tensor, Sequence[int], bool], Reading]
"""From a network, its input, the layers, and whether the attention is wanted."""


class TooFewLayers(ValueError):
    """A layer was asked for that the network does not have."""


def family(net: Any) -> str:
    """Who made a network: ``"timm"``, ``"torchvision"``, ``"transformers"`` or ``"own"``."""
    if hasattr(net, "forward_features") and hasattr(net, "pretrained_cfg"):
        return "timm"
    if hasattr(net, "base_model_prefix") and hasattr(net, "config"):
        return "transformers"
    return "torchvision" if type(net).__module__.startswith("torchvision.models") else "own"


def body_of(net: Any) -> Any:
    """The image encoder in a transformers model, without the task's head; any other network as it is."""
    return getattr(net.base_model, "vision_model", net.base_model) if family(net) == "transformers" else net


def reader_for(net: Any) -> Reader:
    """The reader that suits a network."""
    match family(net):
        case "timm" if hasattr(net, "forward_intermediates"):
            return _read_timm
        case "timm" if isinstance(getattr(net, "features", None), nn.Sequential):
            return _read_children
        case "torchvision":
            return _read_torchvision_vit if hasattr(net, "class_token") else _read_children
        case "transformers":
            return _read_transformers
    return _read_output


def block_count(net: Any) -> int | None:
    """How many blocks a plain vision transformer has; None for a network whose stages differ in resolution."""
    match family(net := body_of(net)):
        case "timm":
            strides = [stage["reduction"] for stage in getattr(net, "feature_info", [])]
            return len(strides) if len(set(strides)) == 1 < len(strides) else None
        case "torchvision":
            return len(net.encoder.layers) if hasattr(net, "class_token") else None
        case "transformers":
            return None if hasattr(net.config, "depths") else getattr(net.config, "num_hidden_layers", None)
    return None


def _pick(found: Sequence[Any], layers: Sequence[int]) -> list[Any]:
    if not layers or not all(-len(found) <= layer < len(found) for layer in layers):
        raise TooFewLayers(f"layers={tuple(layers)} is out of range: this backbone has {len(found)}.")
    return [found[layer] for layer in layers]


def _from_tokens(layers: list[Tensor], grid: tuple[int, int], attention: Tensor | None) -> Reading:
    """Split ``(B, N, C)`` tokens, whose patches come last and whose class token, if any, comes first."""
    patches = grid[0] * grid[1]
    maps = [tokens[:, -patches:].mT.unflatten(2, grid) for tokens in layers]
    if layers[0].shape[1] == patches:
        return Reading(maps, [])
    return Reading(maps, [tokens[:, 0] for tokens in layers], _on_grid(attention, maps[0]))


def _on_grid(attention: Tensor | None, maps: Tensor) -> Tensor | None:
    """The patches' part of ``(B, N)`` attention, unless it was within a window or among other tokens."""
    patches = maps.shape[2] * maps.shape[3]
    if attention is None or attention.shape[1] <= patches:
        return None
    return attention[:, None, -patches:].unflatten(2, maps.shape[2:])


def _read_timm(net: Any, x: Tensor, layers: Sequence[int], attend: bool) -> Reading:
    stages = _pick(range(len(net.feature_info)), layers)
    wanted = sorted(set(stages))
    has_token = getattr(net, "cls_token", None) is not None
    has_token = has_token and "return_prefix_tokens" in inspect.signature(net.forward_intermediates).parameters
    options = {"return_prefix_tokens": True} if has_token else {}
    norm = not type(net).__name__.startswith("Hiera")  # Its norm comes after its pooling.
    with LastAttention(attend and has_token) as last, _without_reentry(net, attend and has_token):
        final, found = net.forward_intermediates(x, indices=wanted, norm=norm, output_fmt="NCHW", **options)
    # The last stage's map comes before EfficientNet's closing convolution, which its classifier does see.
    if wanted[-1] == len(net.feature_info) - 1 and isinstance(final, Tensor) and final.ndim == 4:
        found[-1] = _channels_first(net, final)
    found = [found[wanted.index(stage)] for stage in stages]
    if not has_token:
        return Reading(found, [])
    maps = [maps for maps, _ in found]
    return Reading(maps, [prefix[:, 0] for _, prefix in found], _on_grid(last.of_first_token(), maps[0]))


def _without_reentry(net: Any, attending: bool) -> contextlib.AbstractContextManager[Any]:
    """Reentrant checkpointing runs blocks without a graph, so no gradient would pass through the attention."""
    if not (attending and getattr(net, "grad_checkpointing", False)):
        return contextlib.nullcontext()
    from timm.layers import set_reentrant_ckpt, use_reentrant_ckpt

    stack = contextlib.ExitStack()
    stack.callback(set_reentrant_ckpt, use_reentrant_ckpt())
    set_reentrant_ckpt(False)
    return stack


def _read_transformers(body: Any, x: Tensor, layers: Sequence[int], attend: bool) -> Reading:
    with LastAttention(attend) as last:
        output = body(pixel_values=x, output_hidden_states=True, return_dict=True, **_any_size(body))
    states = _pick((getattr(output, "reshaped_hidden_states", None) or output.hidden_states)[1:], layers)
    if states[0].ndim == 4:
        return Reading(states, [])
    norm = getattr(body, "layernorm", None) or getattr(body, "post_layernorm", None) or getattr(body, "norm", None)
    grid = (x.shape[2] // body.config.patch_size, x.shape[3] // body.config.patch_size)
    return _from_tokens([norm(state) for state in states] if norm else states, grid, last.of_first_token())


def _any_size(body: nn.Module) -> dict[str, bool]:
    takes_it = "interpolate_pos_encoding" in inspect.signature(body.forward).parameters
    return {"interpolate_pos_encoding": True} if takes_it else {}


def _read_torchvision_vit(net: Any, x: Tensor, layers: Sequence[int], attend: bool) -> Reading:
    tokens = torch.cat([net.class_token.expand(x.shape[0], -1, -1), net._process_input(x)], dim=1)
    states = [net.encoder.dropout(tokens + net.encoder.pos_embedding)]
    for block in net.encoder.layers:
        states.append(block(states[-1]))
    attention = None
    if attend:
        keys = block.ln_1(states[-2])
        attention = block.self_attention(keys[:, :1], keys, keys)[1][:, 0]
    grid = (x.shape[2] // net.patch_size, x.shape[3] // net.patch_size)
    return _from_tokens([net.encoder.ln(state) for state in _pick(states[1:], layers)], grid, attention)


def _read_children(net: Any, x: Tensor, layers: Sequence[int], attend: bool) -> Reading:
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
        # By name, since torch.export may put subclasses of its own in the modules' places.
        for step in child if type(child).__name__ in ("Sequential", "ModuleList") else [child]:
            x = step(x)
            channels_last = channels_last and name != "permute"
            current = x.permute(0, 3, 1, 2) if channels_last else x
            if maps and maps[-1].shape[2:] == current.shape[2:] and not getattr(step, "starts_stage", False):
                maps.pop()
            maps.append(current)
    if family(net) != "timm" and type(net).__name__ == "DenseNet":
        maps[-1] = maps[-1].relu()
    return Reading(_pick(maps, layers), [])


def _read_output(net: Any, x: Tensor, layers: Sequence[int], attend: bool) -> Reading:
    """A module that returns a map, or a list of them."""
    output = net.forward_features(x) if family(net) == "timm" else net(x)
    maps = _pick([output] if isinstance(output, Tensor) else list(output), layers)
    if family(net) == "timm":
        maps = [_on_own_grid(map_, x, getattr(net, "num_prefix_tokens", 1)) for map_ in maps]
    if any(not isinstance(map_, Tensor) or map_.ndim != 4 for map_ in maps):
        raise ValueError(f"A backbone must return (B, C, H, W) feature maps, and {type(net).__name__} does not.")
    return Reading([_channels_first(net, map_) for map_ in maps], [])


def _on_own_grid(output: Tensor, x: Tensor, most_extra: int) -> Tensor:
    """``(B, N, C)`` tokens as maps of the input's shape, if there is such a grid for all but the first few."""
    for stride in range(2, 65) if output.ndim == 3 else ():
        height, width = x.shape[2] // stride, x.shape[3] // stride
        if 0 <= output.shape[1] - height * width <= most_extra:
            return _from_tokens([output], (height, width), None).maps[0]
    return output


def _channels_first(net: Any, maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2) if getattr(net, "output_fmt", None) == "NHWC" else maps
