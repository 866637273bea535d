"""What each stage of a model makes of an image."""

import contextlib
import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from sklearn.neighbors import KDTree
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.regions.pooling import region_sizes
from ssnet_torch.functional.regions.saliency import saliency_terms, select_salient
from ssnet_torch.models.evidence import class_evidence
from ssnet_torch.models.inference import read_for
from ssnet_torch.models.labels import probabilities
from ssnet_torch.models.model import ImageModel
from ssnet_torch.nn import (
    Branches,
    GestaltSaliency,
    GMPWeights,
    LayerFeatures,
    SalientFeatures,
    SecondOrder,
    Superpixels,
    WeightedMoments,
)
from ssnet_torch.plots.figure import Picture
from ssnet_torch.plots.grid import Panel, arrange, outlined, pixels_of, stretch
from ssnet_torch.plots.text import shortened
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.modes import evaluating

_SCORES = {"cmap": "magma", "vmin": 0, "vmax": 1}
_TERMS = {
    "Connectedness": "cut off from the border",
    "Contrast": "unlike the border",
    "Saliency": "the two together",
}
_CHANNELS = 48


def stages(model: ImageModel, images: Sequence[Any]) -> Picture:
    """A row for each image or path, with a picture of each stage of the model.

    Example:
        >>> from ssnet_torch import create_model, fit
        >>> images = torch.rand(2, 3, 64, 64)
        >>> model = fit(create_model("salient", "resnet18", pretrained=False, scales=[64]), [images])
        >>> [axes.get_title() for axes in stages(model, [images[0]]).axes]
        ['Image', 'Saliency', 'Second order']
    """
    if not (rows := [_panels(model, image) for image in _read(model, images)]):
        raise ValueError("There are no images to draw.")
    panels = [
        (title if row is rows[0] else "", panel if row is rows[-1] else dataclasses.replace(panel, key=""))
        for row in rows
        for title, panel in row.items()
    ]
    return arrange(panels, len(rows[0]))


def explanation(model: ImageModel, image: Any, label: str | None = None) -> Picture:
    """One image, the places that speak for (red) and against (blue) a class or the likeliest, and then each stage.

    Example:
        >>> from ssnet_torch import create_model
        >>> model = create_model("gap", "resnet18", num_classes=2, pretrained=False, scales=[64])
        >>> model.classes = ["cat", "dog"]
        >>> explanation(model, torch.rand(3, 48, 64), "dog").axes[1].get_title()[:16]
        'Evidence for dog'
    """
    (image,) = _read(model, [image])
    panels = _panels(model, image)
    if label is not None and label not in model.classes:
        classes = textwrap.shorten(", ".join(model.classes), 200, placeholder=" ...") or "none"
        raise ValueError(f"The model has no class {label!r}. It has {classes}.")
    if model.num_classes:
        with evaluating(model):
            chances = probabilities(model(to_device_of(model, [image])), model.multilabel)[0]
        index = int(chances.argmax()) if label is None else model.classes.index(label)
        name = shortened(model.classes[index], 26)
        gap = " " if len(name) <= 12 else "\n"
        title = f"Evidence for{gap}{name} ({chances[index]:.0%})"
        evidence = _evidence(class_evidence(model, image, index), panels["Image"].pixels)
        panels = {"Image": panels["Image"], title: evidence} | panels
    return arrange(list(panels.items()), len(panels) if len(panels) <= 4 else -(-len(panels) // 2))


def _read(model: ImageModel, images: Sequence[Any]) -> list[Tensor]:
    readable = dataclasses.replace(read_for(model, ImageSet.from_paths(images)), needed_side=None)
    return [readable[index][0] for index in range(len(readable))]


def _panels(model: ImageModel, image: Tensor) -> dict[str, Panel]:
    seen, pixels = _watch(model, image), pixels_of(image)
    panels = {"Image": Panel(pixels)}
    cells = seen[LayerFeatures][2][0] if LayerFeatures in seen else None
    if cells is not None and cells.weight is not None and WeightedMoments in seen:
        key = "the class token's attention" if seen[LayerFeatures][0].backbone.attention else "each cell's energy"
        panels["Saliency"] = _saliency(cells, pixels, key)
    if Superpixels in seen:
        small, scores = (part.cpu() for part in seen[Superpixels][2])
        labels = stretch(small[0], pixels)
        panels["Superpixels"] = Panel(outlined(pixels, small[0]), key=f"at most {scores.shape[1]} regions")
    if GestaltSaliency in seen:
        images, segments = seen[GestaltSaliency][1]
        terms = saliency_terms(images, segments, scores.shape[1])
        for (title, key), values in zip(_TERMS.items(), (*terms, scores), strict=True):
            panels.setdefault(title, Panel(values[0].cpu().numpy()[labels], _SCORES, key))
    placing = seen[SalientFeatures][0] if SalientFeatures in seen else None
    if placing is not None and placing.ratio < 1:
        kept = select_salient(scores, region_sizes(small.flatten(1), scores.shape[1]) > 0, placing.ratio)
        shown = np.where(kept[0].numpy()[labels][..., None], pixels, _hatching(pixels))
        panels["Kept regions"] = Panel(shown, key=f"the most salient {placing.ratio:.0%}")
    # With a crop for each superpixel, positions are not the image's.
    if GMPWeights in seen and not (placing is not None and placing.crop_size):
        _, (_, xy, region, _), weights = seen[GMPWeights]
        panels["GMP weights"] = _weights(xy[0].cpu(), region[0].cpu(), weights[0].cpu(), pixels)
    if second_order := seen.get(WeightedMoments) or seen.get(SecondOrder):
        pool, _, pooled = second_order
        if isinstance(pool.sketch, nn.Identity):
            panels["Second order"] = _matrix(pooled[0].cpu(), pool.in_features, pixels)
    return panels


def _watch(model: ImageModel, image: Tensor) -> dict[type, tuple[Any, Any, Any]]:
    """The first module of each kind that the image passes through, with its inputs and output."""
    if not isinstance(model, ImageModel):
        raise ValueError("Only a recipe's model can be drawn, and this one is not from create_model or ssnet fit.")
    seen: dict[type, tuple[Any, Any, Any]] = {}

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        seen.setdefault(type(module), (module, inputs, output))

    with evaluating(model), contextlib.ExitStack() as stack:
        if isinstance(parts := model.last_stage, Branches):
            # Stages are drawn even if the head has no use for their parts.
            stack.callback(parts.weigh, parts.weights)
            parts.weigh(parts.prior)
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(record))
        model.describe(to_device_of(model, [image]))
    return seen


def _saliency(cells: LocalFeatures, pixels: np.ndarray, key: str) -> Panel:
    """The image, lit where it is salient at the last scale."""
    weight = cells.weight[0] if cells.scale is None else cells.weight[cells.scale == cells.scale.max()]  # type: ignore[index]
    weight = weight.cpu().view(2 * [math.isqrt(len(weight))])
    light = _smooth((weight / weight.quantile(0.98)).clamp(max=1), pixels)
    return Panel(0.65 * colormaps["magma"](light)[..., :3] + 0.35 * pixels.mean(2, keepdims=True), key=key)


def _smooth(values: Tensor, pixels: np.ndarray) -> np.ndarray:
    return nn.functional.interpolate(values[None, None].float(), pixels.shape[:2], mode="bilinear")[0, 0].numpy()


def _hatching(pixels: np.ndarray) -> np.ndarray:
    """Stripes for what is left out, since any plain colour could be the image's own."""
    return np.where(np.indices(pixels.shape[:2]).sum(0) % 16 < 8, 0.55, 0.7)[..., None]


def _weights(xy: Tensor, region: Tensor, weights: Tensor, pixels: np.ndarray) -> Panel:
    """The image, tinted by the mean weight of the nearest features."""
    # Scales may share a grid, and then the nearest feature would be either of two.
    xy, place = xy.unique(dim=0, return_inverse=True)
    weights = weights.new_zeros(len(xy)).scatter_reduce(0, place, weights, "mean", include_self=False)
    region = region.new_zeros(len(xy)).scatter_reduce(0, place, region, "amax", include_self=False)
    centres = (torch.arange(112) + 0.5) / 112
    grid = torch.cartesian_prod(centres, centres).flip(1)
    nearest = stretch(torch.from_numpy(KDTree(xy).query(grid)[1]).view(112, 112), pixels)
    low, high = np.quantile(weights[region >= 0], [0.02, 0.98])
    tint = colormaps["viridis"](((weights - low) / max(high - low, 1e-12)).numpy()[nearest])[..., :3]
    tinted = 0.6 * tint + 0.4 * pixels.mean(2, keepdims=True)
    shown = np.where((region >= 0).numpy()[nearest][..., None], tinted, _hatching(pixels))
    return Panel(shown, key="yellow counts most")


def _matrix(descriptor: Tensor, side: int, pixels: np.ndarray) -> Panel:
    """The corner of the matrix, since single entries of the whole are too small to see."""
    rows, columns = torch.triu_indices(side, side)
    matrix = torch.zeros(side, side)
    matrix[rows, columns] = matrix[columns, rows] = descriptor.float()
    corner = matrix[:_CHANNELS, :_CHANNELS]
    limit = max(float(corner.abs().quantile(0.98)), 1e-12)
    options = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "aspect": pixels.shape[0] / pixels.shape[1]}
    return Panel(corner.numpy(), options, f"{len(corner)} of {side} channels")


def _evidence(evidence: Tensor, pixels: np.ndarray) -> Panel:
    strength = _smooth(evidence / evidence.abs().max().clamp(min=1e-6), pixels)[..., None]
    tint, grey = np.where(strength > 0, (1.0, 0.1, 0.0), (0.0, 0.3, 1.0)), 0.25 + 0.75 * pixels.mean(2, keepdims=True)
    return Panel(grey + 0.75 * abs(strength) * (tint - grey), key="red: for, blue: against")
