"""Turn a solver's scores into sound logits."""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.models.fitting.sampling import sample_positions
from ssnet_torch.models.heads.folds import class_sizes, loss_weights

# One scale needs no more scores than this.
_CALIBRATED_VALUES = 2**21


@dataclasses.dataclass
class Solution:
    """A solved head, whose scores are ``inputs @ weight.T + bias``.

    Attributes:
        weight: ``(K, F)``.
        bias: ``(K,)``.
        held_out: ``(n, K)`` scores of the training images, each from a solution that had not seen it.
        rows: The training images that ``held_out`` speaks of, in rising order.
    """

    weight: Tensor
    bias: Tensor
    held_out: Tensor
    rows: Tensor

    def calibrated(self, labels: Tensor, groups: Tensor) -> "Solution":
        """The same solution, with scores that are logits."""
        weights = None
        if labels.ndim == 1:
            weights = loss_weights(labels[self.rows], class_sizes(labels, groups))
        scale, shift, _ = calibrate(self.held_out, labels[self.rows], weights)
        shift = shift.to(self.weight)
        held_out = self.held_out.to(self.weight, copy=True).mul_(scale).add_(shift)
        return Solution(self.weight * scale, self.bias * scale + shift, held_out, self.rows)


@torch.enable_grad()
def minimize(loss: Callable[[Tensor], Tensor], size: int, steps: int, tolerance: float) -> Tensor:
    """The ``size`` float64 values that minimise a loss, by L-BFGS from zero."""
    values = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([values], max_iter=steps, tolerance_change=tolerance, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss(values)
        value.backward()
        return value.detach()

    optimizer.step(evaluate)
    return values.detach()


def spread(scores: Tensor) -> Tensor:
    """The standard deviation of ``(n, K)`` scores, with a floor for scores that are all equal."""
    return (scores.var(correction=0) + 1e-6).sqrt()


def log_loss(scores: Tensor, labels: Tensor, weights: Tensor, log_scale: Tensor) -> Tensor:
    """The weighted sum of cross-entropies, after scaling scores of unit spread, plus a weak prior on the scale."""
    # Softened targets keep the scale finite when every held-out image is right.
    smoothing = 1 / (float(weights.sum()) + 2)
    losses = F.cross_entropy(scores * _scale(log_scale), labels, reduction="none", label_smoothing=smoothing)
    return losses @ weights.to(losses) + log_scale.square() / 4


def _scale(log_scale: Tensor) -> Tensor:
    # The floor keeps the solver's ranking when the held-out scores are no better than chance.
    return 0.1 + 2 * log_scale.clamp(max=10).exp()


def calibrate(scores: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[float, Tensor, float]:
    """Platt's scaling of held-out ``(n, K)`` scores. Single labels come with ``(n,)`` weights, and others without.

    Returns:
        One positive scale, a shift for each class (zero unless multi-label), and the log loss that they leave.
    """
    classes = scores.shape[1]
    rows = sample_positions(len(scores), math.ceil(_CALIBRATED_VALUES / classes) if labels.ndim == 1 else len(scores))
    scores, labels = scores[rows].cpu().double(), labels[rows]
    centre = scores.mean(0) if weights is None else scores.new_zeros(classes)
    # Where no image could be held out, the scores say nothing of their own scale.
    unit = spread(scores - centre).clamp(min=0 if weights is None or weights.any() else 1)
    scores = (scores - centre) / unit

    def loss(values: Tensor) -> Tensor:
        if weights is not None:
            return log_loss(scores, labels, weights[rows], values[0]) / len(rows)
        targets = labels.double() + (0.5 - labels) * 2 / (len(rows) + 2)
        return F.binary_cross_entropy_with_logits(scores * _scale(values[0]) + values[1:], targets)

    best = minimize(loss, 1 + classes, steps=50, tolerance=1e-8)
    scale = float(_scale(best[0]) / unit)
    return scale, best[1:] - scale * centre, float(loss(best))
