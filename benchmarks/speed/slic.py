"""Superpixels. The other packages run on the CPU, with the images shared out over threads."""

import functools
import importlib.util
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from skimage import data, segmentation
from torch import Tensor
from torchvision.transforms import RandomResizedCrop

from benchmarks.timing import Case
from ssnet_torch.functional.regions.slic import slic


def crops(size: tuple[int, int], count: int) -> Tensor:
    photos = [torch.from_numpy(load()).permute(2, 0, 1) for load in (data.astronaut, data.coffee, data.chelsea)]
    return torch.stack([RandomResizedCrop(size, scale=(0.4, 1))(photos[i % 3]) for i in range(count)])


def on_threads(pool: ThreadPoolExecutor, segment: Callable, images: np.ndarray) -> Callable[[], list[np.ndarray]]:
    return lambda: list(pool.map(segment, images))


def fast_slic(image: np.ndarray, count: int) -> np.ndarray:
    from fast_slic import Slic, avx2, supported_archs

    return (avx2.SlicAvx2 if "x64/avx2" in supported_archs else Slic)(count, num_threads=1).iterate(image)


def as_even_in_colour(images: np.ndarray, ours: Tensor, theirs: list[np.ndarray]) -> None:
    """No two SLICs give the same labels, so check that our regions explain about as much of the pictures."""

    def explained(image: np.ndarray, labels: np.ndarray) -> float:
        centred = image.reshape(-1, 3) - image.mean((0, 1))
        sums = np.array([np.bincount(labels.ravel(), channel) for channel in centred.T])
        return (sums**2 / np.bincount(labels.ravel()).clip(1)).sum() / (centred**2).sum()

    assert np.mean([*map(explained, images, ours.cpu().numpy())]) > np.mean([*map(explained, images, theirs)]) - 0.02


def case(device: torch.device, large: bool) -> Case:
    size, count, batch = ((375, 500), 400, 32) if large else ((112, 112), 64, 4)
    pixels = crops(size, batch)
    images, arrays = (pixels / 255).to(device), pixels.permute(0, 2, 3, 1).contiguous().numpy()
    # Against a GPU, they get every core.
    pool = ThreadPoolExecutor(torch.get_num_threads() if images.is_cpu else os.cpu_count())
    peer = functools.partial(segmentation.slic, n_segments=count)
    others = {"scikit-image": on_threads(pool, peer, arrays / np.float32(255))}
    if importlib.util.find_spec("fast_slic"):
        others["fast-slic"] = on_threads(pool, functools.partial(fast_slic, count=count), arrays)
    work = f"SLIC, B={batch}, {size[1]} x {size[0]}, {count} segments"
    return Case(work, functools.partial(slic, images, count), others, functools.partial(as_even_in_colour, arrays))
