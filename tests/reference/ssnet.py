"""SSNet's pooling stage, one region and one row at a time, for one image's float64 features."""

import numpy as np
import torch

from tests.reference import gmp, second_order


def unit(x):
    return x / x.norm() if x.any() else x


def cells(one_map):
    """The ``(N, C)`` values and ``(N, 2)`` centres of a ``(C, H, W)`` map, row by row."""
    places = list(np.ndindex(*one_map.shape[1:]))
    xy = [[(x + 0.5) / one_map.shape[2], (y + 0.5) / one_map.shape[1]] for y, x in places]
    return torch.stack([one_map[:, y, x] for y, x in places]), torch.tensor(xy, dtype=torch.float64)


def labels_at(labels, xy):
    return torch.stack([labels[int(y * labels.shape[0]), int(x * labels.shape[1])] for x, y in xy.tolist()])


def blocks(height, width):
    return torch.tensor([y // 2 * width + x // 2 for y, x in np.ndindex(height, width)])


def descriptor(rows, mode="sqrt", alpha=None):
    """The unit second-order descriptor of ``(N, D)`` rows. Its root is exact, which six steps reach on small inputs."""
    rows = rows.numpy()
    if mode == "log":
        eps = 0.1 * np.mean(rows**2)
        matrix = second_order.log(rows, eps) - np.log(eps) * np.eye(rows.shape[1])
    elif mode == "max":
        matrix = second_order.maximum(rows)
    else:
        matrix = second_order.sqrt(rows)
    matrix = second_order.power(matrix, alpha or (0.5 if mode == "max" else 1))
    return unit(torch.tensor(second_order.upper(matrix * np.sqrt(2 - np.eye(len(matrix))))))


def weighted_second_order(
    codes,
    xy,
    region,
    saliency=None,
    scale=None,
    *,
    unit_length=True,
    singles=0.5,
    saliency_floor=0.5,
    coordinates=0.3,
    first_order=False,
    lambdas=(1.0, 0.1, 1.0),
    **pooling,
):
    """``lambdas`` holds lambda1, lambda2 and sigma, or None for plain means."""
    scaled = unit if unit_length else torch.clone
    codes = torch.stack([scaled(code) for code in codes])
    weight = saliency_floor + (1 - saliency_floor) * (torch.ones_like(xy[:, 0]) if saliency is None else saliency)
    vectors, centres, weights = [], [], []
    for label in region.unique():
        inside = region == label
        vector = codes[inside].mean(0)
        if lambdas:
            vector = gmp.gmp_weights(codes[None], xy[None], inside[None].long() - 1, 1, *lambdas)[0] @ codes
        vectors.append(scaled(vector))
        centres.append(xy[inside].mean(0))
        weights.append(weight[inside].mean())
    shares = [(1 - singles) * w / sum(weights) for w in weights]
    if singles:
        own = weight if scale is None else weight / torch.stack([(scale == index).sum() for index in scale])
        vectors, centres, shares = [*vectors, *codes], [*centres, *xy], [*shares, *(singles * own / own.sum())]
    rows, shares = torch.stack(vectors), torch.stack(shares)[:, None]
    if coordinates:
        places = rows.new_tensor([[2 * x - 1, 2 * y - 1, 0.5] for x, y in centres])
        rows = torch.cat([rows, coordinates * places * rows.any(1, keepdim=True)], dim=1)
    return unit((shares * rows).sum(0)) if first_order else descriptor(shares.sqrt() * rows, **pooling)
