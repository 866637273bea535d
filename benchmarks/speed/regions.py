"""Superpixels and saliency. The other packages run on the CPU, with the images shared out over threads."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from skimage import data, segmentation
from torch import Tensor
from torchvision.transforms import RandomResizedCrop

from benchmarks.timing import Case
from ssnet_torch.functional.regions.saliency import bottleneck_distance, saliency
from ssnet_torch.functional.regions.slic import slic
from tests.reference import saliency as reference


def crops(size: tuple[int, int], count: int = 32) -> Tensor:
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


def relax_once(weights: Tensor, distance: Tensor) -> Tensor:
    return distance.minimum(weights.maximum(distance[:, None]).amin(2))


def relax(weights: Tensor, seeds: Tensor, once: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    distance = torch.where(seeds, 0, torch.inf)
    while not torch.equal(step := once(weights, distance), distance):
        distance = step
    return distance


def bottleneck_case(batch: int, nodes: int, device: torch.device) -> Case:
    """Random points, each joined to its ten or so nearest, with seeds along two sides."""
    points = torch.rand(batch, nodes, 2, device=device)
    weights, seeds = (points[:, None] - points[:, :, None]).norm(dim=3), (points < 0.1).any(2)
    weights = weights.masked_fill(weights > 2 / nodes**0.5, torch.inf)
    steps = {"eager": relax_once, "compiled": torch.compile(relax_once, dynamic=False)}
    return Case(
        f"Bottleneck distance, {batch} x {nodes} nodes",
        lambda: bottleneck_distance(weights, seeds),
        {f"min-max relaxation, {way}": functools.partial(relax, weights, seeds, once) for way, once in steps.items()},
        torch.testing.assert_close,
    )


def cases(device: torch.device) -> Iterator[Case]:
    # Against a GPU, they get every core.
    pool = ThreadPoolExecutor(torch.get_num_threads() if device.type == "cpu" else os.cpu_count())
    for size, count in ((224, 224), 100), ((128, 128), 25), ((375, 500), 400):
        pixels = crops(size)
        images, arrays = (pixels / 255).to(device), pixels.permute(0, 2, 3, 1).contiguous().numpy()
        peer = functools.partial(segmentation.slic, n_segments=count)
        alternatives = {"scikit-image": on_threads(pool, peer, arrays / np.float32(255))}
        if importlib.util.find_spec("fast_slic"):
            alternatives["fast-slic"] = on_threads(pool, functools.partial(fast_slic, count=count), arrays)
        name = f"SLIC, 32 x {size[0]} x {size[1]}, {count} segments"
        agree = functools.partial(as_even_in_colour, arrays)
        goals = {"scikit-image": 25} if images.is_cpu else {"fast-slic": 5}
        yield Case(name, functools.partial(slic, images, count), alternatives, agree, goals=goals)

    images = (crops((224, 224)) / 255).to(device)
    labels = slic(images)
    pairs = list(zip(images.permute(0, 2, 3, 1).cpu().double().numpy(), labels.cpu().numpy(), strict=True))
    yield Case(
        "Saliency, 32 x 224 x 224, 100 segments",
        lambda: saliency(images, labels, 100),
        {"the tests' NumPy and SciPy loops": lambda: [reference.saliency(*pair, 100) for pair in pairs]},
        lambda ours, theirs: np.testing.assert_array_less(np.abs(ours.cpu().numpy() - theirs).mean(), 1e-2),
    )

    yield bottleneck_case(32, 100, device)
    yield bottleneck_case(7, 413, device)
