import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ssnet_torch import load
from ssnet_torch.cli import main
from ssnet_torch.data import read_image
from tests.photos import BACKBONE, CLASSES, SMALL, write_classes, write_splits

CONFIGS = Path(__file__).parents[2] / "lightning_configs"
MODEL = ["--model.backbone", BACKBONE, "--model.pretrained", "false", "--trainer.devices", "1"]
SMALL_MODEL = [*MODEL, "--model.recipe", "ssnet", "--model.settings", json.dumps(SMALL)]
RANDOM = ["--backbone", BACKBONE, "--no-pretrained", *(f"--set={name}={value}" for name, value in SMALL.items())]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(["fit", "--data.root", root, "--out", out, "--model.cache", "false", *SMALL_MODEL]) == 0
    return out


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_fit_leaves_a_whole_run_that_test_reproduces(run, root):
    written = {path.name for path in run.glob("[!.]*")} - {"review.png"}
    assert written == {"best.ckpt", "config.yaml", "metrics.json", "confusion.png", "review.csv"}
    scores = json.loads((run / "metrics.json").read_text())
    assert (scores["val_images"], scores["test_images"]) == (5, 11)
    assert scores["test_accuracy"] > 0.9
    assert main(["test", "--config", run / "config.yaml"]) == 0
    assert main(["test", "--ckpt_path", run / "best.ckpt", "--data.root", root / "test", "--out", "again"]) == 0
    for path in (run / "test_metrics.json", Path("again/metrics.json")):
        assert json.loads(path.read_text())["test_loss"] == pytest.approx(scores["test_loss"], abs=1e-4)


def test_predict_and_extract_keep_the_good_files_and_name_the_bad(run, root, capsys):
    folder = shutil.copytree(root / "test", Path("new/deeper"))
    Path("new/half.png").write_bytes((folder / "down" / "40.png").read_bytes()[:300])
    assert main(["predict", run / "best.ckpt", "new", "--out", "labels.csv"]) == 1
    assert "half.png" in capsys.readouterr().err
    rows, model = rows_of("labels.csv"), load(run / "best.ckpt")
    images = [read_image(row["path"]) for row in rows]
    chances = model(images).softmax(1)
    assert len(rows) == 11
    assert [row["label"] for row in rows] == [CLASSES[k] for k in chances.argmax(1)]
    assert [float(row["score"]) for row in rows] == pytest.approx(chances.amax(1).tolist(), abs=1e-2)

    assert main(["extract", run / "best.ckpt", "new", "--out", "out.npz", "--device", "cpu"]) == 1
    saved = np.load("out.npz")
    assert saved["paths"].tolist() == [row["path"] for row in rows]
    np.testing.assert_allclose(saved["descriptors"], model.describe(images).detach(), atol=1e-2)


def test_a_second_run_never_replaces_the_first(run, root, capsys):
    before = (run / "best.ckpt").read_bytes()
    assert main(["fit", "--config", run / "config.yaml"]) == 1
    assert "already holds a trained model" in capsys.readouterr().err
    assert (run / "best.ckpt").read_bytes() == before
    for _ in range(2):
        assert main(["fit", "--data.root", root / "train", "--model.recipe", "gap", *MODEL]) == 0
    assert sorted(path.parent.name for path in Path("runs").glob("*/best.ckpt")) == ["train", "train-2"]


@pytest.mark.parametrize(
    "name", ["finetune", "finetune_ssnet", "finetune_second_order", "finetune_prototypes", "finetune_gap", "dspmk"]
)
def test_configs_train_a_model_that_loads(name, root):
    size = ["--model.settings", '{"scales": [64], "reduce_to": 8}'] if name in ("finetune", "finetune_ssnet") else []
    options = ["--data.root", root, "--out", "run", "--trainer.max_epochs", 1, "--model.freeze_norm", "true"]
    # The rates suit pretrained features. Random ones differ so little between images that a step would drown them.
    options += ["--model.backbone_lr", 1e-7, "--data.augment", "false"]
    assert main(["fit", "--config", CONFIGS / f"{name}.yaml", *MODEL, *options, *size]) == 0
    assert json.loads(Path("run/metrics.json").read_text())["test_accuracy"] > 0.8
    assert load("run/best.ckpt").classes == CLASSES


def test_resuming_goes_on_and_refuses_other_settings(root, capsys):
    options = ["--data.root", root, "--out", "run", "--model.finetune", "true", *SMALL_MODEL]
    assert main(["fit", *options, "--trainer.max_epochs", 1]) == 0
    resume = ["fit", "--config", "run/config.yaml", "--ckpt_path", "run/last.ckpt", "--trainer.max_epochs", 2]
    config = Path("run/config.yaml").read_text()
    assert main([*resume, "--model.settings.gmp", "false"]) == 1
    assert "gmp is False, not True" in capsys.readouterr().err
    assert main([*resume, "--model.lr", 0.05]) == 1
    assert "leave out --model.lr" in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == config
    assert main(resume) == 0
    assert torch.load("run/last.ckpt")["global_step"] == 4


def test_a_manifest_with_several_labels(root):
    names = {"across": "across|straight", "down": "down|straight", "slanted": "=1+1"}
    lines = [f"{path},{names[path.parent.name]},{path.parts[-3]}" for path in sorted(root.glob("t*/*/*"))]
    Path("photos.csv").write_text("\n".join(["path,labels,split", *lines]))
    assert main(["fit", "--data.root", "photos.csv", *SMALL_MODEL]) == 0
    assert json.loads(Path("runs/photos/metrics.json").read_text())["test_map"] > 0.9
    assert main(["predict", "runs/photos/best.ckpt", root / "train/down/0.png", root / "train/slanted/0.png"]) == 0
    assert [set(row["label"].split("|")) for row in rows_of("predictions.csv")] == [{"down", "straight"}, {"'=1+1"}]


def test_evaluate_reports_each_run_and_their_spread(root, capsys):
    options = ["--recipes", "gap,ssnet", "--train-per-class", 2, "--repeats", 3, "--json", "scores.json"]
    assert main(["evaluate", root / "train", *options, *RANDOM]) == 0
    result = json.loads(Path("scores.json").read_text())["results"]["ssnet"]
    accuracies = [run["accuracy"] for run in result["runs"]]
    assert len({run["loss"] for run in result["runs"]}) == 3
    assert np.mean(accuracies) > 0.7
    assert f"{100 * np.mean(accuracies):.1f} ± {100 * np.std(accuracies, ddof=1):.1f}" in capsys.readouterr().out


def test_evaluate_draws_in_a_new_folder_that_is_never_among_the_classes(monkeypatch):
    command = ["evaluate", write_classes(Path("photos"), [3, 3]).resolve(), "--train-per-class", 2, *RANDOM[:3]]
    Path("runs/photos-evaluation").mkdir(parents=True)
    Path("runs/photos-evaluation/comparison.png").write_text("mine")
    assert main(command) == main([*command, "--no-pictures"]) == 0
    assert Path("runs/photos-evaluation/comparison.png").read_text() == "mine"
    drawn = sorted(path.name for path in Path("runs").glob("photos-evaluation-*/*"))
    assert drawn == ["comparison.png", "confusion_probe.png", "confusion_salient.png"]

    monkeypatch.chdir("photos")
    assert main(command) == 0
    assert Path(".runs/photos-evaluation/comparison.png").exists() and not Path("runs").exists()


def test_demo_draws_its_picture(capsys):
    assert main(["demo", "--backbone", BACKBONE, "--no-pretrained", "--set=scales=[64]"]) == 0
    assert "Accuracy on 32 new tiles" in capsys.readouterr().out
    for name in ("stages", "explanation"):
        assert np.asarray(Image.open(f"runs/demo/{name}.png").convert("L")).std() > 30


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit --data.root nowhere", "No such file or folder: nowhere"),
        ("fit --data.root 2024", "at least two classes"),
        ("fit --data.root broken", "empty.jpg"),
        ("fit --data.root good --model.recipe sift", "Unknown recipe 'sift'"),
        ("fit --data.root good --model.backbone resnet19", "Unknown backbone 'resnet19'"),
        ("evaluate good --recipes gap,nope", "Unknown recipe 'nope'"),
        ("evaluate good --train-per-class 9", "Lower train_per_class"),
        ("evaluate good --set colour=red", "has the setting 'colour'"),
        ("predict lost.ckpt good", "No such checkpoint: lost.ckpt"),
        ("test --data.root good", "--ckpt_path"),
    ],
)
def test_bad_input_gets_a_short_message(command, cause, capsys):
    write_classes(Path("good"), [2, 2])
    write_classes(Path("2024"), [2])
    (write_classes(Path("broken"), [2, 2]) / "down" / "empty.jpg").touch()
    assert main(command.split()) == 1
    message = capsys.readouterr().err
    assert cause in message
    assert len(message) < 400
    assert not Path("runs").exists()


def test_missing_weights_are_named_when_the_hub_is_out_of_reach(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "ssnet_torch", "demo"], env=offline, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("ssnet demo: Could not download the pretrained weights of 'vit_")


def test_predicting_on_one_device_loads_no_training_library(run, root):
    code = "import sys, ssnet_torch.cli; assert not ssnet_torch.cli.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "predict", run / "best.ckpt", root / "val"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"lightning_fabric", "torchmetrics", "matplotlib", "sklearn"} & set(loaded)


@pytest.mark.parametrize(
    ("command", "wanted", "most_lines"),
    [("", "predict", 30), ("fit photos", "--data.root FOLDER", 6), ("fit --help", "--data.val_fraction", 600)],
)
def test_usage_and_help_are_short(command, wanted, most_lines, capsys):
    with pytest.raises(SystemExit):
        main(command.split())
    text = "".join(capsys.readouterr())
    assert wanted in text and len(text.splitlines()) <= most_lines


def test_help_does_not_load_torch():
    code = (
        "import sys, ssnet_torch.cli, ssnet_torch.cli.predict, ssnet_torch.cli.evaluate; print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
