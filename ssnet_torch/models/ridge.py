"""Ridge regression onto 0/1 targets, with its penalty chosen by exact leave-one-out validation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssnet_torch.models.calibration import Solution, calibrate

# The largest eigenproblem that is solved; past it, the penalty comes from a subset and the rest is iterative.
DIRECT_LIMIT = 6000
# Relative to the descriptors' total variance.
_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]
_BLOCK_VALUES = 2**24
# Exact leave-one-out of more images than that holds two float64 copies of the descriptors, which this keeps to 4 GB.
_DIRECT_VALUES = 2**28


def solve_ridge(x: Tensor, targets: Tensor, multilabel: bool) -> Solution:
    """Solve for ``(n, F)`` descriptors, which may be memory-mapped, on the device of the ``(n, K)`` targets."""
    if len(x) <= DIRECT_LIMIT or (x.shape[1] <= DIRECT_LIMIT and x.numel() <= _DIRECT_VALUES):
        return _direct(x, targets, multilabel)[0]
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:DIRECT_LIMIT].sort().values
    start, penalty = _direct(x[rows], targets[rows], multilabel)
    mean = x.mean(0).to(targets.device)
    weight = _conjugate_gradients(x, mean, targets - targets.mean(0), penalty, start.weight.T).T
    return Solution(weight, targets.mean(0) - weight @ mean, start.held_out, rows)


def _blocks(x: Tensor, mean: Tensor, dim: int = 0) -> Iterator[Tensor]:
    """The centred descriptors on the device of ``mean``, in blocks of rows or of columns."""
    step = max(1, _BLOCK_VALUES // x.shape[1 - dim])
    for index, block in enumerate(x.split(step, dim)):
        yield block.to(mean) - (mean[index * step : (index + 1) * step] if dim else mean)


def _transposed_times(x: Tensor, mean: Tensor, right: Tensor) -> Tensor:
    """``(x - mean).T @ right``."""
    total, start = right.new_zeros(x.shape[1], right.shape[1]), 0
    for block in _blocks(x, mean):
        total.addmm_(block.T.to(right), right[start : start + len(block)])
        start += len(block)
    return total


def _direct(x: Tensor, targets: Tensor, multilabel: bool) -> tuple[Solution, float]:
    n, width = x.shape
    mean, dual = x.mean(0).to(targets.device), n <= width
    gram = targets.new_zeros(min(n, width), min(n, width), dtype=torch.float64)
    for block in _blocks(x, mean, dim=int(dual)):
        gram += block @ block.T if dual else block.T @ block
    values, vectors = torch.linalg.eigh(gram)
    values = values.clamp(min=0)
    variance = float(values.sum()) / n or 1.0
    # The hat matrix is 1/n + basis @ diag(gain / (values + penalty)) @ basis.T.
    basis = vectors if dual else torch.cat([block.double() @ vectors for block in _blocks(x, mean)])
    gain = values if dual else torch.ones_like(values)
    centred = targets.double() - targets.double().mean(0)
    projected, squares = basis.T @ centred, basis.square()

    def leave_one_out(penalty: float) -> Tensor:
        shrink = gain / (values + penalty)
        residual = centred - basis @ (shrink[:, None] * projected)
        return targets - residual / (1 - 1 / n - squares @ shrink).clamp(min=1e-12)[:, None]

    penalties = [variance * relative for relative in _PENALTIES]
    penalty = min(penalties, key=lambda value: calibrate(leave_one_out(value), targets, multilabel)[2])
    solved = vectors @ (projected / (values + penalty)[:, None])
    weight = (_transposed_times(x, mean, solved) if dual else solved).T.to(targets)
    bias = targets.mean(0) - weight @ mean.to(targets)
    return Solution(weight, bias, leave_one_out(penalty).to(targets), torch.arange(n)), penalty


def _conjugate_gradients(x: Tensor, mean: Tensor, targets: Tensor, penalty: float, start: Tensor) -> Tensor:
    """Solve the normal equations for every class at once, with one pass over the descriptors a step."""

    def normal(w: Tensor) -> Tensor:
        return sum((block.T @ (block @ w) for block in _blocks(x, mean)), penalty * w)

    right = _transposed_times(x, mean, targets)
    weight, residual = start.clone(), right - normal(start)
    direction, size = residual.clone(), residual.square().sum(0)
    tiny = torch.finfo(size.dtype).tiny
    for _ in range(300):
        if (size <= 1e-8 * right.square().sum(0)).all():
            break
        image = normal(direction)
        step = size / (direction * image).sum(0).clamp(min=tiny)
        weight += step * direction
        residual -= step * image
        size, before = residual.square().sum(0), size
        direction = residual + size / before.clamp(min=tiny) * direction
    return weight
