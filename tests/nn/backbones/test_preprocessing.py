import pytest
import timm
import torch
from torch.testing import assert_close

from ssnet_torch import create_model, fit, replace_head
from ssnet_torch.nn import Backbone
from tests.nn.networks import SIDE, network, transformers_network
from tests.photos import BACKBONE, QUICK, labelled


@pytest.mark.parametrize("pool", ["second_order", "ssnet", "salient"])
@pytest.mark.parametrize(("name", "bands"), [("timm-resnet", 4), ("torchvision-resnet", 1), ("torchvision-resnet", 2)])
def test_a_stem_that_was_replaced(pool, name, bands):
    net = network(name)
    net.conv1 = torch.nn.Conv2d(bands, net.bn1.num_features, 3, 2, 1)
    x = torch.randn(2, bands, SIDE, SIDE, requires_grad=True)
    replace_head(net, pool, 3, reduce_to=4)(x).sin().sum().backward()
    assert x.grad.abs().sum((2, 3)).gt(0).all()


@pytest.mark.parametrize("recipe", ["salient", "ssnet", "gap", "drop_in"])
def test_a_recipe_takes_a_fourth_band(recipe):
    net, x, seen = timm.create_model(BACKBONE, in_chans=4), torch.rand(4, 4, SIDE, SIDE), []
    model = fit(create_model(recipe, net, 2, **QUICK[recipe]), [(x, torch.arange(4) % 2)], progress=False)
    model.backbone.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert model(x).isfinite().all()
    mean, std = (torch.tensor(net.pretrained_cfg[key])[[0, 1, 2, 0], None, None] for key in ("mean", "std"))
    assert_close(seen, [(x - mean) / std])
    with pytest.raises(ValueError, match="takes images of 4 channels, and these have 3"):
        model(x[:, :3])


def test_a_grey_network_takes_grey_or_colour_images():
    net, images = timm.create_model(BACKBONE, in_chans=1).eval(), torch.rand(2, 3, SIDE, SIDE)
    model, grey = create_model("gap", net, scales=[SIDE], alpha=1.0), images.mean(1, keepdim=True)
    expected = net.forward_features((grey - net.pretrained_cfg["mean"][0]) / net.pretrained_cfg["std"][0]).mean((2, 3))
    assert_close([model(images), model(grey)], [torch.nn.functional.normalize(expected)] * 2)
    assert fit(replace_head(net, num_classes=3, reduce_to=4), [labelled(2)], progress=False).head.is_trained


def test_a_transformers_model_is_fed_as_its_image_processor_says(tmp_path):
    import transformers

    transformers_network("vit").save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 48, "width": 48}, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path)
    backbone, image = Backbone(transformers.AutoModel.from_pretrained(tmp_path)), torch.randint(256, (3, 48, 48)).byte()
    assert backbone.usual_size == 48
    assert_close(backbone.normalize(image[None] / 255), processor(image, return_tensors="pt").pixel_values)
