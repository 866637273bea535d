import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeCV
from sklearn.svm import SVC

from ssnet_torch import fit
from ssnet_torch.models.heads import centred, ridge, svm
from ssnet_torch.models.heads import solve as heads
from ssnet_torch.models.heads.calibration import calibrate
from ssnet_torch.models.heads.layers import KernelHead, LinearHead
from ssnet_torch.models.heads.solve import solve_head
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.nn import IntersectionKernel


def blobs(n, width, noise=1.5):
    labels = torch.arange(n) % 3
    centres = torch.randn(3, width, generator=torch.Generator().manual_seed(1)).double()
    return 5 + centres[labels] + noise * torch.randn(n, width).double(), labels


@pytest.mark.parametrize(("n", "width"), [(30, 70), (70, 6)])
def test_ridge_and_its_leave_one_out_scores_match_scikit_learn(n, width, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.7])
    monkeypatch.setattr(centred, "_BLOCK_VALUES", 200)
    monkeypatch.setattr(centred, "_PANEL", 4)
    x, labels = blobs(n, width)
    targets = F.one_hot(labels).double()
    penalty = 0.7 * float(x.var(0, correction=0).sum())
    expected = RidgeCV([penalty]).fit(x, targets)
    solution = ridge.solve_ridge(x, targets, multilabel=False)
    np.testing.assert_allclose(solution.weight, expected.coef_, atol=1e-8)
    np.testing.assert_allclose(solution.bias, expected.intercept_, atol=1e-7)
    without_first = RidgeCV([penalty]).fit(x[1:], targets[1:]).predict(x[:1])
    np.testing.assert_allclose(solution.held_out[:1], without_first, atol=1e-7)


@pytest.mark.parametrize("width", [10, 40, 90])
def test_past_the_direct_limit_ridge_is_solved_on_all_the_images(monkeypatch, width):
    for name, value in {"_PENALTIES": [1.0], "DIRECT_LIMIT": 20, "_SCORED_VALUES": 200, "_TOLERANCE": 1e-10}.items():
        monkeypatch.setattr(ridge, name, value)
    x, labels = blobs(60, width)
    targets = F.one_hot(labels).double()
    solution = ridge.solve_ridge(x, targets, multilabel=False)
    assert len(solution.rows) == 20
    # Narrow descriptors are solved directly, and the others take their penalty and scores from the subset.
    seen = torch.arange(60) if width == 10 else solution.rows
    expected = RidgeCV([float(x[seen].var(0, correction=0).sum())])
    np.testing.assert_allclose(solution.weight, expected.fit(x, targets).coef_, atol=1e-4)
    np.testing.assert_allclose(solution.bias, expected.intercept_, atol=1e-3)
    last = solution.rows[-1]
    expected.fit(x[seen[seen != last]], targets[seen[seen != last]])
    np.testing.assert_allclose(solution.held_out[-1], expected.predict(x[last, None])[0], atol=1e-7)


@pytest.mark.parametrize("rank", [300, 5])
def test_a_few_passes_come_close_to_the_least_objective(monkeypatch, device, rank):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.1])
    monkeypatch.setattr(ridge, "DIRECT_LIMIT", 100)
    x, labels = blobs(1000, rank, noise=8)
    x = (x / torch.arange(1, rank + 1) ** 0.7) @ torch.randn(rank, 300).double()
    targets, passes, blocks = F.one_hot(labels, 4).double(), [], centred.Centred.blocks
    monkeypatch.setattr(centred.Centred, "blocks", lambda x, **how: passes.append(x.shape[0]) or blocks(x, **how))
    solution = ridge.solve_ridge(x.float(), targets.float().to(device), multilabel=False)
    penalty = 0.1 * float(x[solution.rows].var(0, correction=0).sum())
    best = RidgeCV([penalty]).fit(x, targets)

    def objective(weight, bias):
        return (x @ weight.T + bias - targets).square().sum() + penalty * weight.square().sum()

    least = objective(torch.tensor(best.coef_), torch.tensor(best.intercept_))
    assert objective(solution.weight.cpu().double(), solution.bias.cpu().double()) < 1.003 * least
    assert passes.count(1000) <= 16


def test_a_spool_gives_back_its_first_rows_exactly_and_rounds_the_rest(tmp_path):
    x = torch.randn(11, 3) * torch.tensor([1e-12, 1, 1e12])
    with (tmp_path / "rows").open("w+b") as file:
        spool = Spool(file, 3, exact=5)
        spool.append(x[:3])
        assert torch.equal(spool.finish(), x[:3])
        for rows in x[3:].split(4):
            spool.append(rows)
        back = torch.cat(list(spool.finish().split(2)))
    assert torch.equal(back, torch.cat([x[:5], x[5:].bfloat16()]))
    assert (tmp_path / "rows").stat().st_size == 3 * (5 * 4 + 6 * 2)


@pytest.mark.parametrize("width", [10, 60])
def test_rounded_descriptors_give_nearly_the_same_head(monkeypatch, device, width):
    monkeypatch.setattr(ridge, "DIRECT_LIMIT", 50)
    monkeypatch.setattr(ridge, "_PENALTIES", [1.0])
    x, labels = blobs(300, width, noise=3)
    batches = list(zip(x.float().split(32), labels.split(32), strict=True))
    exact = fit(LinearHead(width, 3).to(device), batches)
    monkeypatch.setattr(heads, "DIRECT_LIMIT", 50)
    monkeypatch.setattr(heads, "_EXACT_VALUES", 0)
    rounded = fit(LinearHead(width, 3).to(device), batches)
    assert 0 < (rounded.weight - exact.weight).norm() < 0.02 * exact.weight.norm()
    batches[-1][0][-1, 0] = torch.inf
    with pytest.raises(ValueError, match="NaN or inf"):
        fit(rounded, batches)


def test_kernel_head_ranks_classes_as_one_against_rest_machines_do(monkeypatch):
    monkeypatch.setattr(svm, "_COSTS", [3.0])
    x, labels = blobs(45, 8)
    x = x.abs()
    gram = torch.minimum(x[:, None], x).sum(2).numpy()
    cost = 3 / (gram.diagonal().mean() - gram.mean())
    machines = [SVC(C=cost, kernel="precomputed").fit(gram, labels == k) for k in range(3)]
    expected = np.stack([machine.decision_function(gram) for machine in machines], 1)
    head = KernelHead(IntersectionKernel(), 8, 3).double()
    solve_head(head, x, labels)
    logits = head(x).detach().numpy()
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=2e-3)


@pytest.mark.parametrize("solver", ["ridge", "svm"])
@pytest.mark.parametrize("multilabel", [False, True])
def test_solved_heads_give_sound_probabilities_on_new_data(solver, multilabel):
    x, labels = blobs(2400, 6, noise=2.0)
    head = LinearHead(6, 3, solver).double()
    solve_head(head, x[:400], F.one_hot(labels[:400]).float() if multilabel else labels[:400])
    logits = head(x[400:]).detach()
    confidence = (logits.sigmoid() if multilabel else logits.softmax(1)).amax(1).mean()
    accuracy = (logits.argmax(1) == labels[400:]).double().mean()
    assert accuracy > 0.55
    assert abs(confidence - accuracy) < 0.06


def test_calibration_recovers_a_known_temperature():
    logits = 2 * torch.randn(5000, 4)
    targets = F.one_hot(torch.distributions.Categorical(logits=logits).sample())
    assert calibrate(logits / 7, targets, multilabel=False)[0] == pytest.approx(7, rel=0.06)


@pytest.mark.parametrize("solver", ["ridge", "svm"])
def test_identical_descriptors_give_finite_logits(solver):
    head = LinearHead(4, 2, solver)
    solve_head(head, torch.ones(4, 4), torch.tensor([0, 0, 1, 1]))
    torch.testing.assert_close(head(torch.ones(1, 4)).softmax(1), torch.full((1, 2), 0.5), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 0, 0], "at least two classes"), ([0, 1, 2], "from 0 to 1"), ([[0.0, 1, 1]] * 3, "3 columns")],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        solve_head(LinearHead(4, 2), torch.randn(3, 4), torch.tensor(labels))


def test_too_large_a_gram_matrix_is_refused_with_the_cure():
    with pytest.raises(ValueError, match="head='ridge'"):
        solve_head(LinearHead(1, 2, "svm"), torch.zeros(40_000, 1), torch.arange(40_000) % 2)
