"""Flat-window dense SIFT, one descriptor and one cell at a time, in float64."""

import numpy as np


def dense_sift(grey, step, size):
    """The (N, 128) descriptors of an (H, W) image."""
    dy, dx = np.gradient(grey)
    turns = np.arctan2(dy, dx) / (np.pi / 4)
    lower, fraction, length = np.floor(turns).astype(int), turns % 1, np.hypot(dx, dy)
    votes = np.eye(8)[lower % 8] * ((1 - fraction) * length)[..., None]
    votes += np.eye(8)[(lower + 1) % 8] * (fraction * length)[..., None]
    votes = np.pad(votes, ((size, size), (size, size), (0, 0)), mode="edge")
    pixels = np.arange(1 - size, size)
    triangle = 1 - np.abs(pixels) / size
    window = [np.exp(-0.5 * ((pixels - size * (cell - 1.5)) / (2 * size)) ** 2).mean() for cell in range(4)]
    descriptors = []
    for top in range(0, grey.shape[0] - 3 * size, step):
        for left in range(0, grey.shape[1] - 3 * size, step):
            cells = np.zeros((4, 4, 8))
            for i, j in np.ndindex(4, 4):
                patch = votes[np.ix_(size + top + i * size + pixels, size + left + j * size + pixels)]
                cells[i, j] = window[i] * window[j] * np.einsum("y,x,yxt->t", triangle, triangle, patch)
            clipped = np.minimum(cells.ravel() / np.linalg.norm(cells), 0.2)
            descriptors.append(clipped / np.linalg.norm(clipped))
    return np.array(descriptors)
