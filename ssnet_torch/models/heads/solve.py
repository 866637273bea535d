"""Fill a head from descriptors and their labels."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.models.heads.calibration import Solution
from ssnet_torch.models.heads.layers import Head, KernelHead
from ssnet_torch.models.heads.parts import PartWeights
from ssnet_torch.models.heads.ridge import MAX_ROWS, solve_ridge
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.heads.svm import MAX_IMAGES, check_size, solve_svm

# Descriptors up to this many values, a gigabyte, are never rounded.
_EXACT_VALUES = 2**28
# The logit of a class that has no training image. The others' are centred on about zero.
_ABSENT = -20.0


@dataclasses.dataclass
class Solved:
    """What solving a head found, on the CPU.

    Attributes:
        logits: ``(m, K)`` cross-validated logits.
        labels: Their ``(m,)`` classes, or ``(m, K)`` targets for multi-label data.
        rows: The ``(m,)`` training rows that these are, in rising order: all of them, unless m * K would pass 2**26.
        part_scales: The ``(P,)`` factors by which the parts' values were multiplied, exactly 0 for a part that was
            dropped. None where no parts were given.
    """

    logits: Tensor
    labels: Tensor
    rows: Tensor
    part_scales: Tensor | None
    probe: "Solved | None" = None


def exact_rows(head: Head) -> int:
    """How many descriptors a :class:`Spool` keeps unrounded: all that the head's solver may need as one tensor."""
    return max(MAX_ROWS, _EXACT_VALUES // head.in_features) if _is_ridge(head) else MAX_IMAGES


def _is_ridge(head: Head) -> bool:
    return getattr(head, "solver", "ridge") == "ridge"


def plain_labels(labels: Tensor) -> Tensor:
    """Soft labels, whose rows sum to one and are not all zeros and ones, become their likeliest classes."""
    if labels.ndim == 2 and ((labels > 0) & (labels < 1)).any() and ((labels.sum(1) - 1).abs() < 0.01).all():
        return labels.argmax(1)
    return labels


@torch.no_grad()
def solve_head(
    head: Head,
    descriptors: Tensor | Spool,
    labels: Tensor,
    *,
    parts: Sequence[int] | None = None,
    groups: Tensor | None = None,
    anchor: int = 0,
) -> Solved:
    """Fill a head, on its own device, for descriptors as they are given.

    Args:
        head: A linear layer, or a :class:`KernelHead`.
        descriptors: ``(n, F)``.
        labels: ``(n,)`` classes, ``(n, K)`` soft labels, or ``(n, K)`` zeros and ones for multi-label data.
        parts: The widths of the descriptor's parts, each of which gets a learned weight under a linear head.
        groups: ``(n,)`` integers, equal for copies of one image. These are held out together.
        anchor: The part to rely on where there are too few images to learn from.
    """
    labels = _checked(labels.cpu(), head.out_features)
    if not _is_ridge(head):
        check_size(len(descriptors))
    if not all(widen(block).sum().isfinite() for block in descriptors.split(1024)):
        raise ValueError("The head cannot be solved: some images have NaN or inf in their descriptors.")
    groups = torch.arange(len(labels)) if groups is None else groups.cpu()
    with torch.autocast(head.weight.device.type, enabled=False), torch.inference_mode(False), torch.no_grad():
        groups = groups.unique(return_inverse=True)[1]
        present, targets = torch.arange(head.out_features), labels.to(torch.float32, copy=True)
        if labels.ndim == 1:
            present, targets = labels.unique(return_inverse=True)
        if isinstance(head, KernelHead):
            solution, scales = _solve_kernel(head, descriptors, targets, groups), torch.ones(len(parts or ()))
        else:
            widths = parts or [head.in_features]
            chosen = PartWeights(descriptors, targets, groups, widths, anchor, head.weight.device)
            solution, scales = _solve_linear(head, chosen, targets, groups), chosen.scales(chosen.best)
        solution = solution.calibrated(targets, groups)
    if isinstance(head, KernelHead):
        head.weight = head.weight.new_empty(head.out_features, len(head.support))
    head.weight.zero_()[present] = solution.weight.to(head.weight) / getattr(head, "gain", 1.0)
    head.bias.fill_(_ABSENT)[present] = solution.bias.to(head.bias)
    logits = torch.full((len(solution.rows), head.out_features), _ABSENT)
    logits[:, present] = solution.held_out.to(logits)
    return Solved(logits, labels[solution.rows], solution.rows, None if parts is None else scales.float())


def _solve_linear(head: Head, chosen: PartWeights, labels: Tensor, groups: Tensor) -> Solution:
    x = chosen.scaled(chosen.best)
    if _is_ridge(head):
        solution = solve_ridge(x, labels, groups, chosen.best.penalty)
        chosen.discount(solution)
    else:
        gram = functools.cache(x.gram)

        def gram_without(fold: int | None) -> Tensor:
            return gram() if fold is None or len(chosen.widths) == 1 else chosen.scaled(chosen.without[fold]).gram()

        solution = solve_svm(gram_without, labels, groups)
        solution.weight, solution.bias = x.unscale(x.combine(solution.weight), solution.bias)
    return solution


def _solve_kernel(head: KernelHead, descriptors: Tensor | Spool, labels: Tensor, groups: Tensor) -> Solution:
    assert isinstance(descriptors, Tensor)
    x = descriptors.to(head.weight.device)
    gram = head.kernel(x, x)
    solution = solve_svm(lambda _: gram, labels, groups)
    supports = solution.weight.any(0)
    head.support, solution.weight = x[supports].to(head.support), solution.weight[:, supports]
    return solution


def _checked(labels: Tensor, num_classes: int) -> Tensor:
    if labels.ndim == 2 and labels.shape[1] != num_classes:
        raise ValueError(f"The labels have {labels.shape[1]} columns, but the head has {num_classes} classes.")
    labels = plain_labels(labels)
    if labels.ndim == 2:
        return labels
    if labels.is_floating_point() or labels.min() < 0 or labels.max() >= num_classes:
        found = f"{labels.dtype} from {labels.min().item()} to {labels.max().item()}"
        raise ValueError(f"Labels must be integers from 0 to {num_classes - 1}, got {found}.")
    if labels.min() == labels.max():
        raise ValueError("All the images have the same label, and a classifier needs at least two classes.")
    return labels.long()
