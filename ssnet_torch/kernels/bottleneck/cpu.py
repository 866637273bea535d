"""Bottleneck edges on the CPU."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ssnet_torch.kernels.threads import jit, parallel_for


@jit
def _grow(start: int, stop: int, weights: ndarray, seeds: ndarray, edges: ndarray) -> None:
    count = seeds.shape[1]
    distance, waiting = np.empty(count, weights.dtype), np.empty(count, weights.dtype)
    for b in range(start, stop):
        for j in range(count):
            distance[j] = waiting[j] = -np.inf if seeds[b, j] else np.inf
            edges[b, j] = -1
        for _ in range(count):
            node, reach = 0, waiting[0]
            for j in range(count):
                if waiting[j] < reach:
                    node, reach = j, waiting[j]
            waiting[node], inherited = np.inf, edges[b, node]
            # Choices in place of branches let this loop use vectors.
            for j in range(count):
                weight = weights[b, node, j]
                through, edge = (reach, inherited) if weight < reach else (weight, node * count + j)
                closer = through < distance[j]
                edges[b, j] = edge if closer else edges[b, j]
                waiting[j] = through if closer else waiting[j]
                distance[j] = through if closer else distance[j]


def bottleneck_edges(weights: Tensor, seeds: Tensor) -> Tensor:
    edges = torch.empty_like(seeds, dtype=torch.int64)
    parallel_for(_grow, len(seeds), weights.numpy(), seeds.numpy(), edges.numpy())
    return edges
