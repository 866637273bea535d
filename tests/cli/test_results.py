"""A run's results are those of its own model, split and seed, and it says what is needed to judge them."""

import csv
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from scipy.stats import binomtest

from ssnet_torch import load
from ssnet_torch.cli import main
from ssnet_torch.training.scoring import describe_missed_classes
from tests.cli.test_runs import GAP, scores_in
from tests.photos import BACKBONE, write_classes

FIT = ["fit", "--data.root", "photos", *GAP]
TUNE = [*FIT, "--model.finetune", "true", "--trainer.precision", 32, "--data.batch_size", 4]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    write_classes(Path("photos"), [6, 6, 6])


def review_of(run):
    return list(csv.DictReader(Path(run, "review.csv").read_text().splitlines()))


def test_one_seed_governs_the_run(capsys):
    assert main([*FIT, "--data.train_per_class", 3, "--seed_everything", 1, "--out", "1"]) == 0
    assert main(["fit", "--config", "1/config.yaml", "--seed_everything", 2, "--out", "2"]) == 0
    assert main(["fit", "--config", "2/config.yaml", "--data.seed", 1, "--out", "3"]) == 0
    first, second, third = ({row["path"].split("photos")[-1] for row in review_of(run)} for run in "123")
    assert first == third != second


def test_a_run_is_found_from_its_config_s_place(monkeypatch):
    assert main([*TUNE, "--data.val_fraction", 0.34, "--trainer.max_epochs", 1]) == 0
    good = Path("runs/photos").rename("runs/good").resolve()
    assert main([*FIT, "--seed_everything", 5]) == 0
    other = {path: path.read_bytes() for path in Path("runs/photos").resolve().iterdir()}
    monkeypatch.chdir("photos/down")
    assert main(["test", "--config", good / "config.yaml"]) == 0
    assert scores_in(good / "test_metrics.json")["test_loss"] == pytest.approx(
        scores_in(good / "metrics.json")["val_loss"], abs=1e-5
    )
    assert main(["fit", "--ckpt_path", good / "last.ckpt", "--trainer.max_epochs", 2]) == 0
    assert torch.load(good / "last.ckpt")["global_step"] == 6
    assert {path: path.read_bytes() for path in next(iter(other)).parent.iterdir()} == other


def test_a_run_keeps_its_split_when_the_data_grows_or_moves(capsys):
    assert main([*FIT, "--data.train_per_class", 3, "--out", "run"]) == 0
    write_classes(Path("photos"), [3, 3, 3], first=97)
    for name in Path("photos").glob("*/9?.png"):
        name.rename(name.with_name(f"0{name.name}"))
    for path in list(Path("photos").glob("*/?.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    shutil.copytree("photos", "moved")
    for more in ([], ["--data.root", "moved"]):
        assert main(["test", "--config", "run/config.yaml", *more]) == 0
        again, fitted = scores_in("run/test_metrics.json"), scores_in("run/metrics.json")
        assert (again["test_images"], again["test_overlap"]) == (9, 0)
        assert again["test_loss"] == pytest.approx(fitted["test_loss"], abs=1e-5)
    capsys.readouterr()
    assert main(["test", "--ckpt_path", "run/best.ckpt", "--data.root", "moved"]) == 0
    assert "18 of these images are also training images" in capsys.readouterr().out


def test_test_images_that_were_trained_on_are_counted_beside_the_score(capsys):
    shutil.copytree("photos", "split/train")
    write_classes(Path("split/test"), [2, 2, 2], first=5)
    assert main([*FIT, "--data.root", "split", "--out", "run"]) == 0
    assert re.search(r"Test on 6 images: .*\n  3 of these images are also training", capsys.readouterr().out)
    assert scores_in("run/metrics.json")["test_overlap"] == 3


class Signal(pl.Callback):
    step = None

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == Signal.step:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_sigterm_leaves_a_run_that_resumes_as_if_it_had_never_stopped(step, capsys, monkeypatch):
    options = [*TUNE, "--data.val_fraction", 0.34, "--trainer.max_epochs", 2, "--model.freeze_norm", "true"]
    options += ["--trainer.callbacks", f"{__name__}.Signal"]
    assert main([*options, "--out", "whole"]) == 0
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(Signal, "step", step)
    with pytest.raises(SystemExit) as stop:
        main([*options, "--out", "stopped"])
    assert stop.value.code == 143 and signal.getsignal(signal.SIGTERM) == handler
    assert torch.load("stopped/last.ckpt")["global_step"] == step + 1
    assert main(capsys.readouterr().err.split("Resume with: ssnet")[1].split()) == 0
    torch.testing.assert_close(*(load(f"{run}/last.ckpt").state_dict() for run in ("stopped", "whole")), atol=0, rtol=0)


@pytest.mark.parametrize(
    "averaging",
    [
        {"class_path": "StochasticWeightAveraging", "init_args": {"swa_lrs": 1e-5, "swa_epoch_start": 1}},
        {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.7}},
    ],
)
def test_under_weight_averaging_the_saved_model_is_the_one_that_was_scored(averaging, capsys):
    options = ["--data.train_per_class", 3, "--data.val_per_class", 1, "--trainer.max_epochs", 2, "--out", "run"]
    options += ["--model.freeze_norm", "true", "--model.backbone_lr", 1e-6, "--trainer.num_sanity_val_steps", 0]
    assert main([*TUNE, *options, "--trainer.callbacks", json.dumps(averaging)]) == 0
    assert "Cross-validation" not in capsys.readouterr().out
    scores = scores_in("run/metrics.json")
    logged = [
        float(row["val_loss"])
        for row in csv.DictReader(next(Path("run").rglob("metrics.csv")).open())
        if row["val_loss"]
    ]
    assert scores["val_loss"] == pytest.approx(min(logged), abs=1e-6) and scores["test_accuracy"] == 1
    assert main(["test", "--config", "run/config.yaml"]) == 0
    assert scores_in("run/test_metrics.json")["test_loss"] == pytest.approx(scores["test_loss"], abs=1e-5)


def test_a_fine_tuned_model_measures_novelty_against_its_validation_images():
    options = ["--trainer.max_epochs", 1, "--trainer.num_sanity_val_steps", 0, "--model.freeze_norm", "true"]
    write_classes(Path("split/val"), [5, 5, 1], first=20)
    Path("photos").rename("split/train")
    assert main([*TUNE, "--data.root", "split", *options, "--model.backbone_lr", 1e-6, "--out", "run"]) == 0
    assert main(["predict", "run/best.ckpt", "split/val"]) == 0
    novelty = [float(row["novelty"]) for row in csv.DictReader(Path("predictions.csv").read_text().splitlines())]
    # Each is a rank among these very images.
    assert sum(novelty) / 11 == pytest.approx(0.5, abs=0.1) and min(novelty) < 0.3 and max(novelty) > 0.7


def test_ruined_weights_are_not_saved_as_a_model(capsys):
    sgd = ["--optimizer", "SGD", "--optimizer.lr", 1e30, "--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 1]
    assert main([*TUNE, *sgd, "--trainer.max_epochs", 1, "--out", "run"]) == 1
    assert "lower the learning rates" in capsys.readouterr().err and not list(Path("run").glob("*.ckpt"))


def test_a_run_does_not_replace_the_user_s_own_config(capsys):
    Path("config.yaml").write_text(mine := "data: {root: photos}  # My notes")
    assert main(["fit", "--config", "config.yaml", *GAP, "--out", "."]) == 1
    assert "would overwrite" in capsys.readouterr().err and Path("config.yaml").read_text() == mine


def test_a_config_with_a_relative_root_and_repeated_seeds_still_serves(monkeypatch):
    assert main([*FIT, "--data.train_per_class", 3]) == 0
    config = yaml.safe_load((path := Path("runs/photos/config.yaml")).read_text())
    config["data"] |= {"root": "photos", "seed": 0}
    config["model"] |= {"seed": 0}
    path.write_text(yaml.safe_dump(config))
    monkeypatch.chdir("runs")
    assert main(["test", "--config", "photos/config.yaml"]) == 0
    assert main(["fit", "--config", "photos/config.yaml", "--seed_everything", 1, "--out", "again"]) == 0
    first, second = ({row["path"].split("photos")[-1] for row in review_of(run)} for run in ("photos", "again"))
    assert first != second


@pytest.mark.parametrize("native", [False, True])
def test_fine_tuning_uses_bfloat16_only_where_the_hardware_has_it(native, monkeypatch):
    monkeypatch.setattr("ssnet_torch.cli.lightning.has_bfloat16", lambda _: native)
    config = Path(__file__).parents[2] / "lightning_configs" / "finetune_gap.yaml"
    watch = ["--trainer.callbacks", f"{__name__}.Precision", "--trainer.max_epochs", 1]
    assert main([*FIT, "--config", config, *watch]) == 0
    assert Precision.used == {"fit": "bf16-mixed" if native else "32-true", "validate": "32-true"}


class Precision(pl.Callback):
    def setup(self, trainer, _, stage):
        Precision.used = ({} if stage == "fit" else Precision.used) | {stage: trainer.precision}


def test_a_config_s_settings_are_plain_data(capsys):
    Path("planted.py").write_text("class Pool: ...")
    settings = {"pool_settings": {"x": {"class_path": "planted.Pool"}}, "pool": {"class_path": "planted.Pool"}}
    Path("shared.yaml").write_text(yaml.safe_dump({"model": {"recipe": "drop_in", "settings": settings}}))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        assert main(["fit", "--config", "shared.yaml", "--data.root", "photos", *GAP[2:6]]) == 1
    assert "planted" not in sys.modules and len(capsys.readouterr().err) < 400


def test_the_controls_can_be_set_in_a_config():
    model = {
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 1e-5, "momentum": 0.5}},
        "scheduler": {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}},
        "class_weights": "balanced",
    }
    data = {"mixup": 0.2, "transform": {"class_path": "torchvision.transforms.v2.RandAugment"}}
    Path("mine.yaml").write_text(yaml.safe_dump({"model": model, "data": data}))
    assert main([*TUNE, "--config", "mine.yaml", "--trainer.max_epochs", 1, "--out", "run"]) == 0
    assert main(["fit", "--ckpt_path", "run/last.ckpt", "--trainer.max_epochs", 2]) == 0
    head = torch.load("run/last.ckpt")["optimizer_states"][0]["param_groups"][-1]
    assert (head["lr"], head["momentum"]) == (pytest.approx(2.5e-6), 0.5)


def test_the_review_leads_with_a_wrong_label_and_names_copies(capsys):
    Path("photos/down/0.png").rename("photos/across/=wrong.png")
    shutil.copy("photos/slanted/1.png", "photos/slanted/copy.png")
    assert main([*FIT, "--out", "run"]) == 0
    rows = review_of("run")
    assert list(rows[0]) == ["path", "label", "predicted", "score", "duplicate_of"] and len(rows) == 19
    assert [Path(rows[0]["path"]).name, rows[0]["label"], rows[0]["predicted"]] == ["=wrong.png", "across", "down"]
    copies = [(Path(row["path"]), Path(row["duplicate_of"])) for row in rows if row["duplicate_of"]]
    assert copies == [(Path("photos/slanted/copy.png"), Path("photos/slanted/1.png"))]
    doubtful = int(re.search(r"deserve a look \((\d+) doubtful label\(s\), 1 duplicate", capsys.readouterr().out)[1])
    assert 1 <= doubtful <= sum(row["label"] != row["predicted"] for row in rows) and Path("run/review.png").exists()


def test_the_summary_names_the_model_and_gives_an_interval(capsys):
    assert main([*FIT, "--trainer.accelerator", "cpu", "--out", "run"]) == 0
    out, right = capsys.readouterr().out, round(18 * scores_in("run/metrics.json")["cv_accuracy"])
    low, high = binomtest(right, 18).proportion_ci(method="wilson")
    assert f"Recipe gap, backbone {BACKBONE}, device cpu" in out and f"interval {low:.1%} to {high:.1%}" in out


def test_the_probe_is_scored_beside_the_default_on_the_same_folds(capsys):
    Path("photos/down/0.png").rename("photos/across/wrong.png")
    common = ["fit", "--data.root", "photos", *GAP[2:]]
    assert main([*common, "--model.settings.reduce_to", 4, "--out", "default"]) == 0
    assert "Recipe salient" in (out := capsys.readouterr().out) and "A linear probe" in out
    assert main([*common, "--model.recipe", "probe", "--out", "probe"]) == 0
    assert "A linear probe" not in capsys.readouterr().out
    assert scores_in("default/metrics.json")["probe_loss"] == pytest.approx(
        scores_in("probe/metrics.json")["cv_loss"], rel=1e-2
    )


def test_classes_that_are_never_recognised_are_named():
    logits, classes = torch.tensor([[1.0, -1, -2], [1, -1, -2], [-1, -2, 1]]), ["common", "rare", "other"]
    for labels in (torch.arange(3), torch.eye(3)):
        assert "1 class(es): rare." in describe_missed_classes(logits, labels, classes)[0]
    assert describe_missed_classes(logits, torch.tensor([0, 0, 2]), classes) == []


def test_help_leads_with_the_main_options(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    first = re.findall(r"^  (--[\w.]+)", capsys.readouterr().out, flags=re.MULTILINE)[:3]
    assert first == ["--data.root", "--out", "--data.val_fraction"]
