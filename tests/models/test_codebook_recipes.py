import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage import data

from ssnet_torch import create_model, fit, load, save
from ssnet_torch.cli import main
from tests.photos import BACKBONE, labelled, write_splits
from tests.reference.algorithm1 import describe, fitted_values

SIFT = {"reduce_to": 8, "num_codewords": 8}
PAPER = SIFT | {"code_width": 24, "num_segments": 9}
CNN = PAPER | {"reduce_to": 4, "crop_size": 64, "num_segments": 4}
SMALL = {
    "fisher_sift": SIFT,
    "ssnet_sift": SIFT | {"num_words": 12, "num_segments": 9},
    "scc": SIFT,
    "ssnet_sift_paper": PAPER,
    "ssnet_paper": CNN,
}
CASES = [
    *[(recipe, {}) for recipe in SMALL],
    ("ssnet_sift_paper", {"encoder": "vlad", "pooling": "wsoap", "out_features": 100}),
    ("ssnet_sift_paper", {"encoder": "llc", "saliency_ratio": 1}),
    ("ssnet_sift_paper", {"encoder": "sparse", "pooling": "plain"}),
    ("ssnet_paper", {"pooling": "plain"}),
    ("scc", {"encoder": "llc", "kernel": "linear", "pooling": "max", "angle_levels": 3, "angle_coordinate": True}),
]


def small(recipe, num_classes=0, **settings):
    return create_model(recipe, BACKBONE, num_classes, pretrained=False, **SMALL[recipe] | settings)


@pytest.fixture(scope="module")
def photos():
    crops = data.astronaut()[:240:3, 100:400:3], data.coffee()[::5, ::7], data.chelsea()[::4, ::4]
    return [torch.from_numpy(np.ascontiguousarray(crop)).permute(2, 0, 1) / 255 for crop in crops]


@pytest.mark.parametrize(("recipe", "settings"), CASES, ids=str)
def test_recipe_learns_saves_and_takes_any_image(recipe, settings, tmp_path, device):
    model = fit(small(recipe, 3, **settings).to(device), [labelled(4)])
    images, labels = labelled(3, first=50)
    images = [image.to(device) for image in images]
    logits = model(images)
    assert (logits.argmax(1).cpu() == labels).float().mean() > 0.85
    close = {"atol": 5e-2 if device.type == "cuda" else 5e-3, "rtol": 1e-3}
    torch.testing.assert_close(model(images[4][None]), logits[4:5], **close)

    save(model, tmp_path / "model.ckpt")
    torch.testing.assert_close(load(tmp_path / "model.ckpt").to(device)(images), logits, **close)

    odd = [torch.rand(3, 1, 1), torch.rand(3, 20, 3000), torch.zeros(3, 40, 40)]
    assert model([image.to(device) for image in odd]).isfinite().all()

    F.cross_entropy(logits, labels.roll(1).to(device)).backward()
    assert all(value.grad.isfinite().all() for value in model.parameters() if value.requires_grad)


@pytest.mark.parametrize(("pooling", "ratio", "length"), [("wsomp", 0.8, 100), ("wsoap", 1.0, None)])
def test_the_paper_s_recipe_is_algorithm_1(pooling, ratio, length, photos, device):
    photos = [photo.to(device) for photo in photos]
    model = small("ssnet_sift_paper", pooling=pooling, saliency_ratio=ratio, out_features=length).to(device)
    fitted = fitted_values(fit(model, [photos]))
    settings = {"ratio": ratio, "lambda1": 100, "lambda2": 10, "pooling": pooling}
    expected = torch.stack([describe(model, fitted, photo, **settings) for photo in photos]).float()
    assert (model(photos).cpu() * expected).sum(1).min() > 0.99
    model.stages.encode.stage.min_share = 0
    torch.testing.assert_close(model(photos).cpu(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "settings", "length"),
    [
        ("ssnet_sift_paper", {}, 100_000),
        ("ssnet_sift_paper", {"encoder": "llc", "out_features": None}, 500_500),
        ("ssnet_sift_paper", {"pooling": "plain"}, 2 * 128 * 64),
        ("ssnet_sift_paper", {"pooling": "plain", "encoder": "sparse"}, 21 * 1000),
        ("ssnet_paper", {"pooling": "plain"}, 2 * 128 * 9 * 32),
        ("scc", {"num_codewords": 4000, "opponent": False, "color_levels": 1}, 4000),
        ("scc", {"num_codewords": 4000, "opponent": False, "color_levels": 1, "spatial_levels": [1, 2, 3]}, 56_000),
    ],
    ids=str,
)
def test_lengths_are_the_papers(recipe, settings, length):
    assert create_model(recipe, BACKBONE, pretrained=False, **settings).out_features == length


@pytest.mark.parametrize("stage", ["superpixels", "saliency", "gmp", "second_order"])
def test_each_stage_of_ssnet_sift_is_at_work(stage, photos):
    first, second = (fit(small("ssnet_sift", **{stage: on}), [photos])(photos) for on in (True, False))
    assert (first @ first.T - second @ second.T).abs().max() > 1e-4


def test_an_image_and_its_mirror_image_have_one_fisher_vector(photos):
    # At this width the grid is symmetric, with no column of patches on the axis.
    pair = [photos[0][..., :73], photos[0][..., :73].flip(2)]
    folded, plain = (fit(small("fisher_sift", bin_sizes=[2, 6], mirror=on), [photos])(pair) for on in (True, False))
    assert folded[0] @ folded[1] > 0.98 and plain[0] @ plain[1] < 0.8


def test_coordinate_coding_tells_where_a_pattern_is():
    images, _ = labelled(2)
    pair = [torch.cat(halves, dim=2) for halves in ((images[0], images[1]), (images[1], images[0]))]
    with_places, without = (fit(small("scc", coordinates=alpha), [pair])(pair) for alpha in (0.5, 0))
    assert with_places.diff(dim=0).abs().sum() > 2 * without.diff(dim=0).abs().sum()


def test_too_few_features_for_the_codebook_are_named():
    with pytest.raises(ValueError, match="128 codewords from 16 rows"):
        fit(create_model("fisher_sift", bin_sizes=[4]), [torch.rand(1, 3, 32, 32)])


@pytest.mark.parametrize(
    ("recipe", "name"), [("ssnet_sift_paper", "encoder"), ("ssnet_paper", "pooling"), ("scc", "kernel")]
)
def test_unknown_choices_are_named(recipe, name):
    with pytest.raises(ValueError, match=f"Unknown {name} 'other'"):
        small(recipe, **{name: "other"})


@pytest.mark.parametrize("recipe", SMALL)
def test_config_fits_its_recipe(recipe, tmp_path):
    config = Path(__file__).parents[2] / "lightning_configs" / f"{recipe}.yaml"
    options = ["--model.backbone", BACKBONE, "--model.pretrained", "false", "--trainer.devices", 1]
    options += [f"--model.settings.{name}={value}" for name, value in SMALL[recipe].items()]
    assert (
        main(
            [
                "fit",
                "--config",
                config,
                "--data.root",
                write_splits(tmp_path / "in"),
                "--out",
                tmp_path / "run",
                *options,
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test_accuracy"] > 0.8
    assert load(tmp_path / "run/best.ckpt").blueprint["recipe"] == recipe
