"""Fill a head from descriptors and their labels."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.layers import Head, KernelHead
from ssnet_torch.models.heads.ridge import DIRECT_LIMIT, solve_ridge
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.heads.svm import MAX_IMAGES, check_size, solve_svm

# Descriptors up to this many values, a gigabyte, are never rounded.
_EXACT_VALUES = 2**28


@dataclasses.dataclass
class Solved:
    """Cross-validated logits of the training images ``rows``, their labels, and the factor on each part."""

    logits: Tensor
    labels: Tensor
    rows: Tensor
    part_scales: Tensor | None
    probe: "Solved | None" = None


def exact_rows(head: Head) -> int:
    """How many descriptors a :class:`Spool` keeps unrounded: all that the head's solver may need as one tensor."""
    return max(DIRECT_LIMIT, _EXACT_VALUES // head.in_features) if _is_ridge(head) else MAX_IMAGES


def _is_ridge(head: Head) -> bool:
    return getattr(head, "solver", "ridge") == "ridge"


@torch.no_grad()
def solve_head(
    head: Head,
    descriptors: Tensor | Spool,
    labels: Tensor,
    *,
    parts: Sequence[int] | None = None,
    groups: Tensor | None = None,
) -> Solved:
    """Fill a head from ``(n, F)`` descriptors and their labels: ``(n,)`` indices, or ``(n, K)`` 0/1 for multi-label."""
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
    scales = None if parts is None else torch.ones(len(parts))
    return Solved(solution.held_out.cpu(), labels[solution.rows], solution.rows, scales)


def _solve_machines(head: Head, descriptors: Tensor | Spool, targets: Tensor, multilabel: bool) -> Solution:
    check_size(len(descriptors))
    assert isinstance(descriptors, Tensor)
    x = descriptors.to(targets.device)
    gram = head.kernel(x, x) if isinstance(head, KernelHead) else x @ x.T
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
