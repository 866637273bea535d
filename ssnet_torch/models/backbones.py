"""Networks by name, from timm, torchvision and transformers."""

import difflib
from collections.abc import Callable
from typing import Any

from torch import nn

DEFAULT_BACKBONE = "convnext_tiny.fb_in22k"
TRANSFORMERS = "transformers/"
_TORCHVISION = "torchvision/"


def create_network(name: str, pretrained: bool = True) -> nn.Module:
    """A network by a timm name (also ``hf-hub:``, ``local-dir:``), ``torchvision/NAME`` or ``transformers/NAME``."""
    if is_address(name):
        try:
            return _from_address(name, pretrained)
        except Exception as error:  # Besides the hub's errors, a configuration may lack any key.
            raise OSError(
                f"Could not load the backbone {name!r} ({_cause(error)}). hf-hub: and local-dir: name a model that "
                f"timm saved, and {TRANSFORMERS}NAME one that transformers did."
            ) from error
    make = _torchvision_maker(name, pretrained) if name.startswith(_TORCHVISION) else _timm_maker(name, pretrained)
    try:
        return make()
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and RuntimeError.
        if not pretrained:
            raise
        raise OSError(
            f"Could not download the pretrained weights of {name!r} ({_cause(error)}). "
            "Check the network connection: they are needed once, and then kept."
        ) from error


def is_address(name: str) -> bool:
    """Whether a name points to a repository or a folder, and not to an architecture that a library knows."""
    return ":" in name or name.startswith(TRANSFORMERS)


def _cause(error: Exception) -> str:
    return type(error).__name__ + ": " + str(error).strip().partition("\n")[0][:100]


def _from_address(name: str, pretrained: bool) -> nn.Module:
    if name.startswith(TRANSFORMERS):
        from transformers import AutoConfig, AutoModel

        place = name.removeprefix(TRANSFORMERS)
        if pretrained:
            return AutoModel.from_pretrained(place, trust_remote_code=False).float()
        return AutoModel.from_config(AutoConfig.from_pretrained(place, trust_remote_code=False)).float()
    import timm
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    source, place = timm.models.parse_model_name(name)
    architecture = (load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path)(place)[1]
    return timm.create_model(name, pretrained=pretrained, **_any_size(architecture))


def _timm_maker(name: str, pretrained: bool) -> Callable[[], nn.Module]:
    import timm
    from timm.models import get_pretrained_cfg

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise _unknown(name, timm.list_models())
    try:
        config = get_pretrained_cfg(name)
    except RuntimeError:
        raise _unknown(name, timm.list_pretrained(f"{architecture}.*")) from None
    if pretrained and not (config and config.has_weights):
        raise ValueError(f"timm has no pretrained weights for the backbone {name!r}: choose another.")

    def make() -> nn.Module:
        if pretrained and config and config.hf_hub_id and not config.hf_hub_filename:
            _check_hub(config.hf_hub_id)
        return timm.create_model(name, pretrained=pretrained, **_any_size(architecture))

    return make


def _any_size(architecture: str) -> dict[str, Any]:
    from timm.models import is_model_in_modules

    return (
        {"dynamic_img_size": True} if is_model_in_modules(architecture, ["vision_transformer", "deit", "eva"]) else {}
    )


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
