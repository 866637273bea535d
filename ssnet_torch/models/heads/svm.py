"""One-against-rest support vector machines on a Gram matrix, with C chosen by cross-validation."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.models.heads.calibration import Solution, calibrate
from ssnet_torch.models.heads.folds import class_sizes, deal_folds, loss_weights

# The Gram matrix of this many images takes 7 GB.
MAX_IMAGES = 30_000
# Relative to the descriptors' total variance in the kernel's space.
_COSTS = (0.3, 3.0, 30.0)


def check_size(count: int) -> None:
    """Refuse a Gram matrix that would not fit."""
    if count > MAX_IMAGES:
        raise ValueError(
            f"An SVM takes at most {MAX_IMAGES:,} training images, and there are {count:,}: "
            "use fewer, or a recipe with the setting head='ridge'."
        )


def solve_svm(gram_without: Callable[[int | None], Tensor], labels: Tensor, groups: Tensor) -> Solution:
    """Solve for ``(n,)`` classes or ``(n, K)`` targets. The weight is ``(K, n)``, and applies to rows of the kernel.

    ``gram_without(fold)`` is the Gram matrix of all the images, under settings that the fold had no say in.
    """
    positive = (labels > 0.5 if labels.ndim == 2 else F.one_hot(labels).bool()).numpy()
    folds = deal_folds(labels, groups).numpy()
    held_out = np.zeros((len(_COSTS), *positive.shape))
    for fold in np.unique(folds).tolist():
        kernel, held = gram_without(fold).cpu().double().numpy(), folds == fold
        for scores, cost in zip(held_out, _COSTS, strict=True):
            weight, bias = _machines(kernel[np.ix_(~held, ~held)], positive[~held], cost / _variance(kernel))
            scores[held] = kernel[np.ix_(held, ~held)] @ weight.T + bias
    weights = loss_weights(labels, class_sizes(labels, groups)) if labels.ndim == 1 else None
    best = int(np.argmin([calibrate(torch.from_numpy(scores), labels, weights)[2] for scores in held_out]))
    kernel = gram_without(None).cpu().double().numpy()
    weight, bias = _machines(kernel, positive, _COSTS[best] / _variance(kernel))
    return Solution(torch.tensor(weight), torch.tensor(bias), torch.tensor(held_out[best]), torch.arange(len(kernel)))


def _variance(kernel: np.ndarray) -> float:
    return float(kernel.diagonal().mean() - kernel.mean()) or 1.0


def _machines(kernel: np.ndarray, positive: np.ndarray, cost: float) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.svm import SVC

    weight, bias = np.zeros(positive.T.shape), np.where(positive.all(0), 1.0, -1.0)
    for label in np.flatnonzero(positive.any(0) & ~positive.all(0)):
        machine = SVC(C=cost, kernel="precomputed").fit(kernel, positive[:, label])
        weight[label, machine.support_], bias[label] = machine.dual_coef_[0], machine.intercept_[0]
    return weight, bias
