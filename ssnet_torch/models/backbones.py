"""Networks by name, from timm and torchvision."""

import difflib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ssnet_torch.nn.backbones.readers import family

DEFAULT_BACKBONE = "convnext_tiny.fb_in22k"
_TORCHVISION = "torchvision/"


def create_network(name: str, pretrained: bool = True) -> nn.Module:
    """A classifier by its timm name, such as ``"convnext_tiny.fb_in22k"``, or as ``"torchvision/resnet50"``."""
    make = _torchvision_maker(name, pretrained) if name.startswith(_TORCHVISION) else _timm_maker(name, pretrained)
    try:
        return make()
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and RuntimeError.
        if not pretrained:
            raise
        cause = str(error).strip().partition("\n")[0][:100]
        raise OSError(
            f"Could not download the pretrained weights of {name!r} ({type(error).__name__}: {cause}). "
            "Check the network connection: they are needed once, and then kept."
        ) from error


def network_name(net: Any) -> str | None:
    """The name that builds a network of the same structure as ``net``, if there is one."""
    if family(net) != "timm" or "architecture" not in net.pretrained_cfg:
        return None
    import timm

    name = ".".join(filter(None, [net.pretrained_cfg["architecture"], net.pretrained_cfg.get("tag")]))
    with torch.device("meta"):
        twin = timm.create_model(name, num_classes=net.num_classes)
    shapes = [{key: value.shape for key, value in model.state_dict().items()} for model in (net, twin)]
    return name if repr(twin) == repr(net) and shapes[0] == shapes[1] else None


def _timm_maker(name: str, pretrained: bool) -> Callable[[], nn.Module]:
    import timm
    from timm.models import get_pretrained_cfg, is_model_in_modules

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise _unknown(name, timm.list_models())
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:
        raise _unknown(name, timm.list_pretrained(f"{architecture}.*")) from None
    if pretrained and not (config and config.has_weights):
        raise ValueError(f"timm has no pretrained weights for the backbone {name!r}: choose another.")
    flexible = is_model_in_modules(architecture, ["vision_transformer", "deit", "eva"])
    options: dict[str, Any] = {"dynamic_img_size": True} if flexible else {}

    def make() -> nn.Module:
        if pretrained and config and config.hf_hub_id and not config.hf_hub_filename:
            _check_hub(config.hf_hub_id)
        return timm.create_model(name, pretrained=pretrained, **options)

    return make


def _check_hub(repository: str) -> None:
    """Fail at once if weights are needed and the hub is out of reach, where its client would retry for a minute."""
    import huggingface_hub as hub

    files = ("model.safetensors", "pytorch_model.bin")
    if not any(isinstance(hub.try_to_load_from_cache(repository, file), str) for file in files):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, files[0]))
        except Exception as error:
            # A hub that is only slow or busy is worth the retries. The errors' types vary with the client's version.
            if "Connect" in type(error).__name__:
                raise


def _torchvision_maker(name: str, pretrained: bool) -> Callable[[], nn.Module]:
    from torchvision import models

    known = [_TORCHVISION + model for model in models.list_models(module=models)]
    if name not in known:
        raise _unknown(name, known)
    name = name.removeprefix(_TORCHVISION)
    weights = models.get_model_weights(name)["DEFAULT"]
    # These two turn the option on by themselves only when they load weights, and a checkpoint is loaded without.
    options = {"transform_input": True} if name in ("googlenet", "inception_v3") else {}
    transform = weights.transforms()
    side = transform.crop_size[0]

    def make() -> nn.Module:
        net = models.get_model(name, weights=weights if pretrained else None, **options)
        net.pretrained_cfg = {"mean": transform.mean, "std": transform.std, "input_size": (3, side, side)}
        return net

    return make


def _unknown(name: str, known: list[str]) -> ValueError:
    close = difflib.get_close_matches(name, known, n=3)
    hint = f"Did you mean {', '.join(close)}?" if close else "Give a name from timm.list_models(), or torchvision/NAME."
    return ValueError(f"Unknown backbone {name!r}. {hint}")
