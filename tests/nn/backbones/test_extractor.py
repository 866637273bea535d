import numpy as np
import pytest
import sklearn.decomposition
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssnet_torch import fit
from ssnet_torch.nn import Backbone, CNNFeatures, LayerFeatures
from ssnet_torch.nn.backbones import extractor
from tests.nn.networks import NETWORKS, SIDE, network, pooled_maps
from tests.reference.ssnet import cells


def net_input(net, images, side):
    config = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)} | getattr(net, "pretrained_cfg", {})
    mean, std = (images.new_tensor(config[key])[:, None, None] for key in ("mean", "std"))
    return (F.interpolate(images, side, mode="bilinear", antialias=True) - mean) / std


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_each_scale_gives_the_cells_of_its_map(name, device):
    net, images = network(name).to(device), torch.rand(2, 3, 50, 70, device=device)
    backbone = Backbone(net, (-2, -1))
    scales = (SIDE,) if backbone.fixed_size else (32, SIDE)
    parts = [cells(pooled_maps(name, net, net_input(net, images, side))[1]) for side in scales]
    values, xy = (torch.cat(column) for column in zip(*parts, strict=True))
    for features in (CNNFeatures(net, scales)(images), LayerFeatures(backbone, scales)(list(images))[1]):
        assert_close(features.values[1], values, atol=2e-3, rtol=2e-3)
        assert_close(features.xy[1].cpu(), xy.float())
        assert features.scale[1].tolist() == [index for index, part in enumerate(parts) for _ in part[0]]


def test_joined_layers_count_alike_on_the_last_ones_grid(device):
    net, images = network("timm-resnet").to(device), torch.rand(2, 3, SIDE, SIDE, device=device)
    fine, coarse = Backbone(net, (-2, -1))(net_input(net, images, SIDE))
    expected = torch.cat([maps / maps.square().mean().sqrt() for maps in (F.avg_pool2d(fine, 2)[1], coarse[1])])
    layer = CNNFeatures(net, (SIDE,), (-2, -1))
    assert_close(layer(images).values[1], cells(expected)[0])
    assert layer.out_features == len(expected)


@pytest.mark.parametrize("name", ["timm-resnet", "timm-convnext", "torchvision-vgg", "torchvision-swin"])
@pytest.mark.parametrize("window", [1, 3])
@torch.no_grad()
def test_images_at_their_own_size_equal_each_alone(name, window, device):
    layer = CNNFeatures(network(name).to(device), (1.0, 0.5), max_side=128, window=window)
    sizes = [(128, 96), (1, 1), (300, 20), (128, 96), (70, 110)]
    images = [torch.randint(256, (3, *size), dtype=torch.uint8, device=device) for size in sizes]
    together = layer(images)
    for index, image in enumerate(images):
        own = {key: value[index, together.mask[index]][None] for key, value in together.tensors().items()}
        assert_close(own, layer(image[None]).tensors(), atol=1e-3, rtol=1e-3)


def test_own_size_is_kept_up_to_the_longest_side():
    layer = CNNFeatures(torch.nn.Conv2d(3, 2, 16, 16), (1.0, 0.5), max_side=128)
    assert layer([torch.rand(3, 64, 96), torch.rand(3, 512, 256)]).mask.sum(1).tolist() == [24 + 6, 32 + 8]


@torch.no_grad()
def test_the_papers_windows_of_reduced_cells(device):
    net, images = torch.nn.Conv2d(3, 6, 16, 16).to(device), torch.rand(12, 3, 64, 80, device=device)
    layer = fit(CNNFeatures(net, max_side=80, reduce_to=2, window=3), [images], progress=False)
    maps = net(net_input(net, images, (64, 80))).cpu().double().numpy()
    corners = list(np.ndindex(2, 3))
    windows = [[[one[:, y + i, x + j] for i, j in np.ndindex(3, 3)] for y, x in corners] for one in maps]
    rows = np.reshape(windows, (-1, 6))
    expected = sklearn.decomposition.PCA(2).fit_transform(rows).reshape(12, 6, layer.out_features)
    features = layer(images)
    assert_close(features.values.cpu(), torch.tensor(expected).float(), atol=1e-4, rtol=0)
    assert_close(features.xy[0].cpu(), torch.tensor([[(x + 1.5) / 5, (y + 1.5) / 4] for y, x in corners]))


def test_a_large_batch_goes_through_in_parts(monkeypatch):
    layer, images = CNNFeatures(network("timm-resnet"), (32,), (-2, -1)).eval(), torch.rand(5, 3, 32, 32)
    monkeypatch.setitem(extractor._PASS_PIXELS, "cpu", 2 * 32 * 32)
    batches = []
    layer.backbone.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
    assert_close(torch.no_grad()(layer)(images).values, layer(images).values, atol=1e-4, rtol=1e-4)
    assert batches == [2, 2, 1, 5]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("timm-vit", {"scales": (32, 64)}, "only 64 x 64"),
        ("timm-swin", {"max_side": 64}, "only 64 x 64"),
        ("timm-resnet", {"scales": (0.5, 1)}, "sides from 32"),
        ("timm-resnet", {"scales": (224,), "max_side": 300}, "factors"),
        ("timm-resnet", {"window": 0}, "window"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        CNNFeatures(network(name), **settings)
