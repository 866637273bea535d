"""Whole methods by name."""

import difflib
import inspect
import json
import logging
from collections.abc import Callable, Container, Sequence
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

import torch
import yaml
from torch import nn

from ssnet_torch.models.architectures import architecture_of
from ssnet_torch.models.backbones import DEFAULT_BACKBONE, create_network, is_address
from ssnet_torch.models.model import ImageModel, Method
from ssnet_torch.models.recipes import RECIPES

logger = logging.getLogger(__name__)

DEFAULT_RECIPE = "salient"
# A head for this many values already takes 4 GB for a thousand classes.
MAX_DESCRIPTOR = 2**20
_NARROWING = ("reduce_to", "out_features", "num_codewords", "levels")
_IN_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a name",
    Sequence[int]: "a list of whole numbers, written [a] or [a,b]",
    Sequence[float]: "a list of numbers, written [a] or [a,b]",
    dict[str, Any]: "a dict, written {name: value}",
}


def list_recipes() -> list[str]:
    """The names that :func:`create_model` takes.

    Example:
        >>> "ssnet" in list_recipes()
        True
    """
    return list(RECIPES)


def recipe_settings(recipe: str) -> dict[str, Any]:
    """A recipe's settings, with their defaults.

    Example:
        >>> recipe_settings("gap")["head"]
        'ridge'
    """
    parameters = inspect.signature(_find(recipe)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def create_model(
    recipe: str = DEFAULT_RECIPE,
    backbone: str | nn.Module | None = None,
    num_classes: int = 0,
    pretrained: bool = True,
    **settings: Any,
) -> ImageModel:
    """Build a model from images to logits or descriptors, in eval mode. Pass it to :func:`ssnet_torch.fit` next.

    Args:
        recipe: One of :func:`list_recipes`.
        backbone: A timm name (also ``hf-hub:`` and ``local-dir:``), ``"torchvision/NAME"``, ``"transformers/NAME"``,
            a model of one of those libraries, or any module that returns feature maps. By default the recipe's own.
            Recipes on hand-made features ignore it.
        num_classes: K, or 0 for a model that gives descriptors.
        pretrained: Whether a named backbone loads its published weights.
        **settings: Any of :func:`recipe_settings`.

    Example:
        >>> model = create_model("gap", "resnet18", num_classes=5, pretrained=False)
        >>> model([torch.rand(3, 40, 60), torch.rand(3, 90, 70)]).shape
        torch.Size([2, 5])
    """
    build, defaults = _find(recipe), recipe_settings(recipe)
    if unknown := [name for name in settings if name not in defaults]:
        raise ValueError(
            f"The recipe {recipe} has no setting {unknown[0]!r}{who_has(unknown[0])}. It has {', '.join(defaults)}."
        )
    settings = _typed(build, plain_settings(settings), defaults)
    if num_classes < 0:
        raise ValueError(f"num_classes must be 0 or more, got {num_classes}.")
    # Defaults are recorded too, so that a checkpoint outlives a change to them.
    settings = plain_settings(defaults | settings)
    # A codebook is allocated before the descriptor's width is known.
    if (codewords := settings.get("num_codewords") or 0) > MAX_DESCRIPTOR:
        raise ValueError(f"{codewords:,} codewords are past the limit of {MAX_DESCRIPTOR:,}: lower num_codewords.")
    blueprint: dict[str, Any] = {"recipe": recipe, "num_classes": num_classes, "settings": settings}
    networks = []
    if _takes_backbone(recipe):
        backbone = getattr(build, "default_backbone", DEFAULT_BACKBONE) if backbone is None else backbone
        networks = [create_network(backbone, pretrained) if isinstance(backbone, str) else backbone]
        named = isinstance(backbone, str) and not is_address(backbone)
        blueprint |= {"backbone": backbone} if named else architecture_of(networks[0])
    method = build(*networks, **settings)
    blueprint["settings"] = plain_settings(settings | method.resolved)
    check_width([*method.stages.values()][-1].out_features, defaults)
    like = next((tensor for network in networks for tensor in network.parameters()), torch.zeros(()))
    return ImageModel(method, blueprint).to(like.device).eval()


def who_has(setting: str) -> str:
    """The end of a sentence that names the recipes with this setting, if there are any."""
    recipes = [name for name in RECIPES if setting in recipe_settings(name)]
    return f", which belongs to {' and '.join(recipes)}" if recipes else ""


def warn_of_unused_backbone(recipe: str, backbone: str | nn.Module | None) -> None:
    """For work on one recipe. Where several share a backbone, those that need none are meant to ignore it."""
    if backbone is not None and not _takes_backbone(recipe):
        logger.warning("The recipe %s uses no backbone, so the one given is ignored.", recipe)


def check_width(width: Any, settings: Container[str]) -> None:
    """Refuse too wide a descriptor before its head is allocated, and name the settings that narrow it."""
    if isinstance(width, int) and width > MAX_DESCRIPTOR:
        raise ValueError(
            f"A descriptor of {width:,} values is past the limit of {MAX_DESCRIPTOR:,}: "
            f"lower {' or '.join(name for name in _NARROWING if name in settings) or 'its width'}."
        )


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as the numbers, text, lists and dicts that a checkpoint can hold without running code."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise ValueError(f"Settings must be numbers, text, or lists or dicts of them, got {type(value).__name__}.")
        return value.tolist()

    return json.loads(json.dumps(settings, default=plain))


def _typed(build: Callable[..., Method], settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Settings checked against the recipe's annotations, since the text "no" would otherwise count as true."""
    if not settings:
        return settings
    from jsonargparse import ArgumentError, ArgumentParser

    parser, types = ArgumentParser(exit_on_error=False), get_type_hints(build)
    for name in settings:
        parser.add_argument(f"--{name}", type=types[name])
    for name, value in settings.items():
        try:
            if dict[str, Any] in get_args(types[name]):
                # The parser would import and build any class that a dict names.
                settings[name] = yaml.safe_load(value) if isinstance(value, str) else value
                if not isinstance(settings[name], dict | None):
                    raise ArgumentError(None, name)
                continue
            settings[name] = parser.parse_object({name: value}).as_dict()[name]
        except (ArgumentError, yaml.YAMLError):
            kinds = get_args(types[name]) if isinstance(types[name], UnionType) else [types[name]]
            wanted = " or ".join(_IN_WORDS.get(kind, str(kind)) for kind in kinds if kind is not NoneType)
            usual = "" if defaults[name] is None else f" The default is {json.dumps(defaults[name])}."
            raise ValueError(f"The setting {name} takes {wanted}; got {value!r}.{usual}") from None
    return settings


def _takes_backbone(recipe: str) -> bool:
    return "network" in inspect.signature(_find(recipe)).parameters


def _find(recipe: str) -> Callable[..., Method]:
    if recipe not in RECIPES:
        close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(str(recipe), RECIPES, n=1))
        raise ValueError(f"Unknown recipe {recipe!r}.{close} The recipes are {', '.join(RECIPES)}.")
    return RECIPES[recipe]
