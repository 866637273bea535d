"""From images to the descriptors that are searched."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.functional.features.images import Images
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.model import Model
from ssnet_torch.nn.second_order.descriptors import Sketch
from ssnet_torch.retrieval.compact import Compact

DIMS, WHITEN = 512, 0.0
MAX_DIMS = 4096
# The most images that a describer is fitted to.
SAMPLE_IMAGES = 512
# Wider descriptors are sketched to this first, which bounds the projection and the sample that it is fitted to.
SKETCH_WIDTH = 8192


class Describer(nn.Module):
    """A model's descriptors, shortened by :class:`Compact` to at most ``dims`` values, or as they are if that is 0."""

    # Having this tells the fit driver to pass images as they were read, since ``forward`` prepares them for the model.
    needed_side = None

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

    def fit(self, sample: ImageSet, **options: Any) -> Tensor:
        """Fit what is unfitted to at most ``SAMPLE_IMAGES`` images, and return their descriptors from the same pass."""
        batches: list[Tensor] = []
        solve(self, sample, on_outputs=batches.append, **options)
        return finite(torch.cat(batches).cpu())


def finite(descriptors: Tensor) -> Tensor:
    """The descriptors, once it is sure that distances between them are numbers."""
    if not descriptors.isfinite().all():
        raise ValueError("The model gave NaN or inf for some images. In half precision, try 32-true.")
    return descriptors
