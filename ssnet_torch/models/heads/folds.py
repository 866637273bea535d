"""Divide and weigh training images for cross-validation. Rows of one group are copies of one image."""

import torch
from torch import Tensor

FOLDS = 4


def first_copies(groups: Tensor) -> Tensor:
    """The first row of each group, for ``(n,)`` groups numbered from 0."""
    sizes = groups.bincount()
    return groups.argsort(stable=True)[sizes.cumsum(0) - sizes]


def deal_folds(labels: Tensor, groups: Tensor) -> Tensor:
    """``(n,)`` folds that share out each class evenly, and keep each group together."""
    classes = (labels.argmax(1) if labels.ndim == 2 else labels)[first_copies(groups)]
    return (classes.argsort(stable=True).argsort() % FOLDS)[groups]


def balanced_sample(labels: Tensor, groups: Tensor, size: int, run: int = 1) -> Tensor:
    """At most ``size`` rows, in rising order: one of a group, and of single-label classes about equally many.

    Each class in turn gives ``run`` images.
    """
    generator = torch.Generator().manual_seed(0)
    rows = first_copies(groups)
    rows = rows[torch.randperm(len(rows), generator=generator)]
    if labels.ndim == 1:
        classes, order = torch.randperm(int(labels.max()) + 1, generator=generator)[labels[rows]].sort(stable=True)
        place_in_class = torch.arange(len(rows)) - torch.searchsorted(classes, classes)
        rows = rows[order][(place_in_class // run).argsort(stable=True)]
    return rows[:size].sort().values


def class_sizes(labels: Tensor, groups: Tensor) -> Tensor:
    """The ``(K,)`` float64 numbers of images in the classes, where copies count once."""
    return ((labels * len(labels) + groups).unique() // len(labels)).bincount().double()


def loss_weights(labels: Tensor, sizes: Tensor) -> Tensor:
    """``(n,)`` weights under which all classes count equally, and whose sum is the effective number of images.

    A class of one image gets no weight, since nothing is left to learn it from when that image is held out.
    """
    counts = labels.bincount()[labels]
    weights = (sizes[labels] > 1) / counts.double()
    copies = (counts / sizes[labels]).clamp(min=1)
    return weights * weights.sum() / (weights.square() * copies).sum().clamp(min=1e-12)
