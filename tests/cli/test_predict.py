"""``ssnet predict`` and ``ssnet extract``."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ssnet_torch import create_model, fit, load, save
from ssnet_torch.cli import main
from ssnet_torch.data import image_loader, open_data, read_image
from tests.photos import BACKBONE, CLASSES, write_classes


def small():
    return create_model("gap", BACKBONE, 3, pretrained=False, scales=[32])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    save(fit(small(), image_loader(open_data(write_classes(folder / "photos", [8, 8, 8]))["train"])), folder / "m.ckpt")
    write_classes(folder / "new", [1, 1, 1], first=50)
    return folder


@pytest.fixture(autouse=True)
def _work_on_a_copy(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "work"))


def predicted(*options, checkpoint="m.ckpt"):
    assert main(["predict", checkpoint, "new", "--device", "cpu", *options]) == 0
    return list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))


def test_top_gives_the_likeliest_classes_in_order(capsys):
    rows = predicted("--top", 9)
    assert capsys.readouterr().err == "Device: cpu\n"
    assert list(rows[0]) == ["path", "label", "score", "novelty", "label_2", "score_2", "label_3", "score_3"]
    assert all(0 <= float(row["novelty"]) <= 1 for row in rows)
    chances = load("m.ckpt")([read_image(row["path"]) for row in rows]).softmax(1).tolist()
    for row, expected in zip(rows, chances, strict=True):
        found = {row[f"label{end}"]: float(row[f"score{end}"]) for end in ("", "_2", "_3")}
        assert found == pytest.approx(dict(zip(CLASSES, expected, strict=True)), abs=1e-4)
        assert list(found.values()) == sorted(found.values(), reverse=True)


@pytest.mark.parametrize(("command", "own"), [("predict", "a.csv"), ("extract", "a.npz"), ("extract", "a.pt")])
def test_a_result_replaces_only_an_earlier_result(command, own, capsys):
    Path("labels.csv").write_text("path,labels\na.jpg,cat\n")
    np.savez("mine.npz", weights=np.ones(3))
    for target in (shutil.copy("m.ckpt", "other.pt"), "photos/down/0.png", "labels.csv", "mine.npz"):
        before = Path(target).read_bytes()
        assert main([command, "m.ckpt", "new", "--out", target]) == 1
        assert "would overwrite" in capsys.readouterr().err and Path(target).read_bytes() == before
    assert [main([command, "m.ckpt", "new", "--out", own]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("command", "out", "cure"), [("extract", "d.npy", ".npz"), ("predict", "d.xlsx", ".csv")])
def test_a_name_that_promises_another_format_is_refused(command, out, cure, capsys):
    assert main([command, "m.ckpt", "new", "--out", out]) == 1
    assert f"end its name in {cure}" in capsys.readouterr().err and not Path(out).exists()


@pytest.mark.parametrize("command", ["predict", "extract"])
def test_nan_is_never_written(command, capsys):
    model = load("m.ckpt")
    with torch.no_grad():
        # Finite weights, which overflow only when the model runs.
        for parameter in model.backbone.parameters():
            parameter.fill_(1e30)
    save(model, "m.ckpt")
    assert main([command, "m.ckpt", "new", "--out", "result"]) == 1
    assert "NaN or inf for new" in capsys.readouterr().err and not Path("result").exists()


@pytest.mark.parametrize(
    "command", ["predict m.ckpt new", "test --ckpt_path m.ckpt --data.root new", "explain m.ckpt new/down/50.png"]
)
def test_an_unfitted_head_is_refused(capsys, command):
    save(small(), "m.ckpt")
    assert main(command.split()) == 1
    assert "never fitted" in capsys.readouterr().err


def test_a_model_of_one_label_is_not_scored_on_several(capsys):
    Path("new.csv").write_text("path,labels\nnew/down/50.png,down|across\nnew/across/50.png,across")
    assert main(["test", "--ckpt_path", "m.ckpt", "--data.root", "new.csv"]) == 1
    assert "The data is multi-label" in capsys.readouterr().err


def test_twelve_bit_images_score_as_their_eight_bit_originals(capsys):
    def convert(change):
        for path in Path().glob("*/*/*.png"):
            Image.fromarray(change(np.asarray(Image.open(path)))).save(path)

    def fit_and_predict(checkpoint):
        torch.manual_seed(0)
        save(fit(small(), image_loader(open_data("photos")["train"])), checkpoint)
        return predicted(checkpoint=checkpoint)

    convert(lambda pixels: pixels[..., 0])
    expected = fit_and_predict("eight.ckpt")
    convert(lambda pixels: (pixels * (4095 / 255)).round().astype(np.uint16))
    assert fit_and_predict("twelve.ckpt") == expected and load("twelve.ckpt").intensity_range == [0, 4095]
    assert main(["predict", "eight.ckpt", "new"]) == 1
    assert "nearly black" in capsys.readouterr().err


def test_an_image_above_a_novelty_gets_no_label(monkeypatch, capsys):
    model = load("m.ckpt")
    monkeypatch.setattr("ssnet_torch.models.checkpoints.load", lambda _: model)
    model.novelty = None
    assert [row["novelty"] for row in predicted()] == [""] * 3
    assert main(["predict", "m.ckpt", "new", "--max-novelty", 0.5]) == 1
    assert "does not measure novelty" in capsys.readouterr().err
    labels = [row["label"] for row in predicted()]
    model.novelty = torch.nn.Module()
    model.novelty.forward = lambda descriptors, logits: torch.tensor([0.25, 0.75, 0.5])
    rows = predicted("--max-novelty", 0.5, "--top", 2)
    assert [(row["label"], row["novelty"]) for row in rows] == [(labels[0], "0.25"), ("", "0.75"), (labels[2], "0.5")]
    assert [bool(row["score"] or row["label_2"]) for row in rows] == [True, False, True]
