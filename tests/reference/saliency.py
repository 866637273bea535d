"""SSNet Eq. 1-12 as loops, in float64."""

import numpy as np
import torch
from scipy.sparse import csgraph
from scipy.spatial.distance import mahalanobis
from skimage import color


def bottleneck_distance(weights, seeds):
    """The paper's two passes over each tree of a minimum spanning forest."""
    # SciPy reads 0 as no edge. Adding 1 to every edge leaves the tree as it is.
    forest = csgraph.minimum_spanning_tree(np.where(np.isfinite(weights), weights + 1, 0))
    distance = np.where(seeds, 0.0, np.inf)
    for root in np.unique(csgraph.connected_components(forest, directed=False)[1], return_index=True)[1]:
        order, parent = csgraph.breadth_first_order(forest, root, directed=False)
        for q in order[:0:-1]:  # Eq. 4
            distance[parent[q]] = min(distance[parent[q]], max(distance[q], weights[q, parent[q]]))
        for q in order[1:]:  # Eq. 5
            distance[q] = min(distance[q], max(distance[parent[q]], weights[q, parent[q]]))
    return distance


def saliency(image, labels, num_segments, rounds=2):
    """From an ``(H, W, 3)`` image and its ``(H, W)`` labels."""
    used, regions = np.unique(labels, return_inverse=True)
    lab = color.rgb2lab(np.array([image[regions == i].mean(0) for i in range(len(used))]))
    weights = np.full((len(used), len(used)), np.inf)
    for first, second in (regions[1:], regions[:-1]), (regions[:, 1:], regions[:, :-1]):
        for i, j in zip(first[first != second], second[first != second], strict=True):
            weights[i, j] = weights[j, i] = np.linalg.norm(lab[i] - lab[j])

    sides = [np.unique(side) for side in (regions[:, 0], regions[:, -1], regions[0], regions[-1])]
    contrast = 0
    for side in sides:
        inverse = np.linalg.inv(np.cov(lab[side].T, bias=True) + np.eye(3))
        a = np.array([mahalanobis(x, lab[side].mean(0), inverse) for x in lab])  # Eq. 9
        contrast += len(side) * a / max(a.max(), 1) / sum(map(len, sides))  # Eq. 10, 11

    seeds = np.isin(range(len(used)), np.concatenate(sides))  # Eq. 7
    for _ in range(rounds + 1):
        connectedness = bottleneck_distance(weights, seeds)  # Eq. 6
        scores = connectedness / max(connectedness.max(), 1) + contrast  # Eq. 12
        if (scores[seeds] <= scores.mean()).any():
            seeds &= scores <= scores.mean()  # Eq. 8
    result = np.zeros(num_segments)
    result[used] = scores
    return result


def random_graphs(count, dtype=torch.float64):
    """Weights and seeds of four graphs: dense; with ties and zeros; so sparse as to fall apart; and with no seed."""
    weights = torch.rand(4, count, count, dtype=dtype)
    weights[1] = (weights[1] * 8).floor()
    weights[torch.rand(4, count, count) > torch.tensor([1, 4 / count, 1.5 / count, 1])[:, None, None]] = torch.inf
    seeds = torch.rand(4, count) < 0.1
    seeds[:3, -1], seeds[3] = True, False
    return weights.triu(1) + weights.triu(1).mT, seeds
