"""Made-up photos, so that the timings need no data set."""

import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor

CLASSES = 4


def photos(count: int, height: int, width: int) -> Tensor:
    """``(B, 3, H, W)`` uint8 noise with detail at every scale, so that it segments and compresses as photos do."""
    layers = (torch.randn(count, 3, 2 + height // cell, 2 + width // cell) * cell**0.4 for cell in (2, 8, 32, 128))
    pixels = sum(F.interpolate(layer, (height, width), mode="bilinear") for layer in layers)
    return (128 + 8 * pixels).clamp(0, 255).byte()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def new_folder() -> Path:
    """An empty folder that lasts until the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def jpegs(count: int, height: int, width: int) -> tuple[list[Path], list[int]]:
    """Files and their labels. The images of a class are one photo, shifted by different amounts."""
    sources = [Image.fromarray(photos(1, height, width)[0].permute(1, 2, 0).numpy()) for _ in range(CLASSES)]
    folder = new_folder()

    def write(index: int) -> Path:
        ImageChops.offset(sources[index % CLASSES], index, index // 7).save(path := folder / f"{index}.jpg", quality=90)
        return path

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(write, range(count))), [index % CLASSES for index in range(count)]
