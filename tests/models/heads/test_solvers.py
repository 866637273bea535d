import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from ssnet_torch import fit
from ssnet_torch.models.heads import ridge, svm
from ssnet_torch.models.heads import solve as heads
from ssnet_torch.models.heads.calibration import calibrate
from ssnet_torch.models.heads.layers import KernelHead, LinearHead
from ssnet_torch.models.heads.solve import solve_head
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.nn import IntersectionKernel
from tests.models.heads.blobs import blobs


def test_a_spool_gives_back_its_first_rows_exactly_and_rounds_the_rest(tmp_path):
    x = torch.randn(11, 3) * torch.tensor([1e-12, 1, 1e12])
    with (tmp_path / "rows").open("w+b") as file:
        spool = Spool(file, 3, exact=5)
        spool.append(x[:3])
        assert torch.equal(spool.finish(), x[:3])
        for rows in x[3:].split(4):
            spool.append(rows)
        back = torch.cat(list(spool.finish().split(2)))
        assert torch.equal(spool[torch.tensor([9, 0, 5, 4])], back[[9, 0, 5, 4]])
    assert torch.equal(back, torch.cat([x[:5], x[5:].bfloat16()]))
    assert (tmp_path / "rows").stat().st_size == 3 * (5 * 4 + 6 * 2)


@pytest.mark.parametrize("width", [10, 60])
def test_rounded_descriptors_give_nearly_the_same_head(monkeypatch, device, width):
    monkeypatch.setattr(ridge, "MAX_ROWS", 50)
    monkeypatch.setattr(ridge, "MAX_WIDTH", 50)
    x, labels = blobs(150, width, noise=3)
    batches = list(zip(x.float().split(32), labels.split(32), strict=True))
    exact = fit(LinearHead(width, 3).to(device), batches)
    monkeypatch.setattr(heads, "MAX_ROWS", 50)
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
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert calibrate(logits / 7, labels, torch.ones(5000))[0] == pytest.approx(7, rel=0.06)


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


def accuracy(logits, labels):
    return float((logits.argmax(1) == labels).double().mean())


def noise_then_signal(n):
    """Three parts of 20 values: loud noise, a faint part that holds the classes, and a constant."""
    signal, labels = blobs(n, 20)
    return torch.cat([10 * torch.randn(n, 20), 0.01 * signal.float(), torch.ones(n, 20)], dim=1), labels


@pytest.mark.parametrize("solver", ["ridge", "svm"])
@pytest.mark.parametrize("multilabel", [False, True])
def test_the_useful_part_is_found_and_a_constant_one_is_dropped(solver, multilabel, device):
    x, labels = noise_then_signal(1150)
    head, targets = LinearHead(60, 3, solver).to(device), F.one_hot(labels).float() if multilabel else labels
    solved = solve_head(head, x[:150], targets[:150], parts=[20] * 3)
    noise, signal, _ = (x.view(-1, 3, 20).var(0).sum(1) * solved.part_scales**2).tolist()
    assert signal > 2 * noise
    assert solved.part_scales[2] == 0
    assert not head.weight[:, 40:].any()
    assert solved.rows.tolist() == list(range(150))
    held_out = accuracy(head(x[150:].to(device)).cpu(), labels[150:])
    assert held_out > 0.85
    assert accuracy(solved.logits, labels[:150]) == pytest.approx(held_out, abs=0.07)


@pytest.mark.parametrize("anchor", [0, 1])
def test_with_one_image_a_class_only_the_anchor_counts(anchor):
    x, labels = noise_then_signal(3)
    head = LinearHead(60, 3)
    assert solve_head(head, x, labels, parts=[20] * 3, anchor=anchor).part_scales.nonzero().tolist() == [[anchor]]
    assert accuracy(head(x), labels) == 1


def test_choosing_among_many_parts_does_not_lift_random_labels_above_chance():
    labels = torch.arange(60) % 2
    runs = [solve_head(LinearHead(400, 2), torch.randn(60, 400), labels, parts=[10] * 40) for _ in range(8)]
    assert np.mean([accuracy(solved.logits, labels) for solved in runs]) < 0.57


@pytest.mark.parametrize("solver", ["ridge", "svm"])
def test_copies_are_held_out_together(solver):
    x, labels = torch.randn(60, 200).repeat(2, 1), (torch.arange(60) % 4).repeat(2)
    head, groups = LinearHead(200, 4, solver), 7 * torch.arange(60).repeat(2)
    solved = solve_head(head, x, labels, parts=[100, 100], groups=groups)
    assert accuracy(solved.logits, labels) < 0.4
    torch.testing.assert_close(solved.logits[:60], solved.logits[60:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("sizes", [(200, 5, 2), (150, 6, 3)])
def test_rare_classes_are_recalled_as_well_as_by_balanced_logistic_regression(sizes):
    train, recalls, baselines = torch.cat([3 * torch.arange(size) + k for k, size in enumerate(sizes)]), [], []
    for _ in range(6):
        (x, labels), head = blobs(900, 300, noise=3.5), LinearHead(300, 3).double()
        solve_head(head, x[train], labels[train])
        recalls.append((head(x[600:]).argmax(1) == labels[600:]).view(-1, 3).double().mean(0).numpy())
        baseline = LogisticRegression(class_weight="balanced").fit(x[train] - 5, labels[train])
        baselines.append(baseline.score(x[600:] - 5, labels[600:]))
    assert np.mean(recalls) > np.mean(baselines)
    assert np.mean(recalls, axis=0).min() > 0.7


def test_soft_labels_are_single_labels():
    x, labels = blobs(30, 5)
    hard, soft = LinearHead(5, 3).double(), LinearHead(5, 3).double()
    solve_head(hard, x, labels)
    solved = solve_head(soft, x, 0.7 * F.one_hot(labels) + 0.3 * F.one_hot(labels.roll(1)))
    assert torch.equal(solved.labels, labels)
    assert torch.equal(soft.weight, hard.weight)


@pytest.mark.parametrize("solver", ["ridge", "svm"])
def test_a_class_without_images_is_never_predicted(solver):
    x, labels = blobs(30, 20, noise=0.5)
    head = LinearHead(20, 5, solver).double()
    with torch.inference_mode():
        solved = solve_head(head, x.clone(), 2 * labels, parts=[10, 10])
    assert accuracy(head(x), 2 * labels) == accuracy(solved.logits, 2 * labels) == 1
    assert head(blobs(30, 20)[0]).softmax(1)[:, [1, 3]].max() < 1e-6


@pytest.mark.parametrize("solver", ["ridge", "svm"])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [[1.0, 0], [1, 0], [0, 1], [0, 1]]])
@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
def test_groups_that_hold_whole_classes_still_give_a_head(solver, labels, groups):
    x, head = torch.eye(2).repeat_interleave(2, dim=0), LinearHead(2, 2, solver)
    solved = solve_head(head, x, torch.tensor(labels), parts=[1, 1], groups=torch.tensor(groups))
    assert solved.logits.isfinite().all()
    assert head(x).argmax(1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("width", [8, 200])
def test_descriptors_that_are_all_alike_get_no_credit(width):
    labels = torch.arange(12) % 3
    solved = solve_head(LinearHead(width, 3), torch.rand(1, width).repeat(12, 1), labels)
    assert (solved.logits.argmax(1) == labels).float().mean() <= 1 / 3
