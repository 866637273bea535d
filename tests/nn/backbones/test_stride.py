import pytest
import timm
import torch
from torch.testing import assert_close

from ssnet_torch import create_model, load, replace_head, save
from ssnet_torch.nn import Backbone
from ssnet_torch.nn.backbones.stride import with_last_stride
from tests.nn.networks import NETWORKS, SIDE, network
from tests.photos import BACKBONE


@pytest.mark.parametrize("name", [name for name in NETWORKS if "vit" not in name and "swin" not in name])
@torch.no_grad()
def test_only_the_last_map_grows_and_the_original_is_spared(name):
    net, x = network(name), torch.randn(1, 3, SIDE, 96)
    earlier, last = Backbone(with_last_stride(net, 1), (-2, -1))(x)
    expected = Backbone(net, (-2, -1))(x)
    assert_close(earlier, expected[0])
    assert last.shape == (*expected[1].shape[:2], *(2 * side for side in expected[1].shape[2:]))


def test_a_resnet_equals_one_changed_by_hand():
    net, x = network("torchvision-resnet"), torch.randn(1, 3, SIDE, SIDE)
    found = replace_head(net, last_stride=1).forward_features(x)
    net.layer4[0].conv1.stride = net.layer4[0].downsample[0].stride = (1, 1)
    assert_close(found, torch.nn.Sequential(*list(net.children())[:-2])(x))


@pytest.mark.parametrize("recipe", ["salient", "ssnet", "gap", "drop_in", None])
def test_checkpoints_keep_it(recipe, tmp_path):
    if recipe:
        model = create_model(recipe, BACKBONE, pretrained=False, last_stride=1)
    else:
        model = replace_head(timm.create_model(BACKBONE), last_stride=1)
    save(model, tmp_path / "model.ckpt")
    assert load(tmp_path / "model.ckpt").backbone(torch.rand(1, 3, SIDE, SIDE))[-1].shape[2:] == (4, 4)


@pytest.mark.parametrize(
    ("name", "stride", "message"),
    [("timm-vit", 1, "has none"), ("timm-swin", 1, "has none"), ("timm-resnet", 3, "be 1")],
)
def test_mistakes_are_named(name, stride, message):
    with pytest.raises(ValueError, match=message):
        with_last_stride(network(name), stride)
