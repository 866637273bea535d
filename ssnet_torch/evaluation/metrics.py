"""The figures that a classifier is judged by."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import classification as tm

from ssnet_torch.models.labels import probabilities


def classification_loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Cross-entropy for ``(n,)`` class indices, and its binary form for ``(n, K)`` zeros and ones."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits) * (1 - label_smoothing) + label_smoothing / 2)


def classification_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """``accuracy``, ``mean_class_accuracy`` and ``map`` as fractions, and the ``loss``.

    Means over classes leave out those with no image. For multi-label data, accuracy is over all yes-or-no decisions,
    and mean class accuracy is the mean recall.

    Example:
        >>> logits = torch.tensor([[2.0, 0], [1, 0], [1, 0]])
        >>> classification_metrics(logits, torch.tensor([0, 0, 1]))["mean_class_accuracy"]
        0.5
    """
    multilabel, count = labels.ndim == 2, logits.shape[1]
    if not logits.isfinite().all():
        raise ValueError("The model gave NaN or inf for some images. If it was being trained, lower the learning rate.")
    scores = probabilities(logits, multilabel)
    truth = labels.long() if multilabel else F.one_hot(labels, count)
    present = truth.any(0).bool()
    if multilabel:
        accuracy, recall = tm.binary_accuracy(scores, truth), tm.multilabel_recall(scores, truth, count, average=None)
    else:
        accuracy = tm.multiclass_accuracy(scores, labels, count, average="micro")
        recall = tm.multiclass_recall(scores, labels, count, average=None)
    precisions = [tm.binary_average_precision(scores[:, k], truth[:, k]) for k in present.nonzero()[:, 0]]
    return {
        "accuracy": float(accuracy),
        "mean_class_accuracy": float(recall[present].mean()),
        "map": float(torch.tensor(precisions).mean()),
        "loss": float(classification_loss(logits.float(), labels)),
    }
