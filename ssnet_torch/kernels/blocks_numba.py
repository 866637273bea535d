"""The CPU loop of :mod:`ssnet_torch.kernels.blocks`."""

import numpy as np

from ssnet_torch.kernels.scores_numba import BLOCK, COLUMNS, score_block
from ssnet_torch.kernels.threads import jit


@jit
def add_products(
    start: int, stop: int, terms: np.ndarray, rows: np.ndarray, edges: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> None:
    """Each task is one panel of the output's columns. Codeword k has the terms from ``edges[k]`` to the next edge."""
    width, left = terms.shape[1], start * COLUMNS
    span = min(stop * COLUMNS, out.shape[1]) - left
    panels = np.zeros((stop - start, width + 1, COLUMNS), np.float32)
    block = np.zeros((BLOCK, width), np.float32)
    products = np.empty((BLOCK, len(panels) * COLUMNS), np.float32)
    for k in range(len(weight)):
        if edges[k] == edges[k + 1]:
            continue
        for w in range(width):
            for panel in range(len(panels)):
                for lane in range(min(COLUMNS, span - panel * COLUMNS)):
                    panels[panel, w + 1, lane] = weight[k, w, np.uint64(left + panel * COLUMNS + lane)]
        for first in range(edges[k], edges[k + 1], BLOCK):
            size = min(BLOCK, edges[k + 1] - first)
            for i in range(size):
                for w in range(width):
                    block[i, w] = terms[first + i, w]
            score_block(block, size, panels, products)
            for i in range(size):
                row = rows[first + i]
                for d in range(span):
                    out[row, np.uint64(left + d)] += products[i, d]
