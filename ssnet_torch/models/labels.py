"""The class names of a model, and the step from logits to labels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def numbered(count: int) -> list[str]:
    """What classes are called until they are named."""
    return [str(index) for index in range(count)]


def are_named(classes: Sequence[str]) -> bool:
    """Whether the classes are more than their numbers."""
    return list(classes) != numbered(len(classes))


def probabilities(logits: Tensor, multilabel: bool) -> Tensor:
    """``(..., K)`` probabilities, in float64 so that confident ones do not tie."""
    return logits.double().sigmoid() if multilabel else logits.double().softmax(-1)


def label_and_score(logits: Tensor, classes: Sequence[str], multilabel: bool) -> tuple[str, float | str]:
    """The likeliest class and its probability; for a multi-label model, all above one half, joined by ``|``.

    Example:
        >>> import torch
        >>> label_and_score(torch.tensor([0.0, 1.0]), ["cat", "dog"], multilabel=False)
        ('dog', 0.731059)
    """
    chances = probabilities(logits, multilabel)
    values, order = chances.sort(descending=True, stable=True)
    ranked = [(classes[k], round(chance, 6)) for k, chance in zip(order.tolist(), values.tolist(), strict=True)]
    if not multilabel:
        return ranked[0]
    likely = [pair for pair in ranked if pair[1] > 0.5] or ranked[:1]
    return "|".join(name for name, _ in likely), "|".join(str(chance) for _, chance in likely)


def class_names(dataset: Any, labels: Tensor) -> list[str]:
    """The names that a dataset gives to its ``(n,)`` or ``(n, K)`` labels; none unless it names them all."""
    classes: Any = getattr(dataset, "classes", None)
    # Under torchvision's target_transform, labels need no longer be positions among the classes.
    usable = isinstance(classes, list | tuple) and getattr(dataset, "target_transform", None) is None
    count = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    return [str(name) for name in classes] if usable and len(classes) >= count else []
