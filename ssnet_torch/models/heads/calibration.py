"""Turn a solver's scores into sound logits."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclasses.dataclass
class Solution:
    """A solved head, whose scores are ``inputs @ weight.T + bias``.

    Attributes:
        weight: ``(K, F)``.
        bias: ``(K,)``.
        held_out: ``(n, K)`` scores of the training images, each from a solution that had not seen it.
        rows: The training images that ``held_out`` speaks of.
    """

    weight: Tensor
    bias: Tensor
    held_out: Tensor
    rows: Tensor

    def calibrated(self, targets: Tensor, multilabel: bool) -> "Solution":
        """The same solution, with scores that are logits."""
        scale, shift, _ = calibrate(self.held_out, targets[self.rows], multilabel)
        scale, shift = scale.to(self.weight), shift.to(self.weight)
        return Solution(self.weight * scale, self.bias * scale + shift, self.held_out * scale + shift, self.rows)


@torch.inference_mode(False)
@torch.enable_grad()
def calibrate(scores: Tensor, targets: Tensor, multilabel: bool) -> tuple[Tensor, Tensor, float]:
    """Platt's scaling of held-out ``(n, K)`` scores against 0/1 targets.

    Returns:
        One positive scale, a shift for each class (zero unless multi-label), and the log loss that they leave.
    """
    scores, targets = scores.detach().cpu().double().clone(), targets.cpu().double().clone()
    spread = (scores - scores.mean(0)).std().nan_to_num().clamp(min=1e-12)
    centre = scores.mean(0) if multilabel else scores.new_zeros(scores.shape[1])
    scores = (scores - centre) / spread
    # Softened targets keep the scale finite when every held-out image is right.
    targets = targets.lerp(
        torch.full_like(targets, 0.5 if multilabel else 1 / targets.shape[1]), 2 / (len(targets) + 2)
    )
    raw_scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    shift = torch.zeros_like(centre, requires_grad=multilabel)
    optimizer = torch.optim.LBFGS([raw_scale, shift][: 1 + multilabel], max_iter=50, line_search_fn="strong_wolfe")

    def scale() -> Tensor:
        # The floor keeps the solver's ranking when the held-out scores are no better than chance.
        return 0.1 + F.softplus(raw_scale)

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = (F.binary_cross_entropy_with_logits if multilabel else F.cross_entropy)(
            scores * scale() + shift, targets
        )
        value.backward()
        return value.detach()

    optimizer.step(loss)
    factor = scale().detach() / spread
    return factor, shift.detach() - factor * centre, float(loss())
