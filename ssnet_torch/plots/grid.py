"""Images and maps, side by side."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from skimage.segmentation import mark_boundaries
from torch import Tensor

from ssnet_torch.data.images import as_image
from ssnet_torch.functional.features.images import resize
from ssnet_torch.plots.figure import Picture
from ssnet_torch.plots.text import plain_text_options, shortened

_SIDE = 448


@dataclasses.dataclass
class Panel:
    """``(H, W, 3)`` or ``(H, W)`` pixels, the options of ``imshow``, and a line that says how to read them."""

    pixels: np.ndarray
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    key: str = ""


def gallery(pictures: Mapping[str, Any], outline: Tensor | None = None, columns: int = 4) -> Picture:
    """Draw images and maps under their titles.

    Args:
        pictures: By title, an image or its path; or an ``(h, w)`` tensor, drawn from dark at its least to bright.
        outline: ``(h, w)`` region labels, at any resolution, whose borders are drawn over the images.
        columns: The most pictures in a row.

    Example:
        >>> import torch
        >>> figure = gallery({"Image": torch.rand(3, 40, 60), "Map": torch.rand(4, 6)})
        >>> [axes.get_title() for axes in figure.axes]
        ['Image', 'Map']
    """

    def panel(picture: Any) -> Panel:
        if isinstance(picture, Tensor) and picture.ndim == 2:
            return Panel(picture.float().numpy(force=True), {"cmap": "magma"})
        return Panel(pixels_of(picture) if outline is None else outlined(pixels_of(picture), outline))

    length = min(32, 160 // max(1, min(columns, len(pictures))))
    return arrange(
        [(shortened(str(title), max(length, 3)), panel(picture)) for title, picture in pictures.items()], columns
    )


def arrange(panels: Sequence[tuple[str, Panel]], columns: int) -> Picture:
    """Titled panels in rows, as tall as most of them need."""
    if not panels or columns < 1:
        raise ValueError(f"Expected at least one picture and one column, got {len(panels)} and {columns}.")
    columns = min(columns, len(panels))
    rows, width = -(-len(panels) // columns), min(3.2, 14 / columns)
    shape = statistics.median(panel.pixels.shape[0] / panel.pixels.shape[1] for _, panel in panels)
    height = width * min(max(shape, 0.4), 1.4)
    lettered = len({index // columns for index, (title, _) in enumerate(panels) if title})
    keyed = len({index // columns for index, (_, panel) in enumerate(panels) if panel.key})
    figure = Picture(figsize=(width * columns, height * rows + 0.3 * lettered + 0.2 * keyed), layout="constrained")
    for index, (title, panel) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1, xticks=[], yticks=[], frame_on=False)
        axes.imshow(panel.pixels, **panel.options)
        axes.set_title(title, fontsize=11, **plain_text_options(title))
        axes.set_xlabel(panel.key, fontsize=9, color="0.35")
    return figure


def pixels_of(image: Any) -> np.ndarray:
    """An image as ``(H, W, 3)`` floats, with a longer side of 448."""
    image = as_image(image).detach().cpu()
    height, width = (max(1, round(side * _SIDE / max(image.shape[1:]))) for side in image.shape[1:])
    return resize([image], (height, width))[0].permute(1, 2, 0).clamp(0, 1).numpy()


def stretch(labels: Tensor, pixels: np.ndarray) -> np.ndarray:
    """``(h, w)`` labels at the size of the pixels."""
    return F.interpolate(labels[None, None].cpu().float(), pixels.shape[:2], mode="nearest-exact")[0, 0].long().numpy()


def outlined(pixels: np.ndarray, labels: Tensor) -> np.ndarray:
    """The pixels with the borders of ``(h, w)`` regions in white."""
    return mark_boundaries(pixels, stretch(labels, pixels), color=(1, 1, 1))
