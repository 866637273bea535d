"""Region sums and contacts on the CPU."""

import functools

from numpy import float64, ndarray, uint64
from torch import Tensor

from ssnet_torch.kernels.region_graph.op import gather_graph
from ssnet_torch.kernels.threads import jit, parallel_for


@jit
def _accumulate(start: int, stop: int, images: ndarray, labels: ndarray, sums: ndarray, contacts: ndarray) -> None:
    count, (height, width) = sums.shape[1], labels.shape[1:]
    for b in range(start, stop):
        for y in range(height):
            for x in range(width):
                here = uint64(labels[b, y, x])
                left, above = uint64(labels[b, y, max(x - 1, 0)]), uint64(labels[b, max(y - 1, 0), x])
                for c in range(3):
                    sums[b, here, c] += float64(images[b, c, y, x])
                sums[b, here, 3] += 1
                if here != left or here != above:
                    contacts[b, here, left] = contacts[b, left, here] = True
                    contacts[b, here, above] = contacts[b, above, here] = True
            contacts[b, count + 2, labels[b, y, 0]] = contacts[b, count + 3, labels[b, y, -1]] = True
        for x in range(width):
            contacts[b, count, labels[b, 0, x]] = contacts[b, count + 1, labels[b, -1, x]] = True
        for region in range(count):
            contacts[b, region, region] = False


def accumulate(images: Tensor, labels: Tensor, sums: Tensor, contacts: Tensor) -> None:
    if len(labels):
        low, high = labels.aminmax()
        if low < 0 or high >= sums.shape[1]:
            raise ValueError(f"Labels must lie in [0, num_segments = {sums.shape[1]}), but go from {low} to {high}.")
    parallel_for(_accumulate, len(images), images, labels, sums, contacts)


region_graph = functools.partial(gather_graph, accumulate)
