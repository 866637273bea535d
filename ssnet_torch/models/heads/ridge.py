"""Linear heads under a ridge penalty, in closed form and with exact held-out scores.

Both kinds invert ``S + penalty * I``, where S is the scatter of the descriptors. Multi-label data gets ridge
regression, with S taken about the mean. Single-label data gets linear discriminant analysis, with S taken about the
class means. docs/head.md has the formulas.
"""

import tempfile

import torch
from torch import Tensor

from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.folds import balanced_sample
from ssnet_torch.models.heads.held_out import read_out
from ssnet_torch.models.heads.scaled import Scaled, add_gram, mirror, row_blocks
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.heads.systems import Factored, averaging, cholesky, class_means, factor_gram, factor_scatter

# The largest n x n and F x F systems that are solved. Past both, descriptors are projected to MAX_WIDTH values.
MAX_ROWS = 10_000
MAX_WIDTH = 6000


def solve_ridge(x: Scaled, labels: Tensor, groups: Tensor, penalty: float) -> Solution:
    """Solve for ``(n,)`` classes numbered from 0 with none missing, or ``(n, K)`` multi-label targets."""
    count, width = x.shape
    if width <= min(count, MAX_WIDTH):
        solution = read_out(factor_scatter(x, labels, penalty), labels, groups, penalty)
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
    root = cholesky(mirror(add_gram(basis.new_zeros(len(rows), len(rows)), basis)).double(), 1e-3).to(basis)

    def restore(inside: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(root, inside.to(root), upper=False, left=False) @ basis

    with tempfile.TemporaryFile() as file:
        spool = Spool(file, len(rows), exact=MAX_ROWS)
        for block in row_blocks(x.shape[0], len(x.centre)):
            spool.append(torch.linalg.solve_triangular(root, basis @ x[block].T, upper=False).T.cpu())
        projected = Scaled(spool.finish(), basis.new_zeros(len(rows)), basis.new_ones(len(rows)))
        system = factor_scatter(projected, labels, penalty)
        system = system._replace(weight=restore(system.weight))
        if labels.ndim == 1:
            outside = class_means(x, labels).to(basis) - restore(class_means(projected, labels))
            system = _add_outside(system, x, projected, outside, labels, penalty)
        return read_out(system, labels, groups, penalty)


def _add_outside(
    system: Factored, x: Scaled, projected: Scaled, means: Tensor, labels: Tensor, penalty: float
) -> Factored:
    """Add the distances to the class ``means`` outside the span, taking the scatter there to be equal every way."""

    def gram(rows: Tensor) -> Tensor:
        whole, inside = (source[rows.flatten()].view(*rows.shape, -1) for source in (x, projected))
        return (whole @ whole.mT - inside @ inside.mT).double()

    # The typical eigenvalue is n * trace(C @ C) / trace(C), for the covariance C that this sample has outside.
    sample = gram(sample_positions(len(labels), 500)[None])[0]
    pairs = sample.triu(1).square().sum() / (len(sample) * (len(sample) - 1) / 2)
    shrink = float(penalty / (penalty + len(labels) * pairs / sample.diagonal().mean().clamp(min=1e-12)))
    lengths, sizes = means.square().sum(1).double(), labels.bincount()[:, None].to(sample)

    def distances(rows: Tensor) -> Tensor:
        shares, among = averaging(labels[rows].to(means.device), sizes), gram(rows)
        dots, lost = (x[rows.flatten()] @ means.T).view(shares.shape).double(), among @ shares
        left = (1 - shares.sum(1, keepdim=True)).clamp(min=1e-3)
        rest = (lengths - (shares * (2 * dots - lost)).sum(1, keepdim=True)) / left**2
        return shrink * (among.diagonal(dim1=1, dim2=2)[..., None] - 2 * (dots - lost) / left + rest).flatten(0, 1)

    return system._replace(weight=system.weight + shrink * means, outside=distances, outside_lengths=shrink * lengths)
