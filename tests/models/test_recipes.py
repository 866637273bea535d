import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from ssnet_torch import create_model, fit, load, save
from tests.photos import BACKBONE, SMALL, labelled

CASES = {
    "ssnet": ("ssnet", SMALL),
    "ssnet_crops": ("ssnet", SMALL | {"crops": True, "scales": [32], "saliency_ratio": 0.5}),
    "ssnet_max_svm": ("ssnet", SMALL | {"mode": "max", "head": "svm", "out_features": 64}),
    "gap": ("gap", {"scales": [64]}),
    "gap_matched": ("gap_matched", {"scales": [48, 64]}),
    "dspmk": ("dspmk", {}),
    "dspmk_scales": ("dspmk", {"scales": [1, 1.5]}),
    "drop_in": ("drop_in", {"size": 64, "pool_settings": {"reduce_to": 8}}),
}


def fitted(recipe, settings, num_classes=3):
    return fit(create_model(recipe, BACKBONE, num_classes, pretrained=False, **settings), [labelled(6)])


@pytest.mark.parametrize(("recipe", "settings"), CASES.values(), ids=CASES)
def test_recipe_learns_saves_and_trains(recipe, settings, tmp_path, device):
    model = fit(create_model(recipe, BACKBONE, 3, pretrained=False, **settings).to(device), [labelled(6)])
    images, labels = labelled(3, first=50)
    images = [image.to(device) for image in images]
    logits = model(images)
    assert (logits.argmax(1).cpu() == labels).float().mean() > 0.85
    close = {"atol": 2e-2 if device.type == "cuda" else 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(model(images[4][None] / 255), logits[4:5], **close)

    save(model, tmp_path / "model.ckpt")
    torch.testing.assert_close(load(tmp_path / "model.ckpt").to(device)(images), logits, **close)

    F.cross_entropy(logits, labels.roll(1).to(device)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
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
    model = fitted("ssnet", SMALL | {"scales": [128]}, num_classes=0)
    other = create_model("ssnet", BACKBONE, pretrained=False, **SMALL | {"scales": [128]} | change)
    other.load_state_dict(model.state_dict())
    images = F.interpolate(torch.rand(2, 3, 5, 5), 64, mode="bilinear")
    assert (model(images) - other(images)).abs().max() > 1e-3


@pytest.mark.parametrize("switch", ["second_order", "whole_image", "standardize"])
def test_ssnet_learns_without_a_part(switch):
    images, labels = labelled(3, first=50)
    whole, without = fitted("ssnet", SMALL), fitted("ssnet", SMALL | {switch: 0 if switch == "whole_image" else False})
    assert (without(images).argmax(1) == labels).float().mean() > 0.85
    a, b = (model.describe(images) for model in (whole, without))
    assert (a @ a.T - b @ b.T).abs().max() > 1e-3


@pytest.mark.parametrize(("stages", "layers"), [(1, (-1,)), (2, (-2, -1)), (4, (-3, -2, -1))])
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


@pytest.mark.parametrize("recipe", ["ssnet", "dspmk"])
def test_odd_images_give_finite_logits(recipe):
    odd = [torch.rand(3, 1, 1), torch.rand(3, 50, 10_000), torch.zeros(3, 40, 40), torch.ones(3, 40, 40)]
    assert fitted(*CASES[recipe])(odd).isfinite().all()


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
        ({"reduce_to": "wide"}, "reduce_to"),
        ({"backbone": nn.Conv2d(3, 2000, 32, 32), "reduce_to": 2000}, "lower reduce_to"),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(**{"backbone": BACKBONE, "pretrained": False} | arguments)
