"""The intersection and chi-squared kernels, against torch.cdist, scikit-learn and the compiled broadcast form."""

import functools

import torch
from sklearn.metrics import pairwise

from benchmarks.timing import Case
from ssnet_torch.functional.pyramids.match_kernels import chi2_kernel, intersection_kernel


def _from_l1(a, b, distances):
    """``min(x, y) = (x + y - |x - y|) / 2``."""
    return (a.sum(1)[:, None] + b.sum(1) - distances) / 2


def _cdist(a, b):
    return _from_l1(a, b, torch.cdist(a, b, p=1))


def _sklearn_intersection(a, b):
    return _from_l1(a, b, torch.from_numpy(pairwise.manhattan_distances(a.numpy(), b.numpy())).float())


def _sklearn_chi2(a, b):
    return torch.from_numpy(pairwise.chi2_kernel(a.numpy(), b.numpy()))


@torch.compile(dynamic=False)
def _broadcast_intersection(a, b):
    return torch.minimum(a[:, None], b).sum(2)


@torch.compile(dynamic=False)
def _broadcast_chi2(a, b):
    return torch.exp(-((a[:, None] - b) ** 2 / (a[:, None] + b + 1e-30)).sum(2))


def _with_backward(kernel, a, b):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    gram = kernel(a, b)
    return gram.detach(), *torch.autograd.grad(gram.sum(), (a, b))


def _case(name, shape, device, ours, alternatives, **goals):
    n, m, width = shape
    a, b = (torch.nn.functional.normalize(torch.randn(rows, width, device=device).relu(), p=1) for rows in (n, m))
    return Case(
        f"{name}, {n} x {m} x {width}",
        functools.partial(ours, a, b),
        {label: functools.partial(kernel, a, b) for label, kernel in alternatives.items()},
        functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4),
        **goals,
    )


def cases(device):
    intersections = {"torch.cdist": _cdist, "compiled broadcast": _broadcast_intersection}
    chi2s = {"compiled broadcast": _broadcast_chi2}
    goals = dict.fromkeys(["torch.cdist", "scikit-learn"], 9 if device.type == "cpu" else 5)
    if device.type == "cpu":
        intersections["scikit-learn"], chi2s["scikit-learn"] = _sklearn_intersection, _sklearn_chi2
    for shape in [(512, 512, 10_752), (37, 1500, 1001)]:
        yield _case("Intersection kernel", shape, device, intersection_kernel, intersections, goals=goals)
    for shape in [(256, 256, 4096), (53, 301, 777)]:
        yield _case("Chi-squared kernel", shape, device, chi2_kernel, chi2s)
    ours, *theirs = (
        functools.partial(_with_backward, k) for k in (intersection_kernel, _cdist, _broadcast_intersection)
    )
    alternatives = dict(zip(["torch.cdist", "compiled broadcast"], theirs, strict=True))
    for shape in [(32, 256, 10_752), (53, 301, 777)]:
        yield _case("Intersection kernel, with backward", shape, device, ours, alternatives)
