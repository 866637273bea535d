from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn

from ssnet_torch import create_model, fit, list_recipes, plots, save
from ssnet_torch.cli import main
from ssnet_torch.evaluation.results import Result
from ssnet_torch.models.evidence import class_evidence
from ssnet_torch.plots.text import shortened
from tests.photos import BACKBONE, QUICK, SMALL, labelled, stripes, write_classes

pytestmark = pytest.mark.filterwarnings("error:.*(Glyph|layout)")
RECIPES = {
    "salient": QUICK["salient"],
    "ssnet": SMALL | {"saliency_ratio": 0.9},
    "gap": {"scales": [64]},
    "drop_in": {"size": 64},
    "roi_bow": QUICK["roi_bow"],
}


def trained(recipe):
    backbone = nn.Sequential(nn.Conv2d(3, 16, 7, stride=4), nn.ReLU())
    return fit(create_model(recipe, backbone, 3, **RECIPES[recipe]), [labelled(6)])


@pytest.mark.parametrize("recipe", RECIPES)
def test_evidence_lies_on_the_half_that_shows_the_class(recipe):
    image = torch.cat([stripes(0, 9, (48, 28)), stripes(1, 9, (48, 28))], dim=2)
    model = trained(recipe)
    for label, sign in ((0, 1), (1, -1)):
        left, right = F.adaptive_avg_pool2d(class_evidence(model, image, label)[None], (1, 2)).flatten()
        assert sign * (left - right) > 0


def test_all_of_an_image_that_shows_one_class_speaks_for_it():
    """Evidence that is relative to the other places would sum to zero, and set half of them against the class."""
    assert (class_evidence(trained("salient"), stripes(1, 9), label=1) > 0).all()


def test_the_explanation_has_a_panel_for_each_stage_and_keeps_names_as_text(tmp_path):
    model = trained("ssnet")
    model.classes = ["a", "$1 or $2^", "c"]
    figure = plots.explanation(model, stripes(1, 9))
    figure.savefig(tmp_path / "picture.png")
    _, evidence, *stages = (axes.get_title() for axes in figure.axes)
    assert stages == [
        "Saliency",
        "Superpixels",
        "Connectedness",
        "Contrast",
        "Kept regions",
        "GMP weights",
        "Second order",
    ]
    assert evidence.startswith("Evidence for $1 or $2^")


@pytest.mark.parametrize("recipe", list_recipes())
def test_every_recipe_is_explained(recipe):
    model = fit(create_model(recipe, BACKBONE, 3, pretrained=False, **QUICK[recipe]), [labelled(4)])
    panels = plots.explanation(model, stripes(1, 9), "1").axes
    assert ("Superpixels" in [axes.get_title() for axes in panels]) == recipe.startswith("ssnet")
    evidence = panels[1].images[0].get_array()
    assert np.abs(evidence[..., 0] - evidence[..., 2]).max() > 0.5


def test_the_confusion_matrix_is_scikit_learn_s_and_draws_any_name():
    labels, logits = torch.arange(40).repeat(3), torch.randn(120, 40)
    names = ["$x^$", "кошка", "猫", "犬", "\U0010fffd", "long " * 60 + "tail", *map(str, range(34))]
    figure = plots.confusion(logits, labels, names)
    expected = 100 * confusion_matrix(labels, logits.argmax(1), normalize="true")
    np.testing.assert_allclose(figure.axes[0].images[0].get_array(), expected, rtol=1e-6)
    assert figure._repr_png_().startswith(b"\x89PNG")
    drawn = [text.get_text() for text in figure.axes[0].get_yticklabels()]
    assert drawn[:2] == names[:2]
    assert drawn[5].endswith("tail")
    assert len(set(drawn)) == 40


@pytest.mark.parametrize(
    ("predicted", "labels", "cause"),
    [([[0.0, 1, 0]], [0], r"\(n, 2\) predictions"), ([0], [[0, 1]], "one for each image"), ([2], [0], "from 0 to 1")],
)
def test_the_confusion_matrix_names_what_does_not_fit(predicted, labels, cause):
    with pytest.raises(ValueError, match=cause):
        plots.confusion(predicted, labels, ["a", "b"])


def test_a_character_that_no_font_has_is_escaped():
    assert shortened("a\udcffb") == "a\\udcffb"


def test_the_comparison_spans_a_standard_deviation_each_way():
    runs = [{"accuracy": share, "loss": 3.0} for share in (0.5, 0.6, 0.7)]
    (axes,) = plots.comparison([Result("gap", runs=runs)]).axes
    np.testing.assert_allclose(axes.collections[0].get_segments(), [[[50, 0], [70, 0]]])


def test_explain_command(tmp_path, capsys, monkeypatch):
    save(fit(create_model("dspmk", "test_resnet", 3, pretrained=False), [labelled(3)]), tmp_path / "model.ckpt")
    command = ["explain", tmp_path / "model.ckpt", write_classes(tmp_path, [1]) / "across" / "0.png"]
    assert main([*command, "--out", tmp_path / "why.png"]) == 0
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, "--label", "zebra"]) == 1
    assert "no class 'zebra'" in capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    Path("explanation.png").write_text("mine")
    assert main(command) == 0
    assert Path("explanation.png").read_text() == "mine"
    assert Path("explanation-2.png").read_bytes().startswith(b"\x89PNG")
