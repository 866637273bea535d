"""From images to the descriptors that are searched."""

from typing import Any

from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.model import Model
from ssnet_torch.models.registry import create_model
from ssnet_torch.nn.second_order.descriptors import Sketch
from ssnet_torch.retrieval.compact import Compact

DIMS, WHITEN = 512, 0.0
MAX_DIMS = 4096
# Wider descriptors are sketched to this first, which bounds the projection and the sample that it is fitted to.
SKETCH_WIDTH = 8192
# With no head to weigh them, weak channels and early layers blur a ranking.
_SEARCH_SETTINGS: dict[str, dict[str, Any]] = {
    "ssnet": {"standardize": False, "whole_image": 2.0},
    "gap_matched": {"standardize": False},
}


def search_model(recipe: str, backbone: str | nn.Module | None, pretrained: bool = True, **settings: Any) -> Model:
    """A recipe without a head, with the defaults that suit search."""
    return create_model(recipe, backbone, 0, pretrained, **_SEARCH_SETTINGS.get(recipe, {}) | settings)


class Describer(nn.Module):
    """A model's descriptors, shortened by :class:`Compact` to at most ``dims`` values, or as they are if that is 0."""

    def __init__(
        self, model: Model, dims: int = DIMS, whiten: float = WHITEN, sketch_width: int = SKETCH_WIDTH
    ) -> None:
        super().__init__()
        if not 0 <= dims <= MAX_DIMS:
            raise ValueError(f"dims must be from 1 to {MAX_DIMS}, or 0 for the model's own descriptor; got {dims}.")
        if not 0 <= whiten <= (1 if dims else 0):
            raise ValueError(f"whiten must be from 0 to 1, and 0 when dims is; got {whiten}.")
        self.model, self.dims, self.whiten, self.compact = model, dims, float(whiten), nn.Sequential()
        self.sketch_width = sketch_width
        width: int = model.out_features  # type: ignore[assignment]
        self.out_features = min(dims, width) or width
        if dims:
            if width > sketch_width:
                self.compact.append(Sketch(width, sketch_width))
            self.compact.append(Compact(min(width, sketch_width), self.out_features, whiten))

    def forward(self, images: Images) -> Tensor:
        return self.compact(self.model.describe(prepare(self.model, images))).float()
