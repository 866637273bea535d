"""Linear heads under a ridge penalty, in closed form and with exact held-out scores.

Both kinds invert ``S + penalty * I``, where S is the scatter of the descriptors. Multi-label data gets ridge
regression, with S taken about the mean. Single-label data gets linear discriminant analysis, with S taken about the
class means. docs/head.md has the formulas.
"""

import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.folds import balanced_sample, class_sizes
from ssnet_torch.models.heads.scaled import Scaled, add_gram, mirror, row_blocks
from ssnet_torch.models.heads.spool import Spool

# The largest n x n and F x F systems that are solved. Past both, descriptors are projected to MAX_WIDTH values.
MAX_ROWS = 10_000
MAX_WIDTH = 6000
# Held-out scores are kept for as many images as this many values allow.
_SCORED_VALUES = 2**26


class Factored(NamedTuple):
    """A solved system.

    Attributes:
        weight: ``(K, F)``, or ``(K, n)`` on rows of the Gram matrix.
        mean_scores: ``(K, K)`` products of the class means with the weights; ``(1, K)`` for multi-label data.
        influence: From ``(B, G)`` rows to their ``(B, G, G)`` blocks of the inverse within-class Gram matrix, and
            their ``(B, G, K)`` weights as rows of the Gram matrix. Held-out scores follow from these two.
    """

    weight: Tensor
    mean_scores: Tensor
    influence: Callable[[Tensor], tuple[Tensor, Tensor]]


def solve_ridge(x: Scaled, labels: Tensor, groups: Tensor, penalty: float) -> Solution:
    """Solve for ``(n,)`` classes numbered from 0 with none missing, or ``(n, K)`` multi-label targets."""
    count, width = x.shape
    if width <= min(count, MAX_WIDTH):
        solution = read_out(_factor_scatter(x, labels, penalty), labels, groups, penalty)
    elif count <= MAX_ROWS:
        solution = read_out(factor_gram(x.gram(), labels, penalty), labels, groups, penalty)
        solution.weight = x.combine(solution.weight)
    else:
        solution = _solve_projected(x, labels, groups, penalty)
    solution.weight, solution.bias = x.unscale(solution.weight, solution.bias)
    return solution


def _solve_projected(x: Scaled, labels: Tensor, groups: Tensor, penalty: float) -> Solution:
    """Nystrom's method: solve within the span of a sample of the descriptors."""
    rows = balanced_sample(labels, groups, MAX_WIDTH)
    basis = x.centre.new_empty(len(rows), x.shape[1])
    for block in row_blocks(len(rows), len(x.centre)):
        basis[block] = x[rows[block]]
    root = _cholesky(mirror(add_gram(basis.new_zeros(len(rows), len(rows)), basis)).double(), 1e-3).to(basis)
    with tempfile.TemporaryFile() as file:
        spool = Spool(file, len(rows), exact=MAX_ROWS)
        for block in row_blocks(x.shape[0], len(x.centre)):
            spool.append(torch.linalg.solve_triangular(root, basis @ x[block].T, upper=False).T.cpu())
        projected = Scaled(spool.finish(), basis.new_zeros(len(rows)), basis.new_ones(len(rows)))
        solution = read_out(_factor_scatter(projected, labels, penalty), labels, groups, penalty)
    solution.weight = torch.linalg.solve_triangular(root, solution.weight.to(root), upper=False, left=False) @ basis
    return solution


def _cholesky(matrix: Tensor, penalty: float) -> Tensor:
    """Of the matrix plus the penalty, which is added in place."""
    matrix.diagonal().add_(penalty)
    return torch.linalg.cholesky(matrix)


def _strata(labels: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The set about whose mean each row's scatter is taken, and the sets' sizes as a column."""
    strata = labels if labels.ndim == 1 else torch.zeros(len(labels), dtype=torch.int64)
    return strata.to(device), strata.bincount().double()[:, None].to(device)


def _sums(x: Tensor, strata: Tensor, count: int) -> Tensor:
    # In float64 this is repeatable on every device, which index_add is not.
    return x.new_zeros(count, x.shape[1]).index_put_((strata,), x, accumulate=True)


def _averaging(strata: Tensor, sizes: Tensor) -> Tensor:
    """Each row's share in each mean."""
    return (strata[..., None] == torch.arange(len(sizes), device=sizes.device)) / sizes.T


def _same_share(strata: Tensor, sizes: Tensor) -> Tensor:
    """For ``(B, G)`` strata, each row's ``(B, G, G)`` share in the mean of each other row's stratum."""
    return (strata[:, :, None] == strata[:, None]) / sizes[strata]


def factor_gram(gram: Tensor, labels: Tensor, penalty: float | Tensor) -> Factored:
    """Solve through the ``(n, n)`` float64 Gram matrix, which is overwritten. It is differentiable."""
    strata, sizes = _strata(labels, gram.device)
    to_means = _sums(gram, strata, len(sizes)) / sizes
    among_means = _sums(to_means.T, strata, len(sizes)) / sizes
    within_to_means = to_means.T - among_means[strata]
    gram -= to_means[strata]
    gram -= within_to_means[:, strata]
    gram.diagonal().add_(penalty)
    # Cholesky's route is the quicker one forwards, but much the slower one backwards.
    inverse = torch.linalg.inv(gram) if gram.requires_grad else torch.cholesky_inverse(torch.linalg.cholesky(gram))
    if labels.ndim == 2:
        targets = labels.to(gram)
        weight = inverse @ (targets - targets.mean(0))
    else:
        weight = _averaging(strata, sizes) - inverse @ within_to_means

    def influence(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows.to(gram.device)
        return inverse[rows[:, :, None], rows[:, None]] - _same_share(strata[rows], sizes) / penalty, weight[rows]

    return Factored(weight.T, to_means @ weight, influence)


def _factor_scatter(x: Scaled, labels: Tensor, penalty: float) -> Factored:
    """Solve through the ``(F, F)`` scatter matrix."""
    strata, sizes = _strata(labels, x.centre.device)
    blocks, width = row_blocks(x.shape[0], len(x.centre)), x.shape[1]
    means = sum(_sums(x[rows].double(), strata[rows], len(sizes)) for rows in blocks) / sizes
    scatter = means.new_zeros(width, width)
    right = penalty * means.T if labels.ndim == 1 else means.new_zeros(width, labels.shape[1])
    for rows in blocks:
        within = (x[rows] - means[strata[rows]]).T
        add_gram(scatter, within)
        if labels.ndim == 2:
            right += within @ labels[rows].to(within)
    root = _cholesky(mirror(scatter), penalty)
    weight = torch.cholesky_solve(right, root)
    prevalence = labels.sum(0).to(means) / len(labels)

    def influence(rows: Tensor) -> tuple[Tensor, Tensor]:
        within = x[rows.flatten()].view(*rows.shape, width) - means[strata[rows]]
        white = torch.linalg.solve_triangular(root, within.flatten(0, 1).T, upper=False).T.reshape(within.shape)
        kept = torch.eye(rows.shape[1]).to(root) - _same_share(strata[rows], sizes) - white @ white.mT
        goal = _averaging(strata[rows], sizes) if labels.ndim == 1 else (labels[rows].to(root) - prevalence) / penalty
        return kept / penalty, goal - within @ weight / penalty

    return Factored(weight.T, means @ weight, influence)


def read_out(system: Factored, labels: Tensor, groups: Tensor, penalty: float | Tensor) -> Solution:
    """The head of a solved system, and each image's scores from the head without that image's group."""
    weight, device = system.weight, system.weight.device
    blocks = list(_group_blocks(groups, *weight.shape))
    rows, order = torch.cat([block.flatten() for block in blocks]).sort()

    def influence(block: Tensor) -> tuple[Tensor, Tensor]:
        inverse, shares = system.influence(block)
        # The block is singular where a group holds a whole class.
        return torch.linalg.inv(inverse + torch.eye(block.shape[1]).to(inverse) * 1e-10 / penalty), shares

    if labels.ndim == 2:
        residuals = torch.cat([torch.matmul(*influence(block)).flatten(0, 1) for block in blocks])
        bias = labels.sum(0).to(weight) / len(labels) - system.mean_scores[0]
        return Solution(weight, bias, labels[rows].to(weight) - residuals[order], rows)

    between = system.mean_scores + torch.diag(penalty / labels.bincount().to(weight))
    sizes = class_sizes(labels, groups).to(device)
    scores = torch.cat([_distances(*influence(block), between, labels[block].to(device)) for block in blocks])
    # The mean of m images lies further from any image than the true mean does, by variance / m on average.
    # Taking that off again is what gives rare classes, and the held-out image's own, an equal chance.
    own = labels[torch.cat([block.flatten() for block in blocks])].to(device)
    scored = sizes[own] > 1
    spreads = scores.gather(1, own[:, None])[:, 0] * (1 - 1 / sizes[own])
    variance = spreads[scored].mean() if scored.any() else 1.0
    parts = scores.split([block.numel() for block in blocks])
    scores = torch.cat(
        [_scores(part, variance, sizes, labels[block].to(device)) for part, block in zip(parts, blocks, strict=True)]
    )
    unit = len(labels) / variance
    bias = (variance / sizes - between.diagonal()) / 2
    return Solution(unit * (weight - weight.mean(0)), unit * (bias - bias.mean()), unit * scores[order], rows)


def _group_blocks(groups: Tensor, classes: int, width: int) -> Iterator[Tensor]:
    """The rows to score, in ``(B, G)`` blocks of B groups with G rows each."""
    sizes, order = groups.bincount(), groups.argsort(stable=True)
    chosen = sample_positions(len(sizes), max(1, _SCORED_VALUES // classes * len(sizes) // len(groups)))
    starts, sizes = (sizes.cumsum(0) - sizes)[chosen], sizes[chosen]
    for size in sizes.unique().tolist():
        rows = order[starts[sizes == size, None] + torch.arange(size)]
        yield from (rows[block] for block in row_blocks(len(rows), 4 * size * max(size, classes, width)))


def _distances(inverse: Tensor, shares: Tensor, between: Tensor, own: Tensor) -> Tensor:
    """``(B * G, K)`` squared Mahalanobis distances to the class means, with each row's whole group left out."""
    lengths, moved = between.diagonal(), inverse @ shares
    rest = torch.eye(own.shape[1]).to(shares) - shares.gather(2, own[:, None].expand(-1, own.shape[1], -1)).mT
    of_means = lengths[own][..., None] - 2 * between[own] + lengths
    of_rows = (rest @ inverse * rest).sum(2, keepdim=True) + 2 * rest @ moved + (shares * moved).sum(1, keepdim=True)
    return (of_means + of_rows).flatten(0, 1)


def _scores(distances: Tensor, variance: float | Tensor, sizes: Tensor, own: Tensor) -> Tensor:
    """Centred scores from held-out distances. A class that left with the group gets the row's lowest."""
    in_group = (own[..., None] == torch.arange(len(sizes), device=own.device)).any(1)
    left = (sizes - in_group.double()).repeat_interleave(own.shape[1], dim=0)
    scores = ((variance / left.clamp(min=1) - distances) / 2).where(left > 0, 0)
    scores = (scores - scores.sum(1, keepdim=True) / (left > 0).sum(1, keepdim=True).clamp(min=1)).where(left > 0, 0)
    return scores.where(left > 0, scores.amin(1, keepdim=True) - 1e-6 * variance)
