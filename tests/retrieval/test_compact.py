import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from ssnet_torch.retrieval import retrieval_metrics
from ssnet_torch.retrieval.compact import Compact


@pytest.mark.parametrize("whiten", [0, 1])
def test_it_leads_with_scikit_learn_s_components(whiten, device):
    rows = torch.randn(400, 30) * torch.linspace(6, 0.2, 30) + 2
    weight = Compact(30, 8, whiten).to(device).fit(rows.to(device)).weight.cpu().numpy()
    pca = PCA(7).fit(rows.double())
    scales = (pca.explained_variance_[:6] / pca.explained_variance_[6]) ** (-whiten / 2)
    np.testing.assert_allclose(np.abs(weight @ pca.components_[:6].T), np.eye(8, 6) * scales, atol=1e-3)


@pytest.mark.parametrize("first", [[0], [0, 1], [0] * 20, range(20)], ids=["one", "two", "copies", "one class"])
@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_first_sample_still_tells_later_images_apart(first, seed, device):
    """The classes lie so far apart that any random projection to this width separates them. Plain PCA does not."""
    torch.manual_seed(seed)
    labels = torch.arange(200) // 20
    rows = (1 + torch.randn(10, 1000)[labels] + torch.randn(200, 1000)).to(device)
    short = Compact(1000, 128).to(device).fit(rows[list(first)])(rows)
    torch.testing.assert_close(short.norm(dim=1).cpu(), torch.ones(200))
    assert retrieval_metrics(short, labels)["precision_at_10"] > 0.95
