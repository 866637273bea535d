"""Ridge regression onto 0/1 targets, with its penalty chosen by exact leave-one-out validation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ssnet_torch.kernels.product import product
from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.calibration import Solution, calibrate
from ssnet_torch.models.heads.centred import Centred
from ssnet_torch.models.heads.spool import Spool

# The largest eigenproblem that is solved; past it, the penalty comes from a subset and the rest is iterative.
DIRECT_LIMIT = 6000
# Relative to the descriptors' total variance.
_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]
# Leave-one-out holds float64 copies of the images that it scores, which this keeps to about 2 GB.
_SCORED_VALUES = 2**26
# Iterating ends when a step lowers every class's objective by less than this share of it.
_TOLERANCE = 1e-3


class _Direct(NamedTuple):
    """A solution, its penalty, and the eigendecomposition of the Gram matrix that they came from."""

    solution: Solution
    penalty: float
    values: Tensor
    vectors: Tensor


def solve_ridge(x: Tensor | Spool, targets: Tensor, multilabel: bool) -> Solution:
    """Solve for ``(n, F)`` descriptors, on the device and in the precision of the ``(n, K)`` targets."""
    centred = Centred(x, targets)
    if min(x.shape) <= DIRECT_LIMIT:
        return _direct(centred, targets, multilabel).solution
    rows = sample_positions(len(x), DIRECT_LIMIT)
    subset = Centred(centred.take(rows), targets)
    start = _direct(subset, targets[rows], multilabel)
    precondition = _preconditioner(subset, start, share=len(rows) / len(x))
    weight = _conjugate_gradients(centred, (targets - targets.mean(0)).T, start, precondition)
    return Solution(weight, targets.mean(0) - weight @ centred.mean, start.solution.held_out, rows)


def _direct(x: Centred, targets: Tensor, multilabel: bool) -> _Direct:
    n, width = x.shape
    dual = n <= width
    values, vectors = torch.linalg.eigh(x.lower_gram(dual))
    values = values.clamp(min=0)
    variance = float(values.sum()) / n or 1.0
    centred = targets.double() - targets.double().mean(0)
    # The hat matrix is 1/n + basis @ diag(gain / (values + penalty)) @ basis.T.
    if dual:
        rows, basis, gain, projected = torch.arange(n), vectors, values, vectors.T @ centred
    else:
        rows, gain = sample_positions(n, _SCORED_VALUES // width), torch.ones_like(values)
        basis = product(x.take(rows).to(vectors), vectors)
        projected = (x.combine(centred.T) @ vectors).T
    squares, scored = basis.square(), targets[rows]

    def leave_one_out(penalty: float) -> Tensor:
        shrink = gain / (values + penalty)
        residual = centred[rows] - product(basis, shrink[:, None] * projected)
        return scored - residual / (1 - 1 / n - squares @ shrink).clamp(min=1e-12)[:, None]

    penalties = [variance * relative for relative in _PENALTIES]
    penalty = min(penalties, key=lambda value: calibrate(leave_one_out(value), scored, multilabel)[2])
    solved = (vectors @ (projected / (values + penalty)[:, None])).T
    weight = (x.combine(solved) if dual else solved).to(targets)
    solution = Solution(weight, targets.mean(0) - weight @ x.mean, leave_one_out(penalty).to(targets), rows)
    return _Direct(solution, penalty, values, vectors)


def _preconditioner(subset: Centred, start: _Direct, share: float) -> Callable[[Tensor], Tensor]:
    """The inverse of the subset's normal matrix, up to a factor, by Woodbury's identity."""
    # A typical eigenvalue stands for the directions that the subset misses. The floor keeps rounding errors small.
    ridge = share * start.penalty + 0.5 * start.values.median() + 1e-5 * start.values[-1]

    def apply(residual: Tensor) -> Tensor:
        scores = torch.cat([product(residual, block.T) for _, block in subset.blocks()], dim=1).double()
        weights = product(product(scores, start.vectors) / (start.values + ridge), start.vectors.T)
        return residual - subset.combine(weights.to(residual))

    return apply


def _conjugate_gradients(
    x: Centred, targets: Tensor, start: _Direct, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Solve the normal equations for ``(K, n)`` targets, with one pass over the descriptors a step."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    weight, penalty, tiny = start.solution.weight.clone(), start.penalty, torch.finfo(targets.dtype).tiny
    residual, objective = -penalty * weight, penalty * dot(weight, weight)
    for span, block in x.blocks():
        errors = targets[:, span] - product(weight, block.T)
        residual = product(errors, block, residual)
        objective += dot(errors, errors)
    direction = precondition(residual)
    size = dot(residual, direction)
    for _ in range(300):
        image = penalty * direction
        for _, block in x.blocks():
            image = product(product(direction, block.T), block, image)
        step = size / dot(direction, image).clamp(min=tiny)
        weight += step * direction
        objective -= step * size
        if (step * size <= _TOLERANCE * objective.abs()).all():
            break
        residual -= step * image
        steepest = precondition(residual)
        size, before = dot(residual, steepest), size
        direction = steepest + size / before.clamp(min=tiny) * direction
    return weight
