"""Pictures of what a model does."""

import contextlib
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from skimage.segmentation import mark_boundaries
from torch import Tensor, nn

from ssnet_torch.data.images import as_image
from ssnet_torch.functional.images import own_size, resize
from ssnet_torch.models.fitting import evaluating, to_device_of
from ssnet_torch.models.model import ImageModel
from ssnet_torch.nn.gmp import GMPWeights
from ssnet_torch.nn.second_order import SecondOrder
from ssnet_torch.nn.superpixels import Superpixels


def stages(model: ImageModel, images: list[Any]) -> Figure:
    """A row for each image or path: its superpixels, saliency, GMP weights and second-order matrix in an SSNet model.

    Example:
        >>> from ssnet_torch import create_model, fit
        >>> images = torch.rand(2, 3, 64, 64)
        >>> model = fit(create_model("ssnet", "resnet18", pretrained=False, scales=[64]), [images])
        >>> len(stages(model, [images[0]]).axes)
        5
    """
    figure = Figure(figsize=(12, 2.2 * len(images) + 0.4), layout="constrained")
    for row, image in zip(figure.subplots(len(images), 5, squeeze=False), map(as_image, images), strict=True):
        seen = _watch(model, image)
        labels, saliency = (part[0].cpu() for part in seen[Superpixels][1])
        picture = resize([image], own_size(image.shape[1], image.shape[2], 448))[0].permute(1, 2, 0).cpu().numpy()
        labels = nn.functional.interpolate(labels[None, None].float(), picture.shape[:2], mode="nearest-exact")[
            0, 0
        ].long()
        row[0].imshow(picture.clip(0, 1))
        row[1].imshow(mark_boundaries(picture.clip(0, 1), labels.numpy(), color=(1, 1, 1)))
        row[2].imshow(saliency[labels].numpy(), cmap="magma", vmin=0, vmax=1)
        if GMPWeights in seen:
            _draw_weights(row[3], picture, seen[GMPWeights][0][1][0].cpu(), seen[GMPWeights][1][0].cpu())
        if SecondOrder in seen:
            _draw_matrix(row[4], seen[SecondOrder][1][0].cpu(), seen[SecondOrder][0][0].shape[-1])
        for axes in row:
            axes.set_axis_off()
    titles = ("Image", "Superpixels", "Saliency", "GMP weights (rare is bright)", "Second-order matrix")
    for axes, title in zip(figure.axes, titles, strict=False):
        axes.set_title(title)
    return figure


def _watch(model: ImageModel, image: Tensor) -> dict[type, tuple[Any, Any]]:
    """The inputs and output of the first module of each kind that the image passes through."""
    seen: dict[type, tuple[Any, Any]] = {}

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        seen.setdefault(type(module), (inputs, output))

    with evaluating(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(record))
        model.describe(to_device_of(model, [image]))
    if Superpixels not in seen:
        raise ValueError("This model has no superpixels to draw: use one of the ssnet recipes.")
    return seen


def _draw_weights(axes: Any, picture: np.ndarray, xy: Tensor, weights: Tensor) -> None:
    height, width = picture.shape[:2]
    axes.imshow(picture.mean(2), cmap="gray", vmin=0, vmax=2)
    low, high = np.quantile(weights, [0.02, 0.98])
    axes.scatter(
        xy[:, 0] * width - 0.5, xy[:, 1] * height - 0.5, c=weights.numpy(), s=7, linewidths=0, vmin=low, vmax=high
    )


def _draw_matrix(axes: Any, descriptor: Tensor, side: int) -> None:
    rows, columns = torch.triu_indices(side, side)
    matrix = torch.zeros(side, side)
    matrix[rows, columns] = matrix[columns, rows] = descriptor.float()
    limit = float(descriptor.abs().quantile(0.99))
    axes.imshow(matrix.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
