"""Pictures of what a model does. Each function returns a matplotlib ``Figure``; call its ``savefig``."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from skimage.segmentation import mark_boundaries
from torch import Tensor, nn

from ssnet_torch.data.images import as_image
from ssnet_torch.functional.images import own_size, resize
from ssnet_torch.functional.regions import region_sizes
from ssnet_torch.functional.saliency import saliency_terms, select_salient
from ssnet_torch.models.evidence import region_evidence
from ssnet_torch.models.model import ImageModel
from ssnet_torch.models.running import evaluating, to_device_of
from ssnet_torch.nn import GestaltSaliency, GMPWeights, SalientFeatures, SecondOrder, Superpixels
from ssnet_torch.training.metrics import probabilities

# What to draw, with the options of imshow.
Panel = tuple[np.ndarray, dict[str, Any]]
_SCORES = {"cmap": "magma", "vmin": 0, "vmax": 1}


def stages(model: ImageModel, images: Sequence[Any]) -> Figure:
    """A row for each image or path, with a picture of each stage of the model.

    Example:
        >>> from ssnet_torch import create_model, fit
        >>> images = torch.rand(2, 3, 64, 64)
        >>> model = fit(create_model("ssnet", "resnet18", pretrained=False, scales=[64]), [images])
        >>> [axes.get_title() for axes in stages(model, [images[0]]).axes][:4]
        ['Image', 'Superpixels', 'Connectedness', 'Contrast']
    """
    rows = [_panels(model, as_image(image)) for image in images]
    return _grid(
        [(title if row is rows[0] else "", panel) for row in rows for title, panel in row.items()], len(rows[0])
    )


def explanation(model: ImageModel, image: Any, label: str | None = None) -> Figure:
    """The stages of one image, and the regions that speak for (red) and against (blue) a class, or the likeliest."""
    image = as_image(image)
    panels = _panels(model, image)
    if label is not None and label not in model.classes:
        raise ValueError(f"The model has no class {label!r}. It has {', '.join(model.classes)}.")
    if model.num_classes:
        with evaluating(model):
            chances = probabilities(model(to_device_of(model, [image])), model.multilabel)[0]
        index = int(chances.argmax()) if label is None else model.classes.index(label)
        labels, evidence = region_evidence(model, image, index)
        picture = panels["Image"][0]
        strength = (evidence / evidence.abs().max().clamp(min=1e-6)).numpy()[_stretch(labels, picture)][..., None]
        tint = np.where(strength > 0, (1.0, 0.1, 0.0), (0.0, 0.3, 1.0))
        grey = picture.mean(2, keepdims=True)
        panels[f"Evidence for {model.classes[index]} ({chances[index]:.0%})"] = (
            grey + 0.75 * abs(strength) * (tint - grey),
            {},
        )
    return _grid(list(panels.items()), columns=min(len(panels), -(-len(panels) // 2) + (len(panels) < 4)))


def confusion(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> Figure:
    """The share of each class's images that went to each class, from ``(n, K)`` logits and ``(n,)`` labels.

    Example:
        >>> figure = confusion(torch.tensor([[1.0, 0], [0, 1], [0, 1]]), torch.tensor([0, 0, 1]), ["cat", "dog"])
        >>> figure.axes[0].images[0].get_array().tolist()
        [[50.0, 50.0], [0.0, 100.0]]
    """
    size = len(classes)
    counts = torch.bincount(labels * size + logits.argmax(1), minlength=size**2).view(size, size).cpu()
    percent = (100 * counts / counts.sum(1, keepdim=True).clamp(min=1)).numpy()
    side = min(4 + 0.25 * size, 16)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(percent, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7)
    axes.set(xlabel="Predicted", ylabel="True", title=f"{int(counts.trace())} of {len(labels)} images right")
    if size <= 50:
        axes.set_xticks(range(size), classes, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(size), classes, parse_math=False)
        for row, column in counts.nonzero().tolist():
            color = "white" if percent[row, column] > 50 else "black"
            axes.text(column, row, str(int(counts[row, column])), ha="center", va="center", fontsize=8, color=color)
    return figure


def _grid(panels: list[tuple[str, Panel]], columns: int) -> Figure:
    rows = -(-len(panels) // columns)
    side = min(3.2, 14 / columns)
    figure = Figure(figsize=(side * columns, side * rows * 0.9 + 0.3), layout="constrained")
    for index, (title, (pixels, options)) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.imshow(pixels, **options)
        axes.set_title(title, parse_math=False)
        axes.set_axis_off()
    return figure


def _panels(model: ImageModel, image: Tensor) -> dict[str, Panel]:
    seen = _watch(model, image)
    picture = resize([image], own_size(image.shape[1], image.shape[2], 448))[0].permute(1, 2, 0).clamp(0, 1).numpy()
    panels: dict[str, Panel] = {"Image": (picture, {})}
    if Superpixels in seen:
        small, scores = (part.cpu() for part in seen[Superpixels][2])
        labels = _stretch(small[0], picture)
        panels["Superpixels"] = (mark_boundaries(picture, labels, color=(1, 1, 1)), {})
    if GestaltSaliency in seen:
        pixels, segments = seen[GestaltSaliency][1]
        terms = saliency_terms(pixels, segments, scores.shape[1])
        for title, values in zip(("Connectedness", "Contrast", "Saliency"), (*terms, scores), strict=True):
            panels[title] = (values[0].cpu().numpy()[labels], _SCORES)
    placing = seen[SalientFeatures][0] if SalientFeatures in seen else None
    if placing is not None and placing.ratio < 1:
        kept = select_salient(scores, region_sizes(small.flatten(1), scores.shape[1]) > 0, placing.ratio)
        panels["Kept regions"] = (picture * (0.15 + 0.85 * kept[0].numpy()[labels])[..., None], {})
    # With a crop for each superpixel, positions are not the image's.
    if GMPWeights in seen and not (placing is not None and placing.crop_size):
        _, (_, xy, region, _), weights = seen[GMPWeights]
        panels["GMP weights"] = _weights(xy[region >= 0].cpu(), weights[region >= 0].cpu(), picture)
    if SecondOrder in seen and isinstance(seen[SecondOrder][0].sketch, nn.Identity):
        panels["Second order"] = _matrix(seen[SecondOrder][2][0].cpu(), seen[SecondOrder][0].in_features)
    return panels


def _watch(model: ImageModel, image: Tensor) -> dict[type, tuple[Any, Any, Any]]:
    """The first module of each kind that the image passes through, with its inputs and output."""
    if not isinstance(model, ImageModel):
        raise ValueError("Only a recipe's model can be drawn, and this one is not from create_model or ssnet fit.")
    seen: dict[type, tuple[Any, Any, Any]] = {}

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        seen.setdefault(type(module), (module, inputs, output))

    with evaluating(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(record))
        model.describe(to_device_of(model, [image]))
    return seen


def _stretch(labels: Tensor, picture: np.ndarray) -> np.ndarray:
    return F.interpolate(labels[None, None].float(), picture.shape[:2], mode="nearest-exact")[0, 0].long().numpy()


def _weights(xy: Tensor, weights: Tensor, picture: np.ndarray) -> Panel:
    """Each pixel takes the weight of the nearest feature."""
    centres = (torch.arange(64) + 0.5) / 64
    nearest = torch.cdist(torch.cartesian_prod(centres, centres).flip(1), xy).argmin(1).view(64, 64)
    low, high = np.quantile(weights, [0.02, 0.98])
    return weights.numpy()[_stretch(nearest, picture)], {"vmin": low, "vmax": high}


def _matrix(descriptor: Tensor, side: int) -> Panel:
    rows, columns = torch.triu_indices(side, side)
    matrix = torch.zeros(side, side)
    matrix[rows, columns] = matrix[columns, rows] = descriptor.float()
    limit = float(descriptor.abs().quantile(0.99))
    return matrix.numpy(), {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
