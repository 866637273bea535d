"""A checkpoint builds its backbone again by itself, and follows no name or address that it holds."""

import shutil

import pytest
import timm
import torch
from torch.testing import assert_close

from ssnet_torch import create_model, load, replace_head, save
from tests.nn.networks import NETWORKS, SIDE, network, transformers_network

TINY_VIT = {"embed_dim": 16, "depth": 3, "num_heads": 4}


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        save(model, tmp_path / "model.ckpt")
        return load(tmp_path / "model.ckpt")

    return reload


def test_timms_arguments_are_kept(reloaded):
    net = timm.create_model("vit_tiny_patch16_224", img_size=96, drop_path_rate=0.1, drop_rate=0.2, **TINY_VIT)
    model, x = replace_head(net, reduce_to=4, num_classes=3).eval(), torch.randn(2, 3, 96, 96)
    twin = reloaded(reloaded(model))
    assert_close(twin(x), model(x))
    assert (twin.backbone.net.blocks[-1].drop_path1.drop_prob, twin.drop_rate) == pytest.approx((0.1, 0.2))


@pytest.mark.parametrize("name", [name for name in NETWORKS if name.startswith("timm") and name != "timm-vgg"])
def test_each_family_of_timms(name, reloaded):
    model, x = create_model("gap", network(name), scales=[SIDE]), torch.rand(2, 3, SIDE, SIDE)
    assert_close(reloaded(model)(x), model(x))


@pytest.mark.parametrize("change", ["heads", "module", "class"])
def test_a_network_that_its_arguments_do_not_describe_is_asked_for(change, reloaded):
    net = timm.create_model("vit_tiny_patch16_224", **TINY_VIT, act_layer=torch.nn.ReLU if change == "class" else None)
    if change == "heads":
        net.blocks[0].attn.num_heads, net.blocks[0].attn.head_dim = 2, 8
    elif change == "module":
        net.blocks[0].mlp.act = torch.nn.Tanh()
    with pytest.raises(ValueError, match="pass it again"):
        reloaded(replace_head(net, "gem"))


@pytest.mark.parametrize(
    ("kind", "head"), [("dinov2", True), ("vit", True), ("vit", False), ("resnet", True), ("swin", False)]
)
def test_transformers_models_train_and_load(kind, head, reloaded):
    model, x = replace_head(transformers_network(kind, head), "salient", reduce_to=4), torch.randn(2, 3, SIDE, SIDE)
    assert model.num_classes == 5 * head
    assert_close(reloaded(model)(x), model(x))
    model.set_grad_checkpointing(kind != "resnet")
    model.train()(x).sin().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("source", ["local-dir:", "hf-hub:", "transformers/"])
def test_a_backbone_from_an_address_loads_once_that_is_gone(source, tmp_path, monkeypatch, reloaded):
    folder, x = tmp_path / "published", torch.rand(2, 3, SIDE, SIDE)
    if source == "transformers/":
        (net := transformers_network("dinov2")).save_pretrained(folder)
    else:
        net = timm.create_model("vit_tiny_patch16_224", img_size=SIDE, **TINY_VIT).eval()
        timm.models._hub.save_for_hf(net, folder, safe_serialization=True)
        monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(folder / filename))
    place = "someone/model" if source == "hf-hub:" else folder
    model = create_model("probe", f"{source}{place}", scales=[SIDE])
    inputs = model.backbone.normalize(x)
    tokens = net(inputs).last_hidden_state if source == "transformers/" else net.forward_features(inputs)
    shutil.rmtree(folder)
    assert_close([model(x), reloaded(model)(x)], [torch.nn.functional.normalize(tokens[:, 0])] * 2)


@pytest.mark.parametrize("source", ["local-dir:", "transformers/"])
def test_a_folder_without_a_model_is_named(source, tmp_path):
    with pytest.raises(OSError, match="Could not load the backbone"):
        create_model("gap", f"{source}{tmp_path}")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("local-dir:FOLDER", None),
        ("local-dir:FOLDER", {}),
        ("transformers/FOLDER", None),
        ("test_resnet", {"checkpoint_path": "FOLDER"}),
        ("test_resnet", {"pretrained_cfg_overlay": {"file": "FOLDER"}}),
        ("transformers/vit", {"attn_implementation": "eager"}),
        ("transformers/vit", {"auto_map": {}}),
        ("transformers/timm_backbone", {"backbone": "test_resnet"}),
    ],
)
def test_a_stored_backbone_cannot_point_elsewhere(name, arguments, tmp_path):
    path = tmp_path / "model.ckpt"
    save(create_model("gap", "test_resnet", pretrained=False), path)
    checkpoint = torch.load(path)
    stored = {"backbone": name.replace("FOLDER", str(tmp_path)), "backbone_arguments": arguments}
    checkpoint["ssnet_torch"]["blueprint"] |= stored
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="no plain architecture"):
        load(path)
