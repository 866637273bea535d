"""The two heads, from ``(B, F)`` descriptors to ``(B, K)`` logits, and how each is solved."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.core.products import matmul
from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.ridge import DIRECT_LIMIT, solve_ridge
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.heads.svm import MAX_IMAGES, check_size, solve_svm

# Descriptors up to this many values, a gigabyte, are never rounded.
_EXACT_VALUES = 2**28


class LinearHead(nn.Linear):
    """A linear layer for unit-length descriptors, solved by ``"ridge"`` regression or as a linear ``"svm"``.

    It lengthens its input by a constant, so that it learns at the rates that suit a network's usual classifier.
    """

    gain = 10.0

    def __init__(self, in_features: int, num_classes: int, solver: str = "ridge") -> None:
        if solver not in ("ridge", "svm"):
            raise ValueError(f"Unknown head {solver!r}: choose 'ridge' or 'svm'.")
        super().__init__(in_features, num_classes)
        self.solver = solver

    def forward(self, input: Tensor) -> Tensor:
        x = widen(input)
        return self.gain * matmul(x, self.weight.T.to(x.dtype)) + self.bias


class KernelHead(nn.Module):
    """A kernel against stored descriptors, then a linear layer. Solving fills it with an SVM's support vectors.

    Args:
        kernel: A module from ``(n, F)`` and ``(m, F)`` to their ``(n, m)`` similarities.
        in_features: F.
        num_classes: K.
    """

    solver = "svm"
    support: Tensor
    weight: Tensor

    def __init__(self, kernel: nn.Module, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.kernel, self.in_features, self.out_features = kernel, in_features, num_classes
        # Buffers, since their size is known only once solved, when an optimiser may already hold the parameters.
        self.register_buffer("support", torch.zeros(0, in_features))
        self.register_buffer("weight", torch.zeros(num_classes, 0))
        self.bias = nn.Parameter(torch.zeros(num_classes))
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, x: Tensor) -> Tensor:
        if self.support.shape[0] == 0:
            raise RuntimeError("The SVM is not fitted: call ssnet_torch.fit(model, loader) with labels first.")
        similarities = self.kernel(x, self.support)
        return matmul(similarities, self.weight.T.to(similarities.dtype)) + self.bias


def _make_room(head: KernelHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in ("support", "weight"):
        if prefix + name in state:
            setattr(head, name, getattr(head, name).new_empty(state[prefix + name].shape))


Head = nn.Linear | KernelHead


def exact_rows(head: Head) -> int:
    """How many descriptors a :class:`Spool` keeps unrounded: all that the head's solver may need as one tensor."""
    return max(DIRECT_LIMIT, _EXACT_VALUES // head.in_features) if _is_ridge(head) else MAX_IMAGES


def _is_ridge(head: Head) -> bool:
    return getattr(head, "solver", "ridge") == "ridge"


@torch.no_grad()
def solve_head(head: Head, descriptors: Tensor | Spool, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Fill a head from ``(n, F)`` descriptors and their labels: ``(n,)`` indices, or ``(n, K)`` 0/1 for multi-label.

    Returns:
        Cross-validated logits of training images, and their labels.
    """
    multilabel, device = labels.ndim == 2, head.weight.device
    targets = _targets(labels, head.out_features).to(device, descriptors.dtype)
    if not all(block.sum().isfinite() for block in descriptors.split(1024)):
        raise ValueError("The head cannot be solved: some images have NaN or inf in their descriptors.")
    with torch.autocast(device.type, enabled=False):
        if _is_ridge(head):
            solution = solve_ridge(descriptors, targets, multilabel).calibrated(targets, multilabel)
        else:
            solution = _solve_machines(head, descriptors, targets, multilabel)
    head.weight.copy_(solution.weight / getattr(head, "gain", 1.0))
    head.bias.copy_(solution.bias)
    return solution.held_out.cpu(), labels[solution.rows]


def _solve_machines(head: Head, descriptors: Tensor | Spool, targets: Tensor, multilabel: bool) -> Solution:
    check_size(len(descriptors))
    assert isinstance(descriptors, Tensor)
    x = descriptors.to(targets.device)
    gram = head.kernel(x, x) if isinstance(head, KernelHead) else matmul(x, x.T)
    solution = solve_svm(gram, targets, multilabel).calibrated(targets, multilabel)
    if isinstance(head, KernelHead):
        supports = solution.weight.any(0)
        solution.weight = solution.weight[:, supports]
        head.support, head.weight = x[supports].to(head.support), head.weight.new_empty(solution.weight.shape)
    else:
        solution.weight = solution.weight @ x
    return solution


def _targets(labels: Tensor, num_classes: int) -> Tensor:
    if labels.ndim == 2:
        if labels.shape[1] != num_classes:
            raise ValueError(f"The labels have {labels.shape[1]} columns, but the head has {num_classes} classes.")
        return labels
    if labels.is_floating_point() or labels.min() < 0 or labels.max() >= num_classes:
        found = f"{labels.dtype} from {labels.min().item()} to {labels.max().item()}"
        raise ValueError(f"Labels must be integers from 0 to {num_classes - 1}, got {found}.")
    if labels.min() == labels.max():
        raise ValueError("All the images have the same label, and a classifier needs at least two classes.")
    return F.one_hot(labels.long(), num_classes)
