"""A network's architecture as plain values, from which a checkpoint builds it again offline.

Those values come from a file. So they never name a place to read from, and only go to constructors.
"""

import inspect
import json
from typing import Any

import torch
from torch import nn

from ssnet_torch.models.backbones import TRANSFORMERS, create_network, is_address
from ssnet_torch.nn.backbones.readers import body_of, family

# They say how a module runs or where it came from, and not what it computes.
_MODES = {"training", "grad_checkpointing", "gradient_checkpointing", "fused_attn", "name_or_path"}


def architecture_of(net: Any) -> dict[str, Any]:
    """A blueprint's ``backbone`` and ``backbone_arguments``. The name is None unless they build the same structure."""
    net = body_of(net)
    if family(net) == "transformers":
        name = TRANSFORMERS + net.config.model_type
        arguments = {key: value for key, value in net.config.to_dict().items() if key in _own_fields(type(net.config))}
    elif "architecture" in getattr(net, "pretrained_cfg", {}):
        name, arguments = _timm_name(net.pretrained_cfg), dict(getattr(net, "_model_args", {}))
        arguments |= {"num_classes": net.num_classes} if hasattr(net, "num_classes") else {}
    else:
        return {"backbone": None}
    try:
        found = json.loads(json.dumps({"backbone": name, "backbone_arguments": arguments}))
        with torch.device("meta"):
            twin = network_from(found)
    except (AssertionError, RuntimeError, TypeError, ValueError):  # Such as for an argument that is a class.
        return {"backbone": None}
    return found if _same_structure(net, body_of(twin)) else {"backbone": None}


def network_from(blueprint: dict[str, Any]) -> nn.Module:
    """The network that a blueprint describes, with random weights."""
    name, arguments = blueprint["backbone"], blueprint.get("backbone_arguments")
    if name is None:
        raise ValueError("This model was built on a network of your own: pass it again, as load(path, backbone=...).")
    if arguments is None and not is_address(name):
        return create_network(name, pretrained=False)
    if name.startswith(TRANSFORMERS):
        return _transformers_network(name.removeprefix(TRANSFORMERS), arguments or {})
    import timm
    from timm.models import build_model_with_cfg

    # The factories' own arguments name files and addresses.
    reserved = {key for make in (timm.create_model, build_model_with_cfg) for key in inspect.signature(make).parameters}
    if is_address(name) or not timm.is_model(name) or not reserved.isdisjoint(arguments or {}):
        raise _refusal(name)
    return timm.create_model(name, pretrained=False, **arguments or {})


def _transformers_network(kind: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        from transformers import CONFIG_MAPPING, AutoModel
    except ImportError as error:
        raise ValueError("This model's backbone needs transformers: pip install transformers.") from error
    config = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401 (its get() finds nothing)
    fields = _own_fields(config) if config else set()
    # A model that holds another one fetches that by name.
    if "num_channels" not in fields or any("backbone" in key for key in fields) or not fields >= arguments.keys():
        raise _refusal(TRANSFORMERS + kind)
    return AutoModel.from_config(config(**arguments), trust_remote_code=False)  # type: ignore[misc]


def _own_fields(config: Any) -> set[str]:
    """The settings of one kind of model, without those that all share, which can name code to fetch."""
    from transformers import PreTrainedConfig

    shared = inspect.signature(PreTrainedConfig).parameters
    own = {key for key in inspect.signature(config).parameters if key not in shared and not key.startswith("_")}
    return set() if config.sub_configs else own | {"out_features", "out_indices"} & set(dir(config))


def _refusal(name: str) -> ValueError:
    return ValueError(f"The stored backbone {name!r} is no plain architecture: pass it as load(path, backbone=...).")


def _timm_name(config: dict[str, Any]) -> str:
    from timm import list_pretrained

    tagged = f"{config['architecture']}.{config.get('tag')}"
    return tagged if list_pretrained(tagged) else config["architecture"]


def _same_structure(net: nn.Module, twin: nn.Module) -> bool:
    """Whether the modules, the weights' shapes and the plain settings, such as numbers of heads, all agree."""

    def facts(model: nn.Module) -> dict[str, Any]:
        found: dict[str, Any] = {key: value.shape for key, value in model.state_dict().items()}
        for name, module in model.named_modules():
            found[name] = (type(module), module.extra_repr().replace("[", "(").replace("]", ")"))
            plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str)}
            found |= {f"{name}.{key}": value for key, value in plain.items() if key not in _MODES and key[0] != "_"}
        # Only some of a transformers model's classes have a pooler, which is never used.
        return {key: value for key, value in found.items() if not key.startswith("pooler")}

    own, built = facts(net), facts(twin)
    extra = own.keys() - built.keys()
    return built.items() <= own.items() and extra.isdisjoint([*net.state_dict(), *dict(net.named_modules())])
