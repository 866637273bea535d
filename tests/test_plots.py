import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ssnet_torch import create_model, fit, plots, save
from ssnet_torch.cli import main
from ssnet_torch.models.evidence import region_evidence
from tests.photos import SMALL, labelled, stripes, write_classes

RECIPES = {
    "ssnet": SMALL | {"saliency_ratio": 0.9},
    "gap": {"scales": [64]},
    "drop_in": {"size": 64},
}


def trained(recipe):
    backbone = nn.Sequential(nn.Conv2d(3, 16, 7, stride=4), nn.ReLU())
    return fit(create_model(recipe, backbone, 3, **RECIPES[recipe]), [labelled(6)])


@pytest.mark.parametrize("recipe", RECIPES)
def test_evidence_lies_on_the_half_that_shows_the_class(recipe):
    image = torch.cat([stripes(0, 9, (48, 28)), stripes(1, 9, (48, 28))], dim=2)
    labels, evidence = region_evidence(trained(recipe), image, label=0)
    left, right = F.adaptive_avg_pool2d(evidence[labels][None], (1, 2)).flatten()
    assert left > right


def test_the_explanation_has_a_panel_for_each_stage_and_keeps_names_as_text(tmp_path):
    model = trained("ssnet")
    model.classes = ["a", "$1 or $2^", "c"]
    figure = plots.explanation(model, stripes(1, 9))
    figure.savefig(tmp_path / "picture.png")
    *stages, evidence = (axes.get_title() for axes in figure.axes)
    assert stages == [
        "Image",
        "Superpixels",
        "Connectedness",
        "Contrast",
        "Saliency",
        "Kept regions",
        "GMP weights",
        "Second order",
    ]
    assert evidence.startswith("Evidence for $1 or $2^")


def test_explain_command(tmp_path, capsys):
    save(fit(create_model("dspmk", "test_resnet", 3, pretrained=False), [labelled(3)]), tmp_path / "model.ckpt")
    command = ["explain", tmp_path / "model.ckpt", write_classes(tmp_path, [1]) / "across" / "0.png"]
    assert main([*command, "--out", tmp_path / "why.png"]) == 0
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert main([*command, "--label", "zebra"]) == 1
    assert "no class 'zebra'" in capsys.readouterr().err
