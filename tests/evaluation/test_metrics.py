import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from ssnet_torch.training import classification_metrics


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_single_label_metrics_leave_out_a_class_with_no_images():
    labels = torch.randint(3, (61,))
    logits = 30 * (torch.randn(61, 4) / 8 + F.one_hot(labels, 4) / 8)
    scores, guesses = classification_metrics(logits, labels), logits.argmax(1)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, guesses))
    assert scores["mean_class_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, guesses))
    expected = metrics.average_precision_score(F.one_hot(labels), logits.double().softmax(1)[:, :3])
    assert scores["map"] == pytest.approx(expected)


def test_multilabel_metrics():
    labels = (torch.rand(50, 4) < 0.3).float()
    logits = torch.randn(50, 4) + labels - 0.5
    scores = classification_metrics(logits, labels)
    assert scores["accuracy"] == pytest.approx(1 - metrics.hamming_loss(labels, logits > 0))
    assert scores["mean_class_accuracy"] == pytest.approx(metrics.recall_score(labels, logits > 0, average="macro"))
    assert scores["map"] == pytest.approx(metrics.average_precision_score(labels, logits))
