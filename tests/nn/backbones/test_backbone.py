import pytest
import timm
import torch
from torch.testing import assert_close

from ssnet_torch.nn import Backbone
from tests.nn.networks import NETWORKS, SIDE, network, pooled_maps

# The module whose output is the last stage but one.
EARLIER = {
    "timm-resnet": "layer3",
    "timm-vgg": "features.12",
    "timm-densenet": "features.denseblock3",
    "timm-efficientnet": "blocks.3",
    "timm-mobilenetv2": "blocks.4",
    "timm-mobilenetv3": "blocks.3",
    "timm-convnext": "stages.2",
    "timm-swin": "layers.1",
    "torchvision-resnet": "layer3",
    "torchvision-vgg": "features.17",
    "torchvision-densenet": "features.denseblock3",
    "torchvision-efficientnet": "features.2",
    "torchvision-mobilenetv2": "features.13",
    "torchvision-mobilenetv3": "features.8",
    "torchvision-convnext": "features.3",
    "torchvision-swin": "features.3",
}


def earlier_maps(name, net, x):
    seen = []
    where = EARLIER.get(name, "blocks.0" if name.startswith("timm") else "encoder.layers.encoder_layer_0")
    with net.get_submodule(where).register_forward_hook(lambda _, given, output: seen.append(output.clone())):
        net(x)
    if name in EARLIER:
        return seen[0].permute(0, 3, 1, 2) if "swin" in name else seen[0]
    tokens = (net.norm if name.startswith("timm") else net.encoder.ln)(seen[0])
    return tokens[:, -16:].mT.unflatten(2, (4, 4))


@pytest.mark.parametrize("name", NETWORKS)
def test_layers_come_in_the_order_asked_for(name, device):
    net = network(name).to(device)
    backbone = Backbone(net, (-1, -2))
    x = torch.randn(2, 3, SIDE, SIDE if backbone.fixed_size else 96, device=device)
    expected = [pooled_maps(name, net, x), earlier_maps(name, net, x)]
    assert backbone.channels == [maps.shape[1] for maps in expected]
    assert backbone.fixed_size == ("vit" in name or name == "timm-swin")
    assert_close(backbone(x), expected, atol=1e-4, rtol=1e-4)
    assert_close(torch.no_grad()(backbone)(x), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_early_layer_keeps_just_the_parameters_that_it_needs(name, device):
    net, x = network(name).to(device), torch.randn(2, 3, SIDE, SIDE, device=device)
    expected = earlier_maps(name, net, x)
    gradients = torch.autograd.grad(expected.sum(), list(net.parameters()), allow_unused=True)
    backbone = Backbone(net, (-2,))
    assert_close(backbone(x), [expected], atol=1e-4, rtol=1e-4)
    assert set(backbone.parameters()) == {p for p, g in zip(net.parameters(), gradients, strict=True) if g is not None}


def test_a_transformer_of_any_size_gets_whole_patches(device):
    net = timm.create_model("vit_tiny_patch16_224", embed_dim=8, depth=1, num_heads=1, dynamic_img_size=True)
    assert Backbone(net.to(device))(torch.randn(1, 3, 50, 90, device=device))[0].shape == (1, 8, 3, 6)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_can_be_built_where_gradients_are_off(context):
    net = network("timm-resnet")
    with context():
        backbone = Backbone(net)
    assert set(backbone.parameters()) == set(net.parameters()) - set(net.fc.parameters())
    assert backbone(backbone.normalize(torch.rand(1, 3, SIDE, SIDE, requires_grad=True)))[0].requires_grad


def test_a_features_only_network_serves():
    net, x = timm.create_model("test_resnet", features_only=True).eval(), torch.randn(1, 3, SIDE, SIDE)
    assert_close(Backbone(net, (1, 3))(x), net(x)[1::2])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"layers=\(5,\) is out of range: this backbone has 5"):
        Backbone(network("timm-resnet"), (5,))
    with pytest.raises(ValueError, match="Flatten does not"):
        Backbone(torch.nn.Flatten())
