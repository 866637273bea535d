"""The recipes' defaults for search, where no head learns which channels and parts of a descriptor count."""

from typing import Any

from torch import nn

from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.recipes.salient_parts import BACKBONE
from ssnet_torch.models.registry import create_model
from ssnet_torch.nn.parts import Branches

# Standardising lets weak channels blur a ranking.
_SETTINGS: dict[str, dict[str, Any]] = {"gap_matched": {"standardize": False}}
# The early class tokens of the default backbone add colour and texture. They vary so little that they need more weight.
_EARLY_TOKENS = {"first_order -9": 2.5, "first_order -5": 1.2}


def search_model(recipe: str, backbone: str | nn.Module | None, pretrained: bool = True, **settings: Any) -> ImageModel:
    """A recipe without a head, with the defaults that suit search."""
    model = create_model(recipe, backbone, 0, pretrained, **_SETTINGS.get(recipe, {}) | settings)
    resolved, parts = model.blueprint["settings"], model.last_stage
    if isinstance(parts, Branches) and resolved.get("part_weights", {}) is None:
        resolved["part_weights"] = {name: _weight(name, model) * parts.prior[name] for name in parts.widths}
        parts.with_prior(resolved["part_weights"])
    return model


def _weight(part: str, model: ImageModel) -> float:
    """Of a transformer the last layer counts, and of any other network all; of the second orders, the salient ones."""
    kind, _, layer = part.partition(" ")
    if model.blueprint["backbone"] == BACKBONE and part in _EARLY_TOKENS:
        return _EARLY_TOKENS[part]
    early = model.backbone.has_token and layer not in ("", str(model.backbone.layers[-1]))
    return 0.0 if early or (kind == "moments" and f"salient_{part}" in model.last_stage.widths) else 1.0
