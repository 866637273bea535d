import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from ssnet_torch.models.heads import held_out, ridge, scaled
from ssnet_torch.models.heads.scaled import Scaled
from tests.models.heads.blobs import blobs

PENALTY = 7.0
# Copies in twos and in threes, of one class and of several.
GROUPS = torch.tensor([0, 1, 2, 0, 1, 1, *range(3, 21)])


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(scaled, "BLOCK_VALUES", 300)
    monkeypatch.setattr(scaled, "_PANEL", 4)


def solve(x, labels, groups=None, device="cpu"):
    groups = torch.arange(len(x)) if groups is None else groups
    return ridge.solve_ridge(Scaled(x, x[0].to(device), torch.ones(x.shape[1])), labels, groups, PENALTY)


def distances(x, labels, queries):
    """Squared Mahalanobis distances to the class means, written out, with the penalty's own share."""
    means = torch.stack([x[labels == k].mean(0) for k in range(3)])
    within = x - means[labels]
    metric = torch.linalg.inv(within.T @ within / PENALTY + torch.eye(x.shape[1]))
    gaps = queries[:, None] - means
    return (gaps @ metric * gaps).sum(2) + PENALTY * (1 + 1 / labels.bincount().double())


def centred(scores):
    return scores - scores.mean(-1, keepdim=True)


@pytest.mark.parametrize("width", [6, 40])
def test_multilabel_heads_and_held_out_scores_match_scikit_learn(width, device):
    x, labels = blobs(24, width)
    targets = F.one_hot(labels).double()
    solution, expected = solve(x, targets, GROUPS, device), Ridge(PENALTY).fit(x, targets)
    np.testing.assert_allclose(solution.weight.cpu(), expected.coef_, atol=1e-8)
    np.testing.assert_allclose(solution.bias.cpu(), expected.intercept_, atol=1e-7)
    for held in torch.arange(4)[:, None] == GROUPS:
        without = Ridge(PENALTY).fit(x[~held], targets[~held]).predict(x[held])
        np.testing.assert_allclose(solution.held_out.cpu()[held], without, atol=1e-7)


@pytest.mark.parametrize("width", [6, 40])
def test_single_label_heads_and_held_out_scores_match_refitting(width, device):
    x, labels = blobs(24, width)
    labels[-4:] = 0
    rests = GROUPS[:, None] != GROUPS
    held = torch.cat([distances(x[rest], labels[rest], x[i, None]) for i, rest in enumerate(rests)])
    left = torch.tensor([[len(GROUPS[rest & (labels == k)].unique()) for k in range(3)] for rest in rests]).double()
    variance = (held / (1 + 1 / left))[range(24), labels].mean()
    solution, unit = solve(x, labels, GROUPS, device), 24 / variance / 2
    torch.testing.assert_close(solution.held_out.cpu(), unit * centred(variance / left - held), atol=1e-5, rtol=0)
    sizes = torch.tensor([len(GROUPS[labels == k].unique()) for k in range(3)])
    new = blobs(5, width)[0]
    expected = unit * centred(variance / sizes.double() - distances(x, labels, new))
    torch.testing.assert_close(new @ solution.weight.cpu().T + solution.bias.cpu(), expected, atol=1e-5, rtol=0)


def test_with_many_images_the_head_is_linear_discriminant_analysis():
    x, labels = blobs(1500, 4)
    solution = solve(x, labels)
    expected = centred(torch.from_numpy(LinearDiscriminantAnalysis().fit(x, labels).decision_function(x)))
    torch.testing.assert_close(x @ solution.weight.T + solution.bias, expected, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("width", [6, 40])
def test_an_image_alone_in_its_class_is_scored_by_the_other_classes(width):
    x, labels = blobs(24, width)
    labels[0] = 3
    scores = solve(x, labels).held_out[0]
    expected = -centred(distances(x[1:], labels[1:], x[:1])[0])
    assert scores.argmin() == 3
    assert F.cosine_similarity(scores[:3], expected, dim=0) > 0.95


@pytest.mark.parametrize("multilabel", [False, True])
def test_projection_loses_nothing_where_the_sample_spans_the_descriptors(monkeypatch, multilabel, device):
    x, labels = blobs(60, 5)
    x, labels = x @ torch.randn(5, 30).double(), F.one_hot(labels).double() if multilabel else labels
    exact = solve(x, labels)
    monkeypatch.setattr(ridge, "MAX_ROWS", 50)
    monkeypatch.setattr(ridge, "MAX_WIDTH", 20)
    projected = solve(x, labels, device=device)
    for name in ("weight", "held_out"):
        assert 0 < (getattr(projected, name).cpu() - getattr(exact, name)).norm() < 0.02 * getattr(exact, name).norm()


def test_class_differences_outside_the_projection_still_count(monkeypatch, device):
    x, labels = blobs(1600, 200, noise=6)
    exact = solve(x[:600], labels[:600])
    monkeypatch.setattr(ridge, "MAX_ROWS", 50)
    monkeypatch.setattr(ridge, "MAX_WIDTH", 10)
    monkeypatch.setattr(scaled, "BLOCK_VALUES", 2**20)
    twice = torch.arange(600).repeat(2)
    projected = solve(x[twice], labels[twice], twice, device)
    best, got = (
        float(((x[600:] @ head.weight.cpu().T + head.bias.cpu()).argmax(1) == labels[600:]).double().mean())
        for head in (exact, projected)
    )
    assert got > best - 0.02 > 0.75
    # The images that span the projection have nothing outside it, so their held-out scores are poorer.
    assert got - 0.06 < (projected.held_out.cpu().argmax(1) == labels[twice]).double().mean() < got + 0.02


def test_scores_that_would_not_fit_in_memory_are_kept_for_a_sample(monkeypatch):
    x, labels = blobs(60, 5)
    targets = F.one_hot(labels).double()
    whole = solve(x, targets)
    monkeypatch.setattr(held_out, "_SCORED_VALUES", 30)
    part = solve(x, targets)
    assert len(part.rows) == 10
    torch.testing.assert_close(part.held_out, whole.held_out[part.rows])
