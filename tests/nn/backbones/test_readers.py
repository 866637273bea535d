"""Class tokens and attention, against what each network computes when it runs as its makers wrote it."""

import pytest
import timm
import torch
from torch.testing import assert_close

from ssnet_torch.nn import Backbone, LayerFeatures
from tests.nn.networks import NETWORKS, SIDE, network, transformers_network

TINY = {"img_size": SIDE, "patch_size": 16, "embed_dim": 16, "depth": 2, "num_heads": 2}
TIMM = ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2", "eva02_tiny_patch14_224", "beit_base_patch16_224"]


@pytest.fixture
def x(device):
    return torch.randn(2, 3, SIDE, SIDE, device=device)


def check(reading, layers, attention):
    """Against each layer's ``(B, N, C)`` tokens, and the last block's ``(B, heads, N, N)`` attention."""
    expected = attention[:, :, 0, -16:].mean(1)
    assert expected.std(1).min() > 0.02 * expected.mean()
    assert_close(reading.tokens, [tokens[:, 0] for tokens in layers], atol=1e-4, rtol=1e-4)
    assert_close([m.flatten(2).mT for m in reading.maps], [tokens[:, -16:] for tokens in layers], atol=1e-4, rtol=1e-4)
    assert_close(reading.attention, expected.view(2, 1, 4, 4))


def fuse(net, fused):
    for block in net.blocks:
        block.attn.fused_attn = fused
    return net


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.parametrize("fused", [True, False])
def test_timms_transformers(name, fused, x, device):
    net, seen = timm.create_model(name, **TINY).to(device).eval(), []
    for parameter in net.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    reading = Backbone(fuse(net, fused), (0, -1), attention=True).read(x)
    for module in (net.blocks[0], net.blocks[1].attn.attn_drop):
        module.register_forward_hook(lambda _, given, output: seen.append(output))
    last = fuse(net, False).forward_features(x)
    check(reading, [net.norm(seen[0]), last], seen[1])


def test_torchvisions_transformer(x, device):
    net, seen = network("torchvision-vit").to(device), []
    reading, block = Backbone(net, (0, -1), attention=True).read(x), net.encoder.layers[1]
    for module in (net.encoder.layers[0], block.ln_1, net.encoder):
        module.register_forward_hook(lambda _, given, output: seen.append(output))
    net(x)
    attention = block.self_attention(*[seen[1]] * 3, average_attn_weights=False)[1]
    check(reading, [net.encoder.ln(seen[0]), seen[2]], attention)


@pytest.mark.parametrize(("kind", "head"), [("dinov2", False), ("dinov2_with_registers", True), ("vit", False)])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_hugging_faces_transformers(kind, head, implementation, x, device):
    net = transformers_network(kind, head).to(device)
    net.set_attn_implementation(implementation)
    reading = Backbone(net, (0, -1), attention=True).read(x)
    net.set_attn_implementation("eager")
    own = net.base_model(x, output_hidden_states=True, output_attentions=True)
    check(reading, [net.base_model.layernorm(own.hidden_states[1]), own.last_hidden_state], own.attentions[-1])


def test_hugging_faces_resnet(x, device):
    net = transformers_network("resnet", head=True).to(device)
    reading, own = Backbone(net, (-2, -1), attention=True).read(x), net.resnet(x, output_hidden_states=True)
    assert_close(reading.maps, [own.hidden_states[-2], own.last_hidden_state])
    assert (reading.tokens, reading.attention) == ([], None)


def test_without_a_class_token_the_saliency_is_each_cells_energy(x, device):
    net = network("timm-vit-averaged").to(device)
    backbone = Backbone(net, attention=True)
    (cells,) = LayerFeatures(backbone, saliency=True)(x.sigmoid())
    energy = net.forward_features(backbone.normalize(x.sigmoid()))[:, 1:].square().sum(2)
    assert cells.token is None
    assert_close(cells.weight, energy / energy.amax(1, keepdim=True))


def test_swin_with_features_only(x, device):
    net = NETWORKS["timm-swin"][0](features_only=True, out_indices=(0, 1, 2)).to(device).eval()
    backbone = Backbone(net, (0, -1))
    assert backbone.channels == [8, 32]
    assert_close(backbone(x), [maps.permute(0, 3, 1, 2) for maps in net(x)[::2]])


def test_hiera(x, device):
    net = timm.create_model("hiera_tiny_224", img_size=(SIDE, SIDE), embed_dim=4, stages=(1, 1, 1, 1)).to(device).eval()
    (maps,) = Backbone(net)(x)
    assert maps.shape == (2, 32, 2, 2)
    assert_close(maps.mean((2, 3)), net.forward_features(x).mean(1))


@pytest.mark.parametrize("name", ["coat_lite_tiny", "coat_tiny"])
def test_coat(name, x, device):
    net = timm.create_model(name, img_size=SIDE, embed_dims=[8] * 4, serial_depths=[1] * 4).to(device).eval()
    tokens = net.forward_features(x)
    assert_close(Backbone(net)(x)[0].flatten(2).mT, (tokens if "lite" in name else tokens[-1])[:, 1:])


def test_a_network_that_cannot_be_read_says_what_it_needs():
    with pytest.raises(ValueError, match=r"out of Linear .* returns \(B, C, H, W\) maps"):
        Backbone(torch.nn.Linear(5, 5))
