"""Small synthetic images whose classes are stripes in different directions, and a network to go with them."""

import numpy as np
import torch
from PIL import Image

CLASSES = ["across", "down", "slanted"]
# A real architecture with few weights, at a size that keeps the tests quick.
BACKBONE = "test_resnet"
SMALL = {"scales": [64], "reduce_to": 8, "num_segments": 9}
_WORDS = {"reduce_to": 8, "num_codewords": 8}
_PAPER = _WORDS | {"code_width": 24, "num_segments": 9}
# Settings that make each recipe quick.
QUICK = {
    "salient": {"scales": [64], "reduce_to": 8},
    "probe": {"scales": [64]},
    "ssnet": SMALL,
    "ssnet_sift": _WORDS | {"num_words": 12, "num_segments": 9},
    "ssnet_paper": _PAPER | {"reduce_to": 4, "crop_size": 64, "num_segments": 4},
    "ssnet_sift_paper": _PAPER,
    "scc": _WORDS,
    "dspmk": {"levels": 3},
    "roi_bow": {"num_codewords": 16},
    "bow": {"num_codewords": 16},
    "drop_in": {"size": 64, "pool_settings": {"reduce_to": 8}},
    "gap": {"scales": [64]},
    "gap_matched": {"scales": [64]},
    "fisher_sift": _WORDS,
}


def stripes(label, seed, size=(48, 56)):
    """A (3, H, W) uint8 image of the class ``label``."""
    rng = np.random.default_rng([label, seed])
    y, x = np.mgrid[: size[0], : size[1]]
    wave = np.sin([y, x, (x + y) * 0.7][label] * rng.uniform(0.5, 0.6) + rng.uniform(0, 6))
    pixels = 128 + 90 * wave + rng.normal(0, 8, (3, *size))
    return torch.from_numpy(pixels.clip(0, 255).astype(np.uint8))


def labelled(count, first=0):
    """``count`` images of each class, of two sizes, and their labels."""
    pairs = [(label, seed) for seed in range(first, first + count) for label in range(3)]
    images = [stripes(label, seed, (48, 56) if seed % 2 else (60, 44)) for label, seed in pairs]
    return images, torch.tensor([label for label, _ in pairs])


def write_classes(folder, counts, first=0):
    """A folder of class folders, with ``counts[k]`` images of class k."""
    for label, count in enumerate(counts):
        for seed in range(first, first + count):
            path = folder / CLASSES[label] / f"{seed}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(stripes(label, seed).permute(1, 2, 0).numpy()).save(path)
    return folder


def write_splits(folder):
    """Train, val and test folders. The last two have odd sizes, and val lacks a class."""
    write_classes(folder / "train", [6, 6, 6])
    write_classes(folder / "val", [0, 3, 2], first=20)
    write_classes(folder / "test", [4, 4, 3], first=40)
    return folder
