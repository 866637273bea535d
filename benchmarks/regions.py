"""Measure superpixels on BSDS and saliency on ECSSD, and print Markdown tables."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import io, ndimage
from skimage import segmentation
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ssnet_torch.data import read_image
from ssnet_torch.functional.regions.saliency import saliency
from ssnet_torch.functional.regions.slic import slic

Method = Callable[[Tensor], np.ndarray]
"""From a ``(1, 3, H, W)`` image to an ``(H, W)`` map."""


def our_slic(image: Tensor, num_segments: int = 100, backend: str = "native") -> np.ndarray:
    return slic(image, num_segments, backend=backend)[0].numpy()


def skimage_slic(image: Tensor, num_segments: int = 100) -> np.ndarray:
    return segmentation.slic(image[0].permute(1, 2, 0).numpy(), num_segments, compactness=10, start_label=0)


def our_saliency(image: Tensor, num_segments: int = 100, **settings: int) -> np.ndarray:
    labels = slic(image, num_segments)
    return saliency(image, labels, num_segments, **settings)[0, labels[0]].numpy()


def centre_prior(image: Tensor) -> np.ndarray:
    y, x = np.meshgrid(*[np.linspace(-1, 1, side) for side in image.shape[2:]], indexing="ij")
    return -np.hypot(y, x)


def superpixel_quality(folder: Path, method: Method) -> dict[str, float]:
    """Means over each image's human segmentations, then over images. A boundary is found within two pixels."""
    rows = []
    for path in sorted((folder / "images").glob("*.jpg")):
        labels = method(read_image(path)[None] / 255)
        edges = (np.diff(labels, axis=0, append=labels[-1:]) != 0) | (np.diff(labels, append=labels[:, -1:]) != 0)
        near = ndimage.maximum_filter(edges, size=5)
        scores = []
        for truth in io.loadmat(folder / "groundTruth" / f"{path.stem}.mat")["groundTruth"][0]:
            segments = truth["Segmentation"][0, 0]
            overlap = np.zeros((labels.max() + 1, segments.max() + 1))
            np.add.at(overlap, (labels, segments), 1)
            scores.append([overlap.max(1).sum() / labels.size, near[truth["Boundaries"][0, 0] > 0].mean()])
        rows.append([len(np.unique(labels)), *np.mean(scores, axis=0), edges.mean()])
    return dict(zip(["Segments", "ASA", "Boundary recall", "Boundary pixels"], np.mean(rows, axis=0), strict=True))


def saliency_quality(folder: Path, method: Method) -> dict[str, float]:
    """Maps are stretched to [0, 1]. F has beta^2 = 0.3, from mean precision and recall at each of 256 thresholds."""
    rows, curves = [], []
    for path in sorted((folder / "images").glob("*.jpg")):
        truth = np.asarray(Image.open(folder / "masks" / f"{path.stem}.png").convert("L")).ravel() > 127
        scores = method(read_image(path)[None] / 255).ravel()
        scores = (scores - scores.min()) / np.ptp(scores)
        levels = (scores * 255).round().astype(int)
        inside, outside = np.bincount(levels[truth], minlength=256), np.bincount(levels[~truth], minlength=256)
        auc = roc_auc_score(np.repeat([1, 0], 256), np.tile(range(256), 2), sample_weight=np.r_[inside, outside])
        rows.append([auc, np.abs(scores - truth).mean()])
        hits = inside[::-1].cumsum()
        curves.append([hits / (inside + outside)[::-1].cumsum(), hits / truth.sum()])
    (auc, error), (precision, recall) = np.mean(rows, axis=0), np.mean(curves, axis=0)
    return {"AUC": auc, "Max F": np.max(1.3 * precision * recall / (0.3 * precision + recall)), "MAE": error}


def print_table(measure: Callable[[Path, Method], dict[str, float]], folder: Path, methods: dict[str, Method]) -> None:
    rows = {name: measure(folder, method) for name, method in methods.items()}
    columns = list(next(iter(rows.values())))
    print(f"\n| Method | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' if value < 1 else f'{value:.1f}' for value in row.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regions", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds bsds20/ and ecssd100/")
    data = parser.parse_args().data

    methods = {f"native, {count}": functools.partial(our_slic, num_segments=count) for count in (25, 70, 100, 400)}
    methods |= {
        f"scikit-image, {count}": functools.partial(skimage_slic, num_segments=count) for count in (40, 100, 140, 500)
    }
    if importlib.util.find_spec("fast_slic"):
        methods["fast-slic, 100"] = functools.partial(our_slic, backend="fast-slic")
    print_table(superpixel_quality, data / "bsds20", methods)

    methods = {f"{count} segments": functools.partial(our_saliency, num_segments=count) for count in (25, 100, 400)}
    methods |= {f"100 segments, rounds={rounds}": functools.partial(our_saliency, rounds=rounds) for rounds in (0, 10)}
    print_table(saliency_quality, data / "ecssd100", methods | {"Nearness to the centre": centre_prior})


if __name__ == "__main__":
    main()
