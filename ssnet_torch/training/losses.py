"""The loss that fine-tuning lowers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet

ClassWeights = Literal["balanced"] | list[float] | dict[str, float]


def training_loss(logits: Tensor, labels: Tensor, multilabel: bool, smoothing: float, weights: Tensor | None) -> Tensor:
    """Cross-entropy for ``(B,)`` indices or ``(B, K)`` soft labels, and its binary form for multi-label data.

    Each image's loss is multiplied by its class's weight; in the binary form, only where it has the class.
    """
    if multilabel:
        targets = labels.float() * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits.float(), targets, pos_weight=weights)
    # torch's own mean divides by the batch's total weight, which would make the result depend on the number of ranks.
    labels = labels.float() if labels.ndim == 2 else labels
    return F.cross_entropy(logits.float(), labels, weights, reduction="none", label_smoothing=smoothing).mean()


def are_multilabel(labels: Tensor) -> bool:
    """Whether labels give an image several classes or none. Soft labels, as from MixUp, share one among several."""
    return labels.ndim == 2 and bool(((labels.float().sum(1) - 1).abs() > 0.01).any())


def weights_of(given: ClassWeights, classes: Sequence[str] | None, images: ImageSet | None) -> Tensor:
    """``(K,)`` weights from a list, from a dict by class name, or so that each class of the images counts equally."""
    if given == "balanced":
        if images is None:
            raise ValueError("Balanced class_weights need an ImageDataModule: with your own loader, give a list.")
        sizes = torch.tensor([*images.class_sizes().values()]).clamp(min=1)
        return (len(images) - sizes).clamp(min=1) / sizes if images.multilabel else len(images) / (len(sizes) * sizes)
    if isinstance(given, dict):
        if unknown := [name for name in given if name not in (classes or [])]:
            raise ValueError(f"class_weights names {unknown[0]!r}, which is not among the classes {classes}.")
        given = [given.get(name, 1.0) for name in classes or []]
    if isinstance(given, str) or (classes and len(given) != len(classes)) or min(given) < 0:
        raise ValueError(f"class_weights takes 'balanced', or a weight of 0 or more for each class; got {given!r}.")
    return torch.tensor(given, dtype=torch.float32)


@contextlib.contextmanager
def dropping_out(model: nn.Module, rate: float) -> Iterator[None]:
    """Drop out the input of a model's head, or of a foreign model's last linear layer."""
    with contextlib.ExitStack() as stack:
        if rate:
            head = model.head if hasattr(model, "describe") else _last_linear(model)
            hook = head.register_forward_pre_hook(lambda _, inputs: F.dropout(inputs[0], rate))  # type: ignore[union-attr]
            stack.enter_context(hook)
        yield


def _last_linear(model: nn.Module) -> nn.Linear:
    if not (layers := [part for part in model.modules() if isinstance(part, nn.Linear)]):
        raise ValueError("head_dropout needs a linear head, and this module has none.")
    return layers[-1]
