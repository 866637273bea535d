import json
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage import data

from ssnet_torch import create_model, fit, load
from ssnet_torch.cli import main
from tests.photos import BACKBONE, QUICK, labelled, write_splits
from tests.reference.algorithm1 import describe, fitted_values

RECIPES = ["fisher_sift", "ssnet_sift", "scc", "ssnet_sift_paper", "ssnet_paper"]


def small(recipe, **settings):
    return create_model(recipe, BACKBONE, pretrained=False, **QUICK[recipe] | settings)


@pytest.fixture(scope="module")
def photos():
    crops = data.astronaut()[:240:3, 100:400:3], data.coffee()[::5, ::7], data.chelsea()[::4, ::4]
    return [torch.from_numpy(np.ascontiguousarray(crop)).permute(2, 0, 1) / 255 for crop in crops]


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


@pytest.mark.parametrize("recipe", RECIPES)
def test_config_fits_its_recipe(recipe, tmp_path):
    config = Path(__file__).parents[3] / "lightning_configs" / f"{recipe}.yaml"
    options = ["--model.pretrained", "false", "--trainer.devices", 1, "--out", tmp_path / "run"]
    options += ["--model.backbone", BACKBONE, "--data.root", write_splits(tmp_path / "in")]
    options += [f"--model.settings.{name}={value}" for name, value in QUICK[recipe].items()]
    assert main(["fit", "--config", config, *options]) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test_accuracy"] > 0.8
    assert load(tmp_path / "run/best.ckpt").blueprint["recipe"] == recipe
