"""Heads and their exact held-out scores, from a solved system and with no refitting."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.folds import class_sizes
from ssnet_torch.models.heads.scaled import row_blocks
from ssnet_torch.models.heads.systems import Factored

# Held-out scores are kept for as many images as this many values allow.
_SCORED_VALUES = 2**26


def read_out(system: Factored, labels: Tensor, groups: Tensor, penalty: float | Tensor) -> Solution:
    """The head of a solved system, and each image's scores from the head without that image's group."""
    weight, between, device = system.weight, system.mean_scores, system.weight.device
    blocks = list(_group_blocks(groups, *weight.shape))
    rows = torch.cat([block.flatten() for block in blocks]).sort().values
    places = [torch.searchsorted(rows, block.flatten()) for block in blocks]
    scores = between.new_empty(len(rows), len(weight))

    def influence(block: Tensor) -> tuple[Tensor, Tensor]:
        inverse, shares = system.influence(block)
        # The block is singular where a group holds a whole class.
        return torch.linalg.inv(inverse + torch.eye(block.shape[1]).to(inverse) * 1e-10 / penalty), shares

    if labels.ndim == 2:
        for place, block in zip(places, blocks, strict=True):
            scores[place] = (labels[block].to(between) - torch.matmul(*influence(block))).flatten(0, 1)
        return Solution(weight, labels.sum(0).to(between) / len(labels) - between[0], scores, rows)

    between.diagonal().add_(penalty / labels.bincount().to(between))
    sizes, labels = class_sizes(labels, groups).to(device), labels.to(device)
    for place, block in zip(places, blocks, strict=True):
        scores[place] = _distances(*influence(block), between, labels[block]) + system.outside(block)
    # The mean of m images lies further from any image than the true mean does, by variance / m on average.
    # Taking that off again is what gives rare classes, and the held-out image's own, an equal chance.
    own = labels[rows]
    estimates = (scores[torch.arange(len(rows)), own] * (1 - 1 / sizes[own]))[sizes[own] > 1]
    variance = estimates.mean() if len(estimates) else 1.0
    unit = len(labels) / variance
    for place, block in zip(places, blocks, strict=True):
        scores[place] = unit * _scores(scores[place], variance, sizes, labels[block])
    bias = (variance / sizes - between.diagonal() - system.outside_lengths) / 2
    return Solution(unit * (weight - weight.mean(0)), unit * (bias - bias.mean()), scores, rows)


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
    # Ties go against the row's own class. Left to rounding, all would go its way where descriptors say nothing.
    tie = 2e-7 * variance * (sizes - left)
    scores = ((variance / left.clamp(min=1) - distances) / 2 - tie).where(left > 0, 0)
    scores = (scores - scores.sum(1, keepdim=True) / (left > 0).sum(1, keepdim=True).clamp(min=1)).where(left > 0, 0)
    return scores.where(left > 0, scores.amin(1, keepdim=True) - 1e-6 * variance)
