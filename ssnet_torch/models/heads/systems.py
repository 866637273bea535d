"""Invert the scatter of descriptors plus a penalty, through the n x n or the F x F matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ssnet_torch.models.heads.scaled import Scaled, add_gram, mirror, row_blocks


class Factored(NamedTuple):
    """A solved system.

    Attributes:
        weight: ``(K, F)``, or ``(K, n)`` on rows of the Gram matrix.
        mean_scores: ``(K, K)`` products of the class means with the weights; ``(1, K)`` for multi-label data.
        influence: From ``(B, G)`` rows to their ``(B, G, G)`` blocks of the inverse within-class Gram matrix, and
            their ``(B, G, K)`` weights as rows of the Gram matrix. Held-out scores follow from these two.
        outside: From ``(B, G)`` rows to what their ``(B * G, K)`` held-out distances gain outside the solved space.
        outside_lengths: The ``(K,)`` squared lengths of the class means there.
    """

    weight: Tensor
    mean_scores: Tensor
    influence: Callable[[Tensor], tuple[Tensor, Tensor]]
    outside: Callable[[Tensor], Tensor | float] = lambda _: 0.0
    outside_lengths: Tensor | float = 0.0


def cholesky(matrix: Tensor, penalty: float) -> Tensor:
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


def averaging(strata: Tensor, sizes: Tensor) -> Tensor:
    """Each row's share in each of the means, whose sizes are given as a column."""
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
        weight = averaging(strata, sizes) - inverse @ within_to_means

    def influence(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows.to(gram.device)
        return inverse[rows[:, :, None], rows[:, None]] - _same_share(strata[rows], sizes) / penalty, weight[rows]

    return Factored(weight.T, to_means @ weight, influence)


def class_means(x: Scaled, labels: Tensor) -> Tensor:
    """``(K, F)`` in float64, or the ``(1, F)`` mean of multi-label data."""
    strata, sizes = _strata(labels, x.centre.device)
    sums = sizes.new_zeros(len(sizes), x.shape[1])
    for rows in row_blocks(x.shape[0], len(x.centre)):
        sums.index_put_((strata[rows],), x[rows].double(), accumulate=True)
    return sums.div_(sizes)


def factor_scatter(x: Scaled, labels: Tensor, penalty: float) -> Factored:
    """Solve through the ``(F, F)`` scatter matrix."""
    strata, sizes = _strata(labels, x.centre.device)
    blocks, width = row_blocks(x.shape[0], len(x.centre)), x.shape[1]
    means = class_means(x, labels)
    scatter = means.new_zeros(width, width)
    right = penalty * means.T if labels.ndim == 1 else means.new_zeros(width, labels.shape[1])
    for rows in blocks:
        within = (x[rows] - means[strata[rows]]).T
        add_gram(scatter, within)
        if labels.ndim == 2:
            right += within @ labels[rows].to(within)
    root = cholesky(mirror(scatter), penalty)
    weight = torch.cholesky_solve(right, root)
    prevalence = labels.sum(0).to(means) / len(labels)

    def influence(rows: Tensor) -> tuple[Tensor, Tensor]:
        within = x[rows.flatten()].view(*rows.shape, width) - means[strata[rows]]
        white = torch.linalg.solve_triangular(root, within.flatten(0, 1).T, upper=False).T.reshape(within.shape)
        kept = torch.eye(rows.shape[1]).to(root) - _same_share(strata[rows], sizes) - white @ white.mT
        goal = averaging(strata[rows], sizes) if labels.ndim == 1 else (labels[rows].to(root) - prevalence) / penalty
        return kept / penalty, goal - within @ weight / penalty

    return Factored(weight.T, means @ weight, influence)
