import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from torch import nn

from ssnet_torch import create_model, export, fit, replace_head, save
from ssnet_torch.cli import main
from ssnet_torch.data import ImageSet
from ssnet_torch.models import exporting
from ssnet_torch.models.inference import outputs_for
from tests.photos import CLASSES, QUICK, labelled, stripes


def network():
    return nn.Sequential(nn.Conv2d(3, 12, 8, 8), nn.ReLU())


def transformer():
    settings = {"img_size": 98, "embed_dim": 8, "depth": 2, "num_heads": 2, "dynamic_img_size": True}
    return timm.create_model("vit_small_patch14_reg4_dinov2", **settings)


def fitted(model):
    return fit(model, ImageSet.from_paths(*labelled(4), CLASSES))


MODELS = {
    "salient": lambda: create_model("salient", transformer(), 3, scales=[56]),
    "gap_matched": lambda: create_model("gap_matched", network(), 3, scales=[32, 64]),
    "replace_head": lambda: replace_head(network(), "second_order", 3, reduce_to=6).eval(),
}


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_gives_the_probabilities_for_images_of_any_size(name, tmp_path):
    export(model := fitted(MODELS[name]()), tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for size in (1, 1), (20, 90), (56, 56), (301, 700):
        images = torch.stack([stripes(label, 9, size) for label in range(3)])
        (found,) = session.run(None, {"images": images.permute(0, 2, 3, 1).numpy()})
        expected = outputs_for(model, ImageSet.from_paths(images)).softmax(1)
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("ssnet", {}, "Superpixels cannot be exported.*use the recipe salient"),
        ("fisher_sift", {}, "DenseSIFT cannot"),
        ("dspmk", {}, "CNNFeatures cannot"),
        ("drop_in", {"pool": "generalized_max", "pool_settings": {}}, "GeneralizedMaxPool cannot"),
        ("salient", {"mode": "log"}, "only with mode='sqrt'"),
        ("gap", {}, "not fitted"),
    ],
)
def test_what_cannot_be_exported_is_named(recipe, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(create_model(recipe, network(), 3, **QUICK[recipe] | settings), tmp_path / "model.onnx")


def test_the_command_keeps_only_a_file_that_agrees_with_the_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(fitted(create_model("probe", "test_convnext", 3, pretrained=False, scales=[32])), "model.ckpt")
    assert main(["export", "model.ckpt", "--out", "model.ckpt"]) == 1
    assert main(["export", "model.ckpt"]) == 0
    before = (tmp_path / "model.onnx").read_bytes()
    forward = exporting._Standalone.forward
    monkeypatch.setattr(exporting._Standalone, "forward", lambda self, images: forward(self, images).flip(1) + 0.1)
    assert main(["export", "model.ckpt"]) == 1
    assert "differ from the model's" in capsys.readouterr().err
    assert (tmp_path / "model.onnx").read_bytes() == before
