import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.heads.novelty import Novelty
from ssnet_torch.models.heads.solve import solve_head
from ssnet_torch.models.heads.spool import Spool
from tests.models.heads.blobs import blobs


def fitted(x, labels, classes, solver="ridge", device="cpu"):
    head = LinearHead(x.shape[1], classes, solver).to(device)
    solved = solve_head(head, x, labels)
    return head, solved, Novelty().to(device).fit(x, labels, solved)


@pytest.mark.parametrize(
    ("classes", "solver", "multilabel"),
    [(2, "ridge", False), (6, "ridge", False), (6, "svm", False), (6, "ridge", True)],
)
def test_strangers_rank_first_and_known_images_spread_evenly(classes, solver, multilabel, device):
    x, labels = blobs(3600, 80, noise=1.2, classes=12)
    x, known = x.float(), labels < classes
    train = known & (torch.arange(3600) < 2400 // classes)
    targets = F.one_hot(labels[train]).float() if multilabel else labels[train]
    head, _, novelty = fitted(x[train], targets, classes, solver, device)
    new = x[1200:].to(device)
    scores, known = novelty(new, head(new)).detach().cpu(), known[1200:]
    assert roc_auc_score(~known, scores) > 0.95
    # An SVM's held-out scores come from three quarters of the images, so it flags fewer.
    assert (0.015 if solver == "ridge" else 0) < (scores[known] > 0.95).float().mean() < 0.085
    assert float(scores[known].median()) == pytest.approx(0.5, abs=0.12)


def test_a_stored_novelty_serves_rescaled_descriptors(tmp_path):
    x, labels = blobs(30, 6)
    x, factors = x.float(), torch.tensor([3.0, 0, 1, 1, 0, 0.5])
    head, solved, _ = fitted(x, labels, 3)
    given = (x * factors)[:, factors > 0]
    with (tmp_path / "rows").open("w+b") as file:
        spool, loaded = Spool(file, 6, exact=29), Novelty()
        spool.append(x)
        loaded.load_state_dict(Novelty().fit(spool.finish(), labels, solved, factors).state_dict())
    expected = Novelty().fit(given, labels, solved)(given, head(x))
    torch.testing.assert_close(loaded(given, head(x)), expected, atol=0.01, rtol=0)


def test_one_image_a_class_leaves_it_unfitted():
    x, labels = blobs(6, 5, classes=6)
    head, _, novelty = fitted(x.float(), labels, 6)
    assert not novelty.is_fitted
    with pytest.raises(RuntimeError, match="not fitted"):
        novelty(x, head(x))
