"""The class names of a model, and whether an image may have several."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def numbered(count: int) -> list[str]:
    """What classes are called until they are named."""
    return [str(index) for index in range(count)]


def are_named(classes: Sequence[str]) -> bool:
    """Whether the classes are more than their numbers."""
    return list(classes) != numbered(len(classes))


def take_labelling(model: Any, batches: Any, logits: Tensor, labels: Tensor) -> None:
    """Set ``multilabel`` by the labels that a head was solved for, and ``classes`` by the loader's dataset."""
    model.multilabel = labels.ndim == 2
    dataset = getattr(batches, "dataset", None)
    classes = getattr(dataset, "classes", None)
    # Under torchvision's target_transform, labels need no longer be positions among the classes.
    if isinstance(classes, list | tuple) and getattr(dataset, "target_transform", None) is None:
        names = [str(name) for name in classes]
        if len(names) == logits.shape[1] and are_named(names):
            model.classes = names
