"""What can go wrong around a run: its folder, its options, and the files that it is given."""

import csv
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from ssnet_torch import create_model, load, save
from ssnet_torch.cli import main
from ssnet_torch.training import classification_metrics
from tests.photos import BACKBONE, CLASSES, write_classes

GAP = ["--model.recipe", "gap", "--model.backbone", BACKBONE, "--model.pretrained", "false", "--trainer.devices", "1"]
GAP += ["--model.settings.scales", "[48]"]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), [4, 4, 4])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root, out = write_classes(tmp_path_factory.mktemp("photos"), [4, 4, 4]), tmp_path_factory.mktemp("run")
    assert main(["fit", "--data.root", root, "--out", out, "--data.val_fraction", 0.25, *GAP]) == 0
    return out


def scores_in(path):
    return json.loads(Path(path).read_text())


def test_a_run_s_own_split_is_not_applied_to_other_data(run, capsys):
    other = write_classes(Path("other"), [4, 4, 4], first=50)
    assert main(["test", "--config", run / "config.yaml"]) == 0
    assert scores_in(run / "test_metrics.json")["test_images"] == 3
    assert main(["test", "--config", run / "config.yaml", "--data.root", other]) == 0
    assert scores_in(run / "test_metrics.json")["test_images"] == 12
    assert main(["test", "--config", run / "config.yaml", "--data.val_fraction", 0]) == 0
    assert "9 of these images are also training images" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        "fit --data.root nowhere --out file",
        "demo --no-pretrained --out file",
        "test --ckpt_path CKPT --data.root nowhere --out file",
        "predict CKPT nowhere --out file/labels.csv",
        "extract CKPT nowhere --out photos",
        "explain CKPT nowhere --out file/why.png",
        "predict CKPT nowhere --out pipe",
    ],
)
def test_a_place_that_cannot_be_written_is_found_first(run, command, capsys):
    Path("file").write_text("mine")
    os.mkfifo("pipe")
    assert main([run / "best.ckpt" if word == "CKPT" else word for word in command.split()]) == 1
    assert "Cannot write" in capsys.readouterr().err
    assert Path("file").read_text() == "mine" and Path("pipe").is_fifo()


def test_results_replace_neither_an_image_nor_a_link(run, capsys):
    assert main(["predict", run / "best.ckpt", "photos", "--out", "photos/down/0.png"]) == 1
    assert "would overwrite" in capsys.readouterr().err
    os.link("photos/down/0.png", "twin.png")
    assert main(["explain", run / "best.ckpt", "photos/down/0.png", "--out", "twin.png"]) == 1
    assert "would overwrite" in capsys.readouterr().err
    Path("latest.csv").symlink_to("labels.csv")
    assert main(["predict", run / "best.ckpt", "photos", "--out", "latest.csv"]) == 0
    assert Path("latest.csv").is_symlink() and len(Path("labels.csv").read_text().splitlines()) == 13


def test_a_folder_is_refused_while_a_run_writes_to_it_and_tidied_after_a_kill(capsys):
    Path("run").mkdir()
    Path("run/.0123.partial.ckpt").write_bytes(b"half")
    with FileLock("run/.lock"):
        assert main(["fit", "--data.root", "photos", "--out", "run", *GAP]) == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert [path.name for path in Path("run").glob("*.ckpt")] == [".0123.partial.ckpt"]
    assert main(["fit", "--data.root", "photos", "--out", "run", *GAP]) == 0
    assert sorted(path.name for path in Path("run").glob("*.ckpt")) == ["best.ckpt"]


def test_a_run_that_wrote_nothing_leaves_its_name_to_the_next(capsys):
    words = ["fit", "--data.root", "photos", "--model.recipe", "bow", "--trainer.devices", 1]
    Path("mine").mkdir()
    for out in ([], ["--out", "mine"]):
        assert main([*words, "--model.settings.num_codewords", 5000, *out]) == 1
        assert "Cannot learn 5000 codewords" in capsys.readouterr().err
    assert Path("mine").is_dir()
    assert main([*words, "--model.settings.num_codewords", 8]) == 0
    assert list(Path("runs").glob("*/best.ckpt")) == [Path("runs/photos/best.ckpt")]


@pytest.mark.parametrize(
    ("command", "warnings"),
    [
        ("fit --data.root photos --model.recipe bow --model.settings.num_codewords 8 --model.backbone resnet18", 1),
        ("choose photos --recipe bow --try num_codewords=[4,8] --backbone resnet18", 1),
        ("index photos --out index --recipe bow --set num_codewords=8 --backbone resnet18", 1),
        ("index photos --out index --recipe bow --set num_codewords=8", 0),
        (f"evaluate photos --recipes bow,gap --folds 2 --set num_codewords=8 --no-pretrained --backbone {BACKBONE}", 0),
    ],
)
def test_an_unused_backbone_gets_a_warning_unless_it_is_shared(command, warnings, caplog):
    assert main(command.split() + ["--trainer.devices=1"] * command.startswith("fit")) == 0
    assert caplog.text.count("bow uses no backbone") == warnings


def test_a_model_under_the_home_folder_is_not_replaced(run, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(run.parent))
    assert main(["fit", "--data.root", "photos", f"--out=~/{run.name}", *GAP]) == 1
    assert "already holds a trained model" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["max_steps=1", "limit_val_batches=0", "fast_dev_run=true"])
def test_short_runs_name_a_model_only_if_there_is_one(option, capsys):
    data = ["--data.root", "photos", "--data.val_fraction", 0.25, "--data.batch_size", 3]
    short = ["--model.finetune", "true", "--trainer.max_epochs", 1, f"--trainer.{option}"]
    assert main(["fit", *data, *short, *GAP]) == 0
    named = "The model is" in capsys.readouterr().out
    assert named == Path("runs/photos/best.ckpt").exists() == (option != "fast_dev_run=true")


@pytest.mark.parametrize(("finetune", "hint"), [("false", "--model.finetune true"), ("true", "--data.val_fraction")])
def test_epochs_that_are_not_run_or_not_scored_get_a_hint(finetune, hint, capsys):
    assert main(["fit", "--data.root", "photos", "--trainer.max_epochs", 2, "--model.finetune", finetune, *GAP]) == 0
    assert hint in capsys.readouterr().out


def test_a_run_from_inside_the_data_does_not_become_a_class(monkeypatch, caplog):
    monkeypatch.chdir("photos")
    assert main(["fit", "--data.root", ".", *GAP]) == 0
    assert "inside the data" not in caplog.text
    assert main(["fit", "--data.root", ".", "--out", "second", *GAP]) == 0
    assert "inside the data" in caplog.text
    assert load(".runs/photos/best.ckpt").classes == load("second/best.ckpt").classes == CLASSES


def test_fine_tuning_that_does_harm_leaves_the_solved_model_even_after_resuming(capsys):
    options = ["--data.root", "photos", "--data.val_fraction", 0.25, "--trainer.precision", 32, *GAP]
    assert main(["fit", *options, "--out", "frozen"]) == 0
    ruinous = ["--model.finetune", "true", "--model.backbone_lr", 0.1, "--out", "tuned"]
    for more in (["--trainer.max_epochs", 1], ["--trainer.max_epochs", 2, "--ckpt_path", "tuned/last.ckpt"]):
        assert main(["fit", *options, *ruinous, *more]) == 0
        assert "did not lower the validation loss" in capsys.readouterr().out
        torch.testing.assert_close(load("tuned/best.ckpt").state_dict(), load("frozen/best.ckpt").state_dict())
    assert not torch.equal(*(next(load(f"tuned/{name}.ckpt").parameters()) for name in ("best", "last")))


def test_weights_that_end_between_validations_compete(monkeypatch):
    def falling(logits, labels):
        return classification_metrics(logits, labels) | {"loss": next(losses)}

    losses = itertools.count(9.0, -1)
    monkeypatch.setattr("ssnet_torch.training.module.classification_metrics", falling)
    data = ["--data.root", "photos", "--data.val_fraction", 0.25, "--data.batch_size", 3]
    assert main(["fit", *data, "--model.finetune", "true", "--trainer.max_steps", 2, *GAP]) == 0
    assert torch.load("runs/photos/best.ckpt")["global_step"] == 2


def test_mistakes_get_a_short_message(run, capsys):
    save(create_model("gap", BACKBONE, pretrained=False), "headless.ckpt")
    missing = "mps" if torch.cuda.is_available() else "cuda"
    for command, cause in [
        (["fit", "--config", run / "config.yaml", "--ckpt_path", run / "best.ckpt"], "last.ckpt"),
        (["fit", "--data.root", "photos", *GAP, "--trainer.accelerator", "cpu", "--trainer.devices", 0], "devices"),
        (["fit", "--data.root", "photos", *GAP, "--data.test_per_class", 2], "train_per_class"),
        (["fit", "--data.root", "photos", *GAP, "--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["predict", run / "best.ckpt", "photos", "--accelerator", missing], "Cannot use the device"),
        (["predict", run / "best.ckpt", "photos", "--accelerator", missing, "--devices", 2], "not available"),
        (["test", "--ckpt_path", "headless.ckpt", "--data.root", "photos"], "no classes"),
        (["evaluate", "photos", "--device", "gpu"], "Cannot use the device 'gpu'"),
    ]:
        assert main(command) == 1
        message = capsys.readouterr().err
        assert cause in message and len(message) < 400


def test_a_resumed_run_replaces_a_best_model_that_was_removed():
    options = ["--data.root", "photos", "--data.val_fraction", 0.25, "--out", "run", "--model.finetune", "true", *GAP]
    options += ["--model.backbone_lr", 0.1]
    assert main(["fit", *options, "--trainer.max_epochs", 1]) == 0
    Path("run/best.ckpt").unlink()
    assert main(["fit", *options, "--trainer.max_epochs", 2, "--ckpt_path", "run/last.ckpt"]) == 0
    assert torch.load("run/best.ckpt")["global_step"] > 0


def test_a_cluttered_folder_gives_the_clean_one_s_model_at_any_batch_size():
    messy = shutil.copytree(Path("photos"), Path("mes photos d'été"))
    for name in ("down/._0.png", ".DS_Store", "__MACOSX/down/0.png", ".ipynb_checkpoints/0.png", "across/Thumbs.db"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_bytes(b"clutter")
    (messy / "down/3.png").rename(messy / "down/3.PNG")
    ssnet = [*GAP, "--model.recipe", "ssnet", "--model.settings.reduce_to", 4, "--model.cache", "false"]
    assert main(["fit", "--data.root", "photos", "--out", "clean", *ssnet]) == 0
    loading = ["--data.batch_size", 5, "--data.num_workers", 2]
    assert main(["fit", "--data.root", messy, "--out", "messy", *ssnet, *loading]) == 0
    clean, cluttered = load("clean/best.ckpt"), load("messy/best.ckpt")
    assert cluttered.classes == CLASSES
    torch.testing.assert_close(cluttered.state_dict(), clean.state_dict(), atol=2e-3, rtol=1e-2)


def test_images_of_extreme_sizes_are_labelled(run):
    Path("odd").mkdir()
    for size in [(1, 1), (10_000, 50), (8000, 6000)]:
        Image.new("L", size, 90).save(f"odd/{size[0]}.jpg")
    assert main(["predict", run / "best.ckpt", "odd"]) == 0
    scores = [float(row["score"]) for row in csv.DictReader(Path("predictions.csv").read_text().splitlines())]
    np.testing.assert_allclose(scores, [scores[0]] * 3, atol=1e-3, equal_nan=False)
