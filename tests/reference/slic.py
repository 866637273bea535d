"""SLIC as plain loops, what any superpixel map must satisfy, and pictures to test on."""

import numpy as np
import torch
from scipy import ndimage
from skimage import color, data, measure

from ssnet_torch.functional.features.images import resize
from ssnet_torch.kernels.slic.op import ITERATIONS, LATTICE, SAMPLES


def photos(height, width):
    return resize(
        [torch.from_numpy(load()).permute(2, 0, 1) for load in (data.astronaut, data.coffee)], (height, width)
    )


def disc(inside, outside, centre=(18, 44), size=64):
    """A ``(1, 3, size, size)`` picture of a disc on a plain ground, and the disc's mask."""
    y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    mask = (y - centre[0]) ** 2 + (x - centre[1]) ** 2 < 100
    return torch.where(mask, torch.tensor(inside)[:, None, None], torch.tensor(outside)[:, None, None])[None], mask


def assert_superpixels(labels, num_segments):
    assert labels.dtype == torch.int64
    for image in labels.cpu().numpy():
        assert image.min() >= 0 and image.max() < num_segments
        assert measure.label(image + 1, connectivity=1).max() == len(np.unique(image))


def slic(image, rows, cols, compactness):
    """SLIC in float64, on an ``(H, W, 3)`` image whose sides the grid divides."""
    y, x = np.indices(image.shape[:2])
    tall, wide = image.shape[0] // rows, image.shape[1] // cols
    points = np.dstack([color.rgb2lab(image), np.dstack([y, x]) * compactness / max(tall, wide)])
    samples, i = np.zeros((tall, wide)), np.arange(SAMPLES)
    down, across = (i + 0.5) / SAMPLES, (i * LATTICE % SAMPLES + 0.5) / SAMPLES
    np.add.at(samples, ((down * tall).astype(int), (across * wide).astype(int)), 1)
    samples = np.tile(samples, (rows, cols))

    labels, centres = y // tall * cols + x // wide, np.zeros((rows * cols, 5))
    for _ in range(ITERATIONS):
        distances = np.full((rows * cols, *labels.shape), np.inf)
        for k in np.unique(labels[samples > 0]):
            centres[k] = np.average(points[labels == k], axis=0, weights=samples[labels == k])
            near = (abs(y // tall - k // cols) <= 1) & (abs(x // wide - k % cols) <= 1)
            distances[k][near] = ((points[near] - centres[k]) ** 2).sum(1)
        labels = distances.argmin(0)
    return connect(labels, centres[:, :3])


def connect(labels, colors):
    """The rules of connectivity, piece by piece. Pieces are numbered in the order of their first pixels."""
    pieces = measure.label(labels + 1, connectivity=1) - 1
    sizes = np.bincount(pieces.ravel())
    own = np.array([labels[pieces == piece][0] for piece in range(len(sizes))])
    kept = {np.where(own == label, sizes, 0).argmax() for label in own}
    goal = np.argwhere(pieces == sizes.argmax())[0]

    def home(piece):
        if piece in kept:
            return piece
        rim = ndimage.binary_dilation(pieces == piece) & (pieces != piece)
        if near := kept & set(pieces[rim]):
            return min((((colors[own[piece]] - colors[own[other]]) ** 2).sum(), other) for other in near)[1]
        return home(min(zip(abs(np.argwhere(rim) - goal).sum(1), pieces[rim], strict=True))[1])

    return own[[home(piece) for piece in range(len(sizes))]][pieces]
