"""Bring checkpoints of earlier formats up to date.

The values here are those that the code had when a format was current. They never follow today's defaults.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.models.recipes.shared import backbone_at
from ssnet_torch.nn.backbones.backbone import Backbone

_SECOND_ORDER = {"reduce_to": 256, "mode": "sqrt", "out_features": None, "iterations": 4, "eps": 0.1, "alpha": None}
_SECOND_ORDER |= {"frobenius": True, "seed": 0}
_SSNET = {"num_regions": 100, "unit": True, "singles": 0.5, "saliency_floor": 0.5, "coordinates": 0.3}
_SSNET |= {"second_order": True, "gmp": True, "lambda1": 1.0, "lambda2": 0.1, "sigma": 1.0}
_POOLS: dict[str, dict[str, Any]] = {
    "second_order": _SECOND_ORDER,
    "ssnet": _SECOND_ORDER | _SSNET,
    "generalized_max": {"ridge": 1.0},
    "fisher": {"reduce_to": 256, "num_codewords": 8, "alpha": 0.5, "variance_floor": 3.0, "trainable": True},
    "vlad": {"reduce_to": 256, "num_codewords": 32, "alpha": 0.5, "trainable": True},
    "spatial_pyramid": {"levels": 3},
    "spatial_pyramid_match": {"levels": 3, "num_prototypes": 256, "standardize": True},
}
_PREFERRED_LAYERS = {"ssnet": (-3, -2, -1), "gap_matched": (-3, -2, -1), "ssnet_paper": (-2,)}


def from_format_1(record: dict[str, Any], state: dict[str, Tensor], network: Callable[[], nn.Module]) -> None:
    """Fill in what format 1 left to the code, and rename its weights, in place. ``network`` makes the backbone."""
    record["intensity_range"] = None
    if (blueprint := record["blueprint"]) is None:
        return
    recipe, settings = blueprint.get("recipe"), blueprint.get("settings", {})
    if recipe is None and blueprint["pool"]:
        blueprint["settings"] = _pool(blueprint["pool"], settings)
    if recipe in ("ssnet", "gap_matched", "gap", "drop_in", "ssnet_paper"):
        _resolve_maps(
            recipe, settings, backbone_at(network(), settings.get("layers"), _PREFERRED_LAYERS.get(recipe, ()))
        )
    if recipe == "drop_in":
        settings |= {"pool_settings": _pool(settings["pool"], settings["pool_settings"] or {}), "superpixels": False}
    elif recipe == "ssnet":
        _group_ssnet_layers(settings, state)
    elif recipe == "ssnet_sift":
        settings["normalize"] = False
        weights = [*[1.0] * settings["first_order"], 0.7, *[2.2] * settings["second_order"]]
        state["model.stages.pool.lengths"] = torch.tensor(weights) / math.hypot(*weights)
    elif recipe in ("ssnet_paper", "ssnet_sift_paper") and settings["num_codewords"] is None:
        settings["num_codewords"] = 128 if settings["encoder"] in ("fisher", "vlad") else 1000


def _pool(name: str, given: dict[str, Any]) -> dict[str, Any]:
    settings = _POOLS[name] | given
    if settings.get("alpha", 0) is None:
        settings["alpha"] = 0.5 if settings["mode"] == "max" else 1.0
    return settings


def _resolve_maps(recipe: str, settings: dict[str, Any], backbone: Backbone) -> None:
    if recipe in _PREFERRED_LAYERS:
        settings["layers"] = list(backbone.layers)
    if recipe == "drop_in":
        settings["size"] = settings["size"] or backbone.usual_size
    elif recipe == "gap":
        settings["scales"] = settings["scales"] or [backbone.usual_size]
    elif recipe != "ssnet_paper":
        usual = [96] if settings.get("crops") else [backbone.usual_size] if backbone.fixed_size else [224, 448]
        settings["max_grid"] = max(448, *settings["scales"] or [0]) // 16
        settings["scales"] = settings["scales"] or usual


def _group_ssnet_layers(settings: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Each layer had a branch of its own, and the whole image's came after those."""
    layers = settings["layers"]
    settings |= {"gestalt": True, "cells": False, "normalize": False, "part_weights": {f"regions {layers[-1]}": 0.6}}

    def renamed(key: str) -> str:
        key = re.sub(r"^(model\.stages\.pool)\.(\d+)\.1\.stage\.", r"\1.0.reduce.\2.1.stage.", key)
        return re.sub(rf"^(model\.stages\.pool)\.{len(layers)}\.", r"\1.1.", key)

    for key in list(state):
        state[renamed(key)] = state.pop(key)
