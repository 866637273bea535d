"""Learn how much each part of a descriptor counts, and the ridge penalty, from leave-one-out scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ssnet_torch.models.heads.calibration import Solution, log_loss, minimize, spread
from ssnet_torch.models.heads.folds import FOLDS, balanced_sample, deal_folds, loss_weights
from ssnet_torch.models.heads.held_out import read_out
from ssnet_torch.models.heads.scaled import Scaled
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.heads.systems import factor_gram

# The penalty is relative to the descriptors' total variance. It starts here, and stays within a factor of e**5.
_PENALTY = 0.3
# The pull towards the prior weights, in units of log loss.
_PULL = 3.0
# With this many held-out images, the prior is halfway from the anchor alone to even weights.
_HALFWAY = 30
# A part may be dropped if it has under this share of the largest weight, and all such drops cost under this log loss.
_SMALL, _HARMLESS = 0.05, 1.0
_STEPS = 12


class Mixture(NamedTuple):
    """``(P,)`` weights of the parts' unit-variance Gram matrices, which sum to one, and the penalty."""

    weights: Tensor
    penalty: float


class PartWeights:
    """The mixture for a sample of the training images, and for each fold the mixture chosen without that fold.

    Args:
        x: ``(n, F)`` descriptors.
        labels: ``(n,)`` classes or ``(n, K)`` multi-label targets.
        groups: ``(n,)``, numbered from 0.
        parts: The parts' widths.
        anchor: The part to rely on where there are too few images to learn from.
        device: Where to compute.
    """

    def __init__(
        self, x: Tensor | Spool, labels: Tensor, groups: Tensor, parts: Sequence[int], anchor: int, device: torch.device
    ) -> None:
        self.x, self.groups, self.widths = x, groups, torch.tensor(parts)
        # The work grows as the cube of the sample, so this keeps it in proportion to the number of images.
        size = min(1500, math.ceil((500**2 * len(x)) ** (1 / 3)))
        # Among many classes, runs ensure that an image has classmates in the sample.
        self.rows = balanced_sample(labels, groups, size, run=8)
        sample = x[self.rows].to(device, torch.promote_types(x.dtype, torch.float32))
        self.centre = sample.mean(0)
        grams = torch.stack([part @ part.T for part in sample.sub_(self.centre).split(list(parts), dim=1)]).double()
        variances = grams.diagonal(dim1=1, dim2=2).mean(1).cpu()
        # A part that varies by no more than its rounding errors must not be magnified.
        lengths = torch.stack([part @ part for part in self.centre.split(list(parts))]).cpu()
        live = variances > 1e-12 * lengths
        self.variances = variances.where(live, 1)
        self.anchor = torch.eye(len(parts)).double()[anchor if live[anchor] else live.int().argmax()]
        self.even = live.double() / live.sum() if live.any() else self.anchor
        self.grams, self.labels = grams.div_(self.variances.to(device)[:, None, None]), labels[self.rows]
        self.folds = deal_folds(labels, groups)
        self.best = self._learn(torch.arange(len(self.rows)))
        self.without = [self.best] * FOLDS
        if len(parts) > 1:
            self.without = [self._learn((self.folds[self.rows] != fold).nonzero()[:, 0]) for fold in range(FOLDS)]

    def scales(self, mixture: Mixture) -> Tensor:
        """The ``(P,)`` factors on the parts' values."""
        return (mixture.weights / self.variances).sqrt()

    def scaled(self, mixture: Mixture) -> Scaled:
        """All the descriptors, with their parts weighted."""
        return Scaled(self.x, self.centre, self.scales(mixture).repeat_interleave(self.widths))

    def discount(self, solution: Solution) -> None:
        """Take from held-out scores what the sample's images gained by their own say in the mixture."""
        if len(self.widths) == 1:
            return
        plain = _leave_one_out(self.grams, self.labels, *self.best)
        change = torch.zeros_like(plain)
        for fold, mixture in enumerate(self.without):
            held, scores = self.folds[self.rows] == fold, _leave_one_out(self.grams, self.labels, *mixture)
            change[held] = (scores / spread(scores) - plain / spread(plain))[held]
        in_sample = torch.full_like(self.groups, -1).index_put_((self.groups[self.rows],), torch.arange(len(plain)))
        source = in_sample[self.groups[solution.rows]]
        rows = (source >= 0).nonzero()
        columns = self.labels.unique() if self.labels.ndim == 1 else torch.arange(plain.shape[1])
        solution.held_out[rows, columns] += spread(solution.held_out[rows, columns]) * change[source[rows[:, 0]]]

    def _learn(self, rows: Tensor) -> Mixture:
        """The mixture with the least leave-one-out loss on some rows of the sample, near the prior."""
        labels = self.labels[rows]
        weights = loss_weights(labels, labels.bincount()) if labels.ndim == 1 else labels.sum(0) - 1
        evidence = float(weights.clamp(min=0).sum())
        if evidence == 0:
            return Mixture(self.anchor, _PENALTY)
        prior = self.anchor.lerp(self.even, evidence / (evidence + _HALFWAY)).clamp(min=1e-30).log()
        grams = self.grams[:, rows[:, None], rows]
        classes = labels.unique(return_inverse=True)[1].to(grams.device)

        def mixture(values: Tensor) -> tuple[Tensor, Tensor]:
            return (prior + values[2:]).log_softmax(0), _PENALTY * (5 * torch.tanh(values[0] / 5)).exp()

        def misfit(shares: Tensor, penalty: Tensor, log_scale: Tensor) -> Tensor:
            scores = _leave_one_out(grams, labels, shares, penalty.to(grams.device))
            if labels.ndim == 1:
                return log_loss(scores / spread(scores), classes, weights, log_scale.to(grams.device)).cpu()
            return evidence * ((scores - labels.to(scores)).square().mean() + 1e-9).log().cpu()

        def loss(values: Tensor) -> Tensor:
            log_shares, penalty = mixture(values)
            pull = _PULL * log_shares.exp() @ (log_shares - prior) + values[0].square() / 8
            return misfit(log_shares.exp(), penalty, values[1]) + pull

        values = minimize(loss, 2 + len(prior), _STEPS, tolerance=0.01)
        log_shares, penalty = mixture(values)
        shares = log_shares.exp()
        # Under a small penalty, a part with a small weight can still decide many images.
        allowed = misfit(shares, penalty, values[1]) + _HARMLESS
        for part in shares.argsort()[: int((shares < _SMALL * shares.max()).sum())]:
            fewer = shares.index_fill(0, part, 0)
            if misfit(fewer, penalty, values[1]) <= allowed:
                shares = fewer
        return Mixture(shares / shares.sum(), float(penalty / shares.sum()))


def _leave_one_out(grams: Tensor, labels: Tensor, weights: Tensor, penalty: float | Tensor) -> Tensor:
    """Held-out scores under a mixture of ``(P, n, n)`` Gram matrices, for the classes that the labels hold."""
    labels = labels if labels.ndim == 2 else labels.unique(return_inverse=True)[1]
    system = factor_gram(torch.tensordot(weights.to(grams), grams, dims=1), labels, penalty)
    return read_out(system, labels, torch.arange(len(labels)), penalty).held_out
