"""SSNet Eq. 18 and 22-26, one region at a time, in float64."""

import math

import numpy as np
import torch


def gmp_weights(codes, xy, region, num_regions, lambda1, lambda2, sigma=1.0):
    codes, xy, region = codes.detach().double().cpu().numpy(), xy.double().cpu().numpy(), region.cpu().numpy()
    weights = np.zeros(region.shape)
    for b in range(len(codes)):
        for r in range(num_regions):
            rows = np.flatnonzero(region[b] == r)
            if len(rows):
                k = codes[b, rows] @ codes[b, rows].T
                points = xy[b, rows].tolist()
                s = [[math.exp(-(abs(x - u) + abs(y - v)) / (2 * sigma**2)) for u, v in points] for x, y in points]
                weights[b, rows] = np.linalg.solve(k @ k + lambda1 * k + lambda2 * np.array(s), k @ np.ones(len(rows)))
    return torch.from_numpy(weights)


def generalized_max_pool(codes, ridge):
    """Eq. 18 for one image's ``(N, C)`` codes."""
    phi = codes.detach().double().cpu().numpy().T
    return torch.from_numpy(np.linalg.inv(phi @ phi.T + ridge * np.eye(len(phi))) @ phi @ np.ones(phi.shape[1]))


def pool_regions(x, region, num_regions, weights=None, reduce="sum"):
    x = (x.double() if weights is None else x.double() * weights.double().to(x.device)[..., None]).detach().cpu()
    pooled = torch.zeros(len(x), num_regions, x.shape[2], dtype=torch.float64)
    for b in range(len(x)):
        for r in range(num_regions):
            rows = x[b, region[b].cpu() == r]
            if len(rows):
                pooled[b, r] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce](rows, 0)
    return pooled
