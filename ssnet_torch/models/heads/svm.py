"""One-against-rest support vector machines on a Gram matrix, with C chosen by cross-validation."""

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.models.heads.calibration import Solution, calibrate

# The Gram matrix of this many images takes 7 GB.
MAX_IMAGES = 30_000
# Relative to the descriptors' total variance in the kernel's space.
_COSTS = (0.3, 3.0, 30.0)
_FOLDS = 4


def check_size(count: int) -> None:
    """Refuse a Gram matrix that would not fit."""
    if count > MAX_IMAGES:
        raise ValueError(
            f"An SVM takes at most {MAX_IMAGES:,} training images, and there are {count:,}: "
            "use fewer, or a recipe with the setting head='ridge'."
        )


def solve_svm(gram: Tensor, targets: Tensor, multilabel: bool) -> Solution:
    """Solve for ``(n, K)`` 0/1 targets. The solution's weight is ``(K, n)``, and applies to rows of the kernel."""
    kernel, positive = gram.cpu().double().numpy(), targets.cpu().numpy() > 0.5
    variance = float(kernel.diagonal().mean() - kernel.mean()) or 1.0
    # Dealing the images out in class order gives every fold its share of each class.
    fold = np.empty(len(kernel), dtype=int)
    fold[np.argsort(positive.argmax(1), kind="stable")] = np.arange(len(kernel)) % _FOLDS

    def cross_validate(cost: float) -> Tensor:
        scores = np.empty(positive.shape)
        for held in (fold == index for index in np.unique(fold)):
            weight, bias = _machines(kernel[np.ix_(~held, ~held)], positive[~held], cost)
            scores[held] = kernel[np.ix_(held, ~held)] @ weight.T + bias
        return torch.from_numpy(scores).to(targets)

    held_out = {cost / variance: cross_validate(cost / variance) for cost in _COSTS}
    cost = min(held_out, key=lambda value: calibrate(held_out[value], targets, multilabel)[2])
    weight, bias = (torch.from_numpy(part).to(targets) for part in _machines(kernel, positive, cost))
    return Solution(weight, bias, held_out[cost], torch.arange(len(kernel)))


def _machines(kernel: np.ndarray, positive: np.ndarray, cost: float) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.svm import SVC

    weight, bias = np.zeros(positive.T.shape), np.where(positive.all(0), 1.0, -1.0)
    for label in np.flatnonzero(positive.any(0) & ~positive.all(0)):
        machine = SVC(C=cost, kernel="precomputed").fit(kernel, positive[:, label])
        weight[label, machine.support_], bias[label] = machine.dual_coef_[0], machine.intercept_[0]
    return weight, bias
