import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ssnet_torch import create_model, fit, load, replace_head, save
from ssnet_torch.data import ImageSet, image_loader
from ssnet_torch.models.fitting import driver
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inference import outputs_for
from tests.photos import CLASSES, labelled
from tests.stored import Stages


def small(recipe="salient", **settings):
    return create_model(recipe, Stages(), 3, scales=[64], **settings)


def photos(count=6, first=0):
    return ImageSet.from_paths(*labelled(count, first), CLASSES)


def images_seen(model, data, **options):
    seen = []
    with model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]))):
        return solve(model, data, **options), sum(seen)


@pytest.mark.parametrize("loader", [False, True])
def test_the_backbone_sees_each_image_once_and_without_room_the_model_is_the_same(loader, monkeypatch):
    monkeypatch.setattr(driver, "STAGE_IMAGES", 11)
    model, data = small(), image_loader(photos(), 4) if loader else photos()
    twin = copy.deepcopy(model)
    assert images_seen(model, data, batch_size=4)[1] == 18
    monkeypatch.setattr(driver, "_ROOM", 1)
    assert images_seen(twin, data, batch_size=4)[1] > 18
    assert_close(twin.state_dict(), model.state_dict())
    assert "forward" not in vars(model.stages[0])


def test_cross_validated_results_are_in_the_order_of_the_set(monkeypatch):
    monkeypatch.setattr(driver, "STAGE_IMAGES", 7)
    solved = solve(small(), data := photos())
    for each in (solved, solved.probe):
        assert each.rows.tolist() == list(range(18))
        assert torch.equal(each.labels, data.labels)
    assert torch.equal(solved.logits.argmax(1), data.labels)


def test_the_probe_beside_a_fit_is_the_recipe_probe():
    model, probe = small(), small("probe")
    probe.backbone.load_state_dict(model.backbone.state_dict())
    assert_close(solve(model, photos()).probe.logits, solve(probe, photos()).logits, atol=1e-2, rtol=1e-2)


def test_dropping_parts_narrows_the_model_and_keeps_its_logits(tmp_path):
    model, images = small(), labelled(1, first=9)[0]
    fit(model, [labelled(2)[0]])
    widths, width = model.last_stage.widths, model.out_features
    kept = {"first_order -1": 3.0, "salient_moments -2": 0.5}
    with torch.no_grad():
        for name, columns in zip(widths, model.head.weight.split(list(widths.values()), dim=1), strict=True):
            columns.mul_(name in kept)
    logits, parameter = model(images), model.head.weight
    model.weigh_parts(kept)
    assert model.head.weight is parameter
    assert model.out_features == 8 + 21 < width
    assert_close(model(images), logits)
    assert_close(model.describe(images).norm(dim=1), torch.ones(3))
    model(images).sum().backward()
    assert all(value.grad is not None for value in model.parameters() if value.requires_grad)

    save(model, tmp_path / "model.ckpt")
    loaded = load(tmp_path / "model.ckpt", Stages())
    assert_close(loaded(images), logits)
    loaded.weigh_parts(loaded.last_stage.prior)
    assert loaded.out_features == width and all(value.requires_grad for value in loaded.parameters())


def test_one_image_a_class_leaves_just_the_probe_and_a_later_fit_has_all_parts_again():
    model = fit(small(), photos(1))
    assert list(model.last_stage.kept_widths) == ["first_order -1"]
    assert len(fit(model, photos()).last_stage.kept_widths) > 1


def test_trained_weights_are_not_fitted_unasked(tmp_path):
    model = replace_head(nn.Conv2d(3, 8, 16, 16), num_classes=3, reduce_to=4)
    save(model, tmp_path / "new.ckpt")
    model(torch.randn(4, 3, 64, 64)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    save(model, tmp_path / "trained.ckpt")
    new, trained = (load(tmp_path / name, nn.Conv2d(3, 8, 16, 16)) for name in ("new.ckpt", "trained.ckpt"))
    assert solve(new, photos(2), keep_trained_head=True) and new.pool.reduce.is_fitted
    assert solve(trained, photos(2), keep_trained_head=True) is None
    assert_close(trained.state_dict(), model.state_dict())
    assert_close(fit(trained, photos(2)).pool.reduce.weight, model.pool.reduce.weight)
    assert fit(trained, photos(2), refit=True).pool.reduce.is_fitted


@pytest.mark.parametrize("recipe", ["salient", "ssnet"])
def test_a_sketched_descriptor_has_unit_length(recipe):
    model = fit(small(recipe, out_features=16), photos(2))
    assert_close(model.describe(labelled(1, first=9)[0]).norm(dim=1), torch.ones(3))


def test_novelty_marks_strangers_survives_saving_and_goes_when_the_head_is_trained(tmp_path):
    model = fit(small(), photos(10))
    save(model, tmp_path / "model.ckpt")
    loaded = load(tmp_path / "model.ckpt", Stages())

    def novelty(images):
        return outputs_for(loaded, images, lambda x: loaded.novelty(loaded.describe(x), loaded(x)))

    assert novelty(photos(5, first=20)).median() < 0.8
    assert novelty(ImageSet.from_paths(torch.rand(3, 3, 48, 56))).min() > 0.95
    model.head.bias.data += 0.1
    save(model, tmp_path / "model.ckpt")
    assert load(tmp_path / "model.ckpt", Stages()).novelty is None
