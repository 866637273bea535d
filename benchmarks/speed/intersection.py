"""The intersection kernel, against torch.cdist, scikit-learn and the compiled broadcast form."""

import functools

import torch
from sklearn.metrics import pairwise

from benchmarks.timing import Case
from ssnet_torch.functional.pyramids.match_kernels import intersection_kernel


def _from_l1(a, b, distances):
    """``min(x, y) = (x + y - |x - y|) / 2``."""
    return (a.sum(1)[:, None] + b.sum(1) - distances) / 2


def _cdist(a, b):
    return _from_l1(a, b, torch.cdist(a, b, p=1))


def _sklearn_intersection(a, b):
    return _from_l1(a, b, torch.from_numpy(pairwise.manhattan_distances(a.numpy(), b.numpy())).float())


def _broadcast(a, b):
    return torch.minimum(a[:, None], b).sum(2)


def case(device: torch.device, large: bool) -> Case:
    n, m, width = (512, 512, 10_752) if large else (37, 1500, 1001)
    a, b = (torch.nn.functional.normalize(torch.randn(rows, width, device=device).relu(), p=1) for rows in (n, m))
    others = {"`torch.cdist`": _cdist, "broadcast, compiled": torch.compile(_broadcast, dynamic=False)}
    if a.is_cpu:
        others["scikit-learn"] = _sklearn_intersection
    return Case(
        f"Intersection kernel, {n} x {m:,} x {width:,}",
        functools.partial(intersection_kernel, a, b),
        {label: functools.partial(kernel, a, b) for label, kernel in others.items()},
        functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4),
    )
