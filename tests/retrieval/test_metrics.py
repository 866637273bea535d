import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

from ssnet_torch.retrieval import retrieval_metrics


@pytest.mark.parametrize("multilabel", [False, True])
def test_equals_scikit_learn(multilabel):
    descriptors, classes = torch.randn(270, 5), torch.cat([torch.randint(4, (269,)), torch.tensor([4])])
    members = (torch.rand(270, 4) < 0.3).float() if multilabel else torch.eye(5)[classes]
    figures = []
    for query, distances in enumerate(cdist(descriptors, descriptors)):
        relevant, distances = np.delete((members @ members[query]).numpy() > 0, query), np.delete(distances, query)
        if relevant.any():
            ranked = relevant[distances.argsort()]
            figures.append([ranked[:10].mean(), ranked[:20].mean(), average_precision_score(relevant, -distances)])
    found = retrieval_metrics(descriptors, members if multilabel else classes)
    assert list(found) == ["precision_at_10", "precision_at_20", "map"]
    assert list(found.values()) == pytest.approx(np.mean(figures, 0).tolist(), abs=1e-6)


def test_labels_that_never_agree_are_named():
    with pytest.raises(ValueError, match="no two images share"):
        retrieval_metrics(torch.eye(3), torch.arange(3))
