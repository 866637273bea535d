import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from ssnet_torch import create_model, fit, list_recipes, load, save
from tests.photos import BACKBONE, QUICK, SMALL, labelled

CASES = [
    *[(recipe, {}) for recipe in list_recipes()],
    ("ssnet", {"crops": True, "scales": [32], "saliency_ratio": 0.5}),
    ("ssnet", {"mode": "max", "head": "svm", "out_features": 64}),
    ("gap_matched", {"scales": [48, 64]}),
    ("dspmk", {"scales": [1, 1.5]}),
    ("ssnet_sift_paper", {"encoder": "vlad", "pooling": "wsoap", "out_features": 100}),
    ("ssnet_sift_paper", {"encoder": "llc", "saliency_ratio": 1}),
    ("ssnet_sift_paper", {"encoder": "sparse", "pooling": "plain"}),
    # The later stages of a random network often lose the stripes.
    ("ssnet_paper", {"pooling": "plain", "layers": [-3], "reduce_to": 16, "num_codewords": 2}),
    ("scc", {"encoder": "llc", "kernel": "linear", "pooling": "max", "angle_levels": 3, "angle_coordinate": True}),
]


def fitted(recipe, settings, num_classes=3):
    return fit(create_model(recipe, BACKBONE, num_classes, pretrained=False, **settings), [labelled(6)])


@pytest.mark.parametrize(("recipe", "changes"), CASES, ids=str)
def test_recipe_learns_saves_takes_any_image_and_trains(recipe, changes, tmp_path, device):
    settings = QUICK[recipe] | changes
    count, on_cpu, on_cuda = (4, 5e-3, 5e-2) if "num_codewords" in settings else (6, 1e-3, 2e-2)
    model = fit(create_model(recipe, BACKBONE, 3, pretrained=False, **settings).to(device), [labelled(count)])
    images, labels = labelled(3, first=50)
    images = [image.to(device) for image in images]
    logits = model(images)
    assert (logits.argmax(1).cpu() != labels).sum() <= (0 if recipe in ("bow", "roi_bow") else 1)
    close = {"atol": on_cuda if device.type == "cuda" else on_cpu, "rtol": 1e-3}
    torch.testing.assert_close(model(images[4][None] / 255), logits[4:5], **close)

    save(model, tmp_path / "model.ckpt")
    exact = {"atol": 0, "rtol": 0} if device.type == "cpu" else close
    torch.testing.assert_close(load(tmp_path / "model.ckpt").to(device)(images), logits, **exact)

    odd = [torch.rand(3, 1, 1), torch.rand(3, 50, 10_000), torch.zeros(3, 40, 40), torch.ones(3, 40, 40)]
    assert model([image.to(device) for image in odd]).isfinite().all()

    F.cross_entropy(logits, labels.roll(1).to(device)).backward()
    assert all(value.grad.isfinite().all() for value in model.parameters() if value.requires_grad)
    if hasattr(model, "backbone"):
        assert next(model.backbone.parameters()).grad.abs().max() > 0


@pytest.mark.parametrize(
    "change",
    [
        {"superpixels": False},
        {"saliency": False},
        {"gmp": False},
        {"singles": 1},
        {"saliency_ratio": 0.5},
        {"slic_backend": "fast-slic"},
    ],
    ids=str,
)
def test_each_stage_of_ssnet_is_at_work(change):
    if "slic_backend" in change:
        pytest.importorskip("fast_slic")
    model = fitted("ssnet", SMALL | {"scales": [128], "cells": False}, num_classes=0)
    other = create_model("ssnet", BACKBONE, pretrained=False, **SMALL | {"scales": [128], "cells": False} | change)
    other.load_state_dict({key: value for key, value in model.state_dict().items() if "lengths" not in key})
    images = F.interpolate(torch.rand(2, 3, 5, 5), 64, mode="bilinear")
    assert (model(images) - other(images)).abs().max() > 1e-3


@pytest.mark.parametrize("switch", ["second_order", "cells", "standardize"])
def test_ssnet_learns_without_a_part(switch):
    images, labels = labelled(3, first=50)
    whole, without = fitted("ssnet", SMALL), fitted("ssnet", SMALL | {switch: False})
    assert (without(images).argmax(1) == labels).float().mean() > 0.85
    a, b = (model.describe(images) for model in (whole, without))
    assert (a @ a.T - b @ b.T).abs().max() > 1e-3


@pytest.mark.parametrize(("stages", "layers"), [(1, (-1,)), (2, (-2, -1)), (5, (-4, -3, -2, -1))])
def test_ssnet_reads_as_many_layers_as_there_are(stages, layers):
    class Stages(nn.Conv2d):
        def forward(self, x):
            return [super().forward(x)] * stages

    assert create_model("ssnet", Stages(3, 4, 32, 32)).backbone.layers == layers


def test_fine_maps_are_averaged_down():
    net, images = nn.Conv2d(3, 4, 8, 8), torch.rand(1, 3, 448, 448)
    backbone = create_model("gap_matched", net).backbone
    torch.testing.assert_close(backbone(images)[0], net(images).unfold(2, 2, 2).unfold(3, 2, 2).mean((4, 5)))
    assert backbone(images[..., :224, :224])[0].shape[2:] == (28, 28)
    assert create_model("gap_matched", net, scales=[896]).backbone(images)[0].shape[2:] == (56, 56)


def test_gap_is_the_network_s_own_average_pooling():
    net = timm.create_model(BACKBONE).eval()
    config, images = net.pretrained_cfg, torch.rand(2, *net.pretrained_cfg["input_size"])
    normalised = (images - torch.tensor(config["mean"])[:, None, None]) / torch.tensor(config["std"])[:, None, None]
    expected = F.normalize(net.forward_head(net.forward_features(normalised), pre_logits=True))
    torch.testing.assert_close(create_model("gap", net, alpha=1)(images), expected)


def test_any_module_that_returns_a_map_serves_as_a_backbone(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 12, 7, stride=4), nn.ReLU())
    model = fit(create_model("ssnet", net, 3, **SMALL), [labelled(4)])
    images, labels = labelled(2, first=9)
    assert torch.equal(model(images).argmax(1), labels)
    save(model, tmp_path / "own.ckpt")
    with pytest.raises(ValueError, match="pass it again"):
        load(tmp_path / "own.ckpt")
    fresh = nn.Sequential(nn.Conv2d(3, 12, 7, stride=4), nn.ReLU())
    torch.testing.assert_close(load(tmp_path / "own.ckpt", backbone=fresh)(images), model(images))


def test_an_unfitted_model_says_so():
    with pytest.raises(RuntimeError, match=r"ssnet_torch\.fit"):
        create_model("ssnet", BACKBONE, pretrained=False, **SMALL)(torch.rand(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.randn(2, 3, 32, 32), "normalised already"),
        ([255 * torch.rand(3, 32, 32)], "pass uint8"),
        (torch.rand(2, 32, 32, 3), r"\(B, 3, H, W\)"),
        (["photo.jpg"], "as_image"),
    ],
)
def test_wrong_images_are_named(images, message):
    with pytest.raises(ValueError, match=message):
        create_model("gap", BACKBONE, pretrained=False)(images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "sssnet"}, "Did you mean ssnet"),
        ({"backbone": "resnet18.nope"}, "Unknown backbone"),
        ({"backbone": "torchvision/resnet19"}, "torchvision/resnet18"),
        ({"reduce": 3}, "no setting 'reduce'"),
        ({"reduce_to": "wide"}, r"reduce_to takes a whole number; got 'wide'\. The default is 128\.$"),
        ({"scales": 224}, r"scales takes a list of whole numbers, written \[a\] or \[a,b\]; got 224\.$"),
        ({"recipe": "scc", "color_levels": "x"}, "takes a whole number or a list of whole numbers"),
        ({"backbone": nn.Conv2d(3, 2000, 32, 32), "reduce_to": 2000}, "lower reduce_to"),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(**{"backbone": BACKBONE, "pretrained": False} | arguments)
