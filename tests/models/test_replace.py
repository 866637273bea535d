import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from torch.testing import assert_close

from ssnet_torch import create_model, fit, load, nn, replace_head, save
from ssnet_torch.data import image_loader, open_data
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.recipes.pools import POOLS
from tests.nn.networks import NETWORKS, SIDE, network, pooled_maps
from tests.photos import CLASSES, write_classes

each_network = pytest.mark.parametrize("name", NETWORKS)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, SIDE, SIDE, device=device)


def lacking_gradients(model, x):
    model.train()(x).square().sum().backward()
    trainable = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return [name for name, grad in trainable.items() if grad is None or not grad.isfinite().all()]


@each_network
def test_the_pool_gets_the_maps_that_the_old_one_got(name, x, device):
    net = network(name).to(device)
    model, expected = replace_head(net, reduce_to=8), pooled_maps(name, net, x)
    assert expected.std((2, 3)).mean() > 1e-2
    assert_close(model.forward_features(x), expected, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(model(x), model.head(model.pool(expected)), atol=1e-3, rtol=1e-3)
    assert (model.num_features, model.num_classes) == (expected.shape[1], 5)


@each_network
def test_training_reaches_every_parameter_and_spares_the_original(name, x, device):
    net = network(name).to(device)
    before, structure = copy.deepcopy(net.state_dict()), repr(net)
    model = replace_head(net, num_classes=3, reduce_to=8)
    assert not lacking_gradients(model, x)
    assert next(model.backbone.parameters()).grad.any()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert repr(net) == structure and not any(part.training for part in net.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in net.parameters())


@each_network
def test_copies_and_checkpoints_give_the_same_logits(name, tmp_path):
    model, x = replace_head(network(name), num_classes=3, reduce_to=8), torch.randn(2, 3, SIDE, SIDE)
    with torch.no_grad():
        next(model.backbone.parameters()).mul_(2)
    save(model, tmp_path / "model.ckpt")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load(tmp_path / "model.ckpt", network(name))):
        assert_close(twin(x), model(x))


@pytest.mark.parametrize("name", ["timm-vit-distilled", "timm-efficientnet", "torchvision-vit", "torchvision-swin"])
def test_timms_conventions(name, x, device):
    net = network(name).to(device)
    model = replace_head(net, num_classes=3, reduce_to=8)
    maps = model.forward_features(x)
    descriptors = model.forward_head(maps, pre_logits=True)
    assert descriptors.shape == (2, model.head_hidden_size)
    assert_close([model.forward_head(maps), model.get_classifier()(descriptors)], [model(x)] * 2)
    assert model.get_submodule(model.pretrained_cfg["classifier"]) is model.get_classifier()

    config = timm.data.resolve_data_config({}, model=model)
    if name.startswith("timm"):
        assert config == timm.data.resolve_data_config({}, model=net)
        assert isinstance(model.get_submodule(model.pretrained_cfg["first_conv"]), torch.nn.Conv2d)
    else:
        assert config["input_size"] == ((3, SIDE, SIDE) if "vit" in name else (3, 224, 224))
        assert config["mean"] == timm.data.IMAGENET_DEFAULT_MEAN

    model.reset_classifier(7)
    assert model(x).shape == (2, model.num_classes) == (2, 7)
    model.reset_classifier(0)
    assert_close(model(x), descriptors)


@pytest.mark.parametrize("name", ["timm-swin", "timm-convnext", "timm-vit-registers"])
def test_maps_as_high_and_wide_as_they_are_deep(name, device):
    settings = {
        "timm-swin": {"embed_dim": 1, "num_heads": [1, 1, 1]},
        "timm-convnext": {"dims": (4, 4, 4, 4)},
        "timm-vit-registers": {"embed_dim": 4},
    }
    net = NETWORKS[name][0](**settings[name]).to(device).eval()
    x = torch.randn(4, 3, *[2 * SIDE if name == "timm-convnext" else SIDE] * 2, device=device)
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter)
    maps = replace_head(net).forward_features(x)
    assert maps.shape == (4, 4, 4, 4)
    assert_close(maps, pooled_maps(name, net, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pool", POOLS)
def test_each_named_pool_fits_trains_and_loads(pool, tmp_path, device):
    model = replace_head(timm.create_model("test_resnet").to(device), pool, 2)
    x, labels = torch.randn(24, 3, SIDE, SIDE, device=device), torch.arange(24, device=device) % 2
    x[:, 0] += labels[:, None, None]
    assert type(model.pool) is (nn.Branches if pool == "salient" else POOLS[pool])
    assert not lacking_gradients(model, x)
    fit(model, [(x, labels)], progress=False)
    assert model.eval()(x).argmax(1).tolist() == labels.tolist()
    save(model, tmp_path / "model.ckpt")
    assert_close(load(tmp_path / "model.ckpt").to(device)(x), model(x))


@pytest.fixture
def ssnet(x, device):
    """A model with superpixels, and its logits worked out from the images before they were normalised."""
    net = network("timm-vit").to(device)
    model, images = replace_head(net, "ssnet", 3, reduce_to=8, num_regions=9), torch.rand(2, 3, 3, 3, device=device)
    images = F.interpolate(images, SIDE)
    x.copy_(2 * images - 1)
    maps = pooled_maps("timm-vit", net, x)
    logits = model.head(model.pool(maps, None, *nn.Superpixels(9)(images)))
    assert (logits - model.head(model.pool(maps))).abs().max() > 0.1
    return model, logits


def test_ssnet_pools_over_the_images_superpixels(ssnet, x):
    model, expected = ssnet
    assert_close([model(x), model.forward_head(model.forward_features(x))], [expected] * 2, atol=1e-4, rtol=0)
    assert_close(torch.export.export(model, (x.flip(0),)).module()(x), expected, atol=1e-4, rtol=0)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_close(model(x), expected, atol=0.02, rtol=0)
    assert_close(model.bfloat16()(x.bfloat16()), expected, atol=0.02, rtol=0)


def test_ssnet_keeps_its_superpixels_when_compiled(ssnet, x):
    model, expected = ssnet
    torch.compiler.reset()
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert_close(logits, expected, atol=0.02, rtol=0)
    first = next(model.parameters())
    found, wanted = (torch.autograd.grad(y.sum(), first)[0].flatten() for y in (logits, model(x)))
    assert F.cosine_similarity(found, wanted, dim=0) > 0.99
    maps = torch.compile(model.forward_features, fullgraph=True, backend="eager")(x)
    assert_close(model.forward_head(maps), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pool", ["ssnet", "salient"])
@pytest.mark.parametrize("name", ["timm-vit-registers", "timm-resnet"])
def test_the_recipe_drop_in_is_the_same_model(pool, name, device):
    net, images = network(name).to(device), F.interpolate(torch.rand(2, 3, 5, 5, device=device), SIDE)
    model = replace_head(net, pool, 3, reduce_to=8)
    recipe = create_model("drop_in", net, 3, pool=pool, pool_settings={"reduce_to": 8}, size=SIDE)
    recipe.stages.pool.load_state_dict(model.pool.state_dict())
    recipe.head.load_state_dict(model.head.state_dict())
    x = (images - model.backbone.mean) / model.backbone.std
    assert recipe.blueprint["settings"]["pool_settings"] == model.blueprint["settings"]
    assert_close(recipe(images), model(x), atol=1e-4, rtol=0)
    maps = model.forward_features(x)
    assert maps.shape[1] == model.num_features
    for passed_on in (maps.detach(), torch.from_numpy(maps.detach().cpu().numpy()).to(device), maps.flip(0).flip(0)):
        assert_close(model.forward_head(passed_on), model(x))


def salient(name, as_recipe, x):
    net, settings = network(name).to(x.device), {"reduce_to": 4, "iterations": 1}
    if as_recipe:
        return fit(create_model("salient", net, 3, scales=[SIDE], **settings), [x], progress=False)
    return replace_head(net, "salient", 3, **settings)


@pytest.mark.parametrize(("name", "as_recipe"), [("timm-vit-registers", True), ("torchvision-convnext", False)])
def test_salient_compiles_whole(name, as_recipe, device):
    model = salient(name, as_recipe, x := torch.rand(5, 3, SIDE, SIDE, device=device))
    torch.compiler.reset()
    found, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x)
    gradients = [torch.autograd.grad(y.sin().sum(), next(model.parameters())) for y in (found, expected)]
    assert_close([found, gradients[0]], [expected, gradients[1]], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "as_recipe"), [("timm-vit-registers", False), ("torchvision-densenet", True)])
def test_salient_exports_with_a_dynamic_batch(name, as_recipe, device):
    model = salient(name, as_recipe, x := torch.rand(5, 3, SIDE, SIDE, device=device))
    program = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(program.module()(x), model(x), atol=1e-4, rtol=0)


def test_frozen_parts_stay_frozen(device):
    net = network("timm-resnet").to(device).train()
    net.bn1.eval().requires_grad_(False)
    model = replace_head(net)
    assert model.training and model.backbone.net.layer1.training and not model.backbone.net.bn1.training
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == [
        f"backbone.net.bn1.{name}" for name in ("weight", "bias")
    ]


@pytest.mark.parametrize("pool", ["second_order", "ssnet"])
def test_a_network_for_grey_images(pool, x, device):
    model = replace_head(timm.create_model("test_resnet", in_chans=1).to(device), pool, 3)
    assert not lacking_gradients(model, x[:, :1])


@pytest.mark.parametrize("name", ["timm-vit-registers", "timm-convnext", "timm-resnet", "timm-swin"])
def test_timms_optimiser_makes_the_originals_groups(name):
    def rates(model):
        names = {parameter: key.removeprefix("backbone.net.") for key, parameter in model.named_parameters()}
        groups = create_optimizer_v2(model, "adamw", weight_decay=0.1, layer_decay=0.5).param_groups
        return {names[p]: (group["lr_scale"], group["weight_decay"]) for group in groups for p in group["params"]}

    net = network(name)
    own, found = rates(net), rates(replace_head(net, "gem"))
    assert (found.pop("head.weight"), found.pop("head.bias"), found.pop("pool.p")) == ((1, 0.1), (1, 0), (1, 0))
    assert found.items() <= own.items() and len(set(found.values())) > 4


@pytest.mark.parametrize("name", ["timm-vit", "timm-resnet", "timm-convnext"])
def test_the_originals_drop_rate_applies_in_training(name, x, device):
    model, seen = replace_head(NETWORKS[name][0](drop_rate=0.5).to(device), num_classes=3, reduce_to=16), []
    model.head.register_forward_pre_hook(lambda _, given: seen.append((given[0] == 0).float().mean().item()))
    model.train()(x), model.eval()(x)
    assert seen == pytest.approx([0.5, 0], abs=0.1)


@pytest.mark.parametrize(("name", "pool"), [("timm-vit", "salient"), ("timm-vit", "gem"), ("timm-resnet", "salient")])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_gradient_checkpointing(name, pool, reentrant, before, x, device, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", reentrant)
    net = network(name).to(device)
    plain = replace_head(net, pool, 3)
    net.set_grad_checkpointing(before)
    model, runs = replace_head(net, pool, 3), []
    model.load_state_dict(plain.state_dict())
    if not before:
        model.set_grad_checkpointing()
    inner = model.backbone.net.blocks[0].norm1 if "vit" in name else model.backbone.net.layer1[0].conv1
    inner.register_forward_pre_hook(lambda *_: runs.append(1))
    assert not lacking_gradients(model, x) and not lacking_gradients(plain, x) and len(runs) == 2
    gradients = [{key: parameter.grad for key, parameter in one.named_parameters()} for one in (model, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("targets", "options"), [(["head"], {}), ("all-linear", {}), ("all-linear", {"use_dora": True})]
)
@pytest.mark.parametrize("as_recipe", [False, True])
def test_lora_merges_to_the_same_logits(targets, options, as_recipe, tmp_path):
    import peft

    net, x = network("timm-vit"), torch.rand(2, 3, SIDE, SIDE)
    model = create_model("probe", net, 3) if as_recipe else replace_head(net, num_classes=3, reduce_to=8)
    before = model(x)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options)).eval()
    assert_close(adapted(x), before)
    for parameter in adapted.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter) * parameter.requires_grad)
    expected = adapted(x)
    assert (expected - before).abs().max() > 0.05
    assert_close(model.head(model.describe(x)), expected)
    save(merged := adapted.merge_and_unload(), tmp_path / "model.ckpt")
    assert_close([merged(x), load(tmp_path / "model.ckpt")(x)], [expected] * 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["timm-vit", "timm-resnet"])
def test_fitting_to_a_loader_of_image_files(name, tmp_path):
    """The transformer was built for another size than its ``pretrained_cfg`` has."""
    loader = image_loader(open_data(write_classes(tmp_path, [4, 4, 4]))["train"], batch_size=5)
    model = fit(replace_head(network(name), num_classes=3, reduce_to=8), loader, progress=False)
    images, labels = zip(*loader.dataset, strict=True)
    assert model.classes == CLASSES
    assert model(prepare(model, list(images))).argmax(1).tolist() == list(labels)


def test_built_on_the_meta_device(x, device):
    model = replace_head(network("timm-vit-registers").to(device), "salient", 3)
    with torch.device("meta"):
        twin = replace_head(NETWORKS["timm-vit-registers"][0](), "salient", 3)
    twin.load_state_dict(model.state_dict(), assign=True)
    assert_close(twin.eval()(x), model(x))


def test_a_pool_of_ones_own(tmp_path):
    net, x = network("torchvision-convnext").double(), torch.randn(2, 3, SIDE, SIDE, dtype=torch.float64)
    model = replace_head(net, nn.VLADPool(16, 4, 3), 0)
    assert_close(model(x), model.pool(pooled_maps("torchvision-convnext", net, x)))
    save(model, tmp_path / "model.ckpt")
    assert_close(load(tmp_path / "model.ckpt", net, nn.VLADPool(16, 4, 3))(x), model(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pool": "mean"}, "The pools are second_order"),
        ({"reduce": 8}, "It has reduce_to"),
        ({"pool": "ssnet", "reduce": 8}, "It has reduce_to"),
        ({"pool": torch.nn.Flatten()}, "must have out_features"),
        ({"pool": nn.SecondOrderPool(3)}, "has 3 in_channels, but the network's maps have 16"),
        ({"num_classes": -1}, "num_classes"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        replace_head(network("torchvision-convnext"), **settings)
