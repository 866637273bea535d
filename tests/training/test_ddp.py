"""Two real processes over gloo."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ssnet_torch import load
from ssnet_torch.data import list_images, open_data, read_image
from ssnet_torch.training import classification_metrics, outputs_for
from tests.photos import CLASSES, write_splits
from tests.training.two_ranks import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root, out = write_splits(tmp_path_factory.mktemp("photos")), tmp_path_factory.mktemp("out")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSNET_CACHE", str(out / "cache"))
        command = [*launch, "-m", "tests.training.two_ranks", root, out]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return root, out, [torch.load(out / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", ["frozen", "whole", "controls", "uneven", "one_empty"])
def test_weights_and_codebooks_are_bit_equal_across_ranks(run, name):
    first, second = (results[name]["state"] for results in run[2])
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert all(value for key, value in first.items() if key.endswith("fitted"))


def test_the_backbone_did_train_once_unfrozen(run):
    frozen, thawed = (next(load(run[1] / "whole" / f"epoch={n}.ckpt").backbone.parameters()) for n in (0, 1))
    assert torch.equal(frozen, next(load(next((run[1] / "frozen").iterdir())).backbone.parameters()))
    assert not torch.equal(frozen, thawed)


def test_a_resumed_run_equals_an_uninterrupted_one(run):
    torch.testing.assert_close(run[2][0]["resumed"]["state"], run[2][0]["whole"]["state"], atol=0, rtol=0)


def test_two_ranks_fit_the_model_that_one_does(run, tmp_path):
    alone = train(run[0], tmp_path, devices=1, finetune=False)
    assert run[2][0]["frozen"]["scores"] == pytest.approx(alone["scores"], abs=1e-3)
    torch.testing.assert_close(run[2][0]["frozen"]["state"], alone["state"], atol=5e-3, rtol=1e-2)


def test_an_odd_test_set_is_counted_and_predicted_once(run):
    root, out, ranks = run
    model, test, paths = load(out / "whole" / "epoch=2.ckpt"), open_data(root)["test"], list_images([root / "test"])
    with torch.no_grad():
        descriptors = model.describe([read_image(path) for path in paths])
        logits = model.head(descriptors)
    expected = {f"test_{name}": value for name, value in classification_metrics(logits, test.labels).items()}
    for results in ranks:
        assert results["whole"]["scores"] == pytest.approx(expected | {"test_images": 11}, abs=1e-4)

    rows = list(csv.DictReader((out / "predictions.csv").read_text().splitlines()))
    assert [(row["path"], row["label"]) for row in rows] == [
        (str(path), model.classes[k]) for path, k in zip(paths, logits.argmax(1), strict=True)
    ]
    torch.testing.assert_close(torch.load(out / "descriptors.pt")["descriptors"], descriptors, atol=1e-4, rtol=1e-3)


def test_the_controls_leave_the_metrics_exact(run):
    model, test = load(run[1] / "controls" / "epoch=2.ckpt"), open_data(run[0])["test"]
    expected = classification_metrics(outputs_for(model, test), test.labels)
    for results in run[2]:
        assert {name: results["controls"]["scores"][f"test_{name}"] for name in expected} == pytest.approx(
            expected, abs=1e-4
        )


def test_the_images_are_checked_by_one_rank(run):
    assert [results["opened"] for results in run[2]] == [1, 0]


def test_a_signal_to_one_rank_stops_both_with_a_whole_checkpoint(run):
    assert [results["signalled"] for results in run[2]] == [143, 0]
    assert torch.load(run[1] / "signalled" / "last.ckpt")["global_step"] == 1


def test_an_error_on_one_rank_is_raised_on_both(run):
    assert all("(2, 7, 5, 5)" in results["error"] for results in run[2])


def test_the_fit_command_solves_an_svm_on_two_ranks(run):
    scores = json.loads((run[1] / "command" / "metrics.json").read_text())
    assert scores["test_images"] == 11 and scores["test_accuracy"] > 0.8


def test_the_solved_model_competes_on_two_ranks(run):
    assert torch.load(run[1] / "harmed" / "best.ckpt")["global_step"] == 0
    assert json.loads((run[1] / "harmed" / "metrics.json").read_text())["val_images"] == 5


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_notebook_gets_its_model_and_classes_back(tmp_path):
    # A process that has used OpenMP or autograd cannot fork safely, so this takes a fresh one.
    command = [sys.executable, "-m", "tests.training.notebook_ranks", write_splits(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[CLASSES, [0, 1, 2] * 2]] * 2
