"""Seeds, augmentation, labels, and the experimenter's options."""

import functools
import itertools
import math

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from ssnet_torch import replace_head
from ssnet_torch.data import ImageSet
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import CLASSES, labelled, write_classes
from tests.training.runs import gap, named, network, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")


def tensors(count=4):
    images, labels = labelled(count)
    return TensorDataset(torch.stack([image[:, :44, :44] / 255 for image in images]), labels)


def first_loss(module, *data):
    run = trainer(max_steps=1)
    run.fit(module, *data)
    return float(run.callback_metrics["train_loss"])


def constant(logits):
    """A module that gives these logits for any image."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(logits)))
    model[2].weight.data.zero_()
    model[2].bias.data = torch.tensor(logits)
    model.pretrained_cfg = {"input_size": (3, 8, 8)}
    return model


def test_the_run_s_seed_draws_the_split_unless_the_data_has_its_own(monkeypatch):
    def held_out(run_seed, **own):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(run_seed))
        data = ImageDataModule(named(CLASSES, 8), val_fraction=0.5, **own)
        data.setup("fit")
        return data.splits["val"].names

    assert held_out(1) != held_out(2) == held_out(1, seed=2)


def test_mixup_in_the_user_s_loader_gives_soft_labels():
    mixup = v2.MixUp(alpha=0.2, num_classes=3)
    loader = DataLoader(tensors(), 6, collate_fn=lambda batch: mixup(*default_collate(batch)))
    module, run = gap(num_classes=3, finetune=True), trainer(max_epochs=1)
    run.fit(module, loader, DataLoader(tensors(), 6))
    assert not module.model.multilabel
    torch.testing.assert_close(run.predict(module, loader)[0].sum(1), torch.ones(6).double())


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0.25, 0.75], -0.25 * math.log(0.2) - 0.75 * math.log(0.8)), ([1.0, 1.0], -math.log(0.5 * 0.8) / 2)],
)
def test_soft_labels_and_several_labels_each_get_their_loss(labels, expected):
    batches = [(torch.rand(1, 3, 8, 8), torch.tensor([labels]))]
    module = ClassifierModule(constant([0, math.log(4)]))
    assert first_loss(module, DataLoader(batches, None)) == pytest.approx(expected)


@pytest.mark.parametrize("option", ["mixup", "cutmix"])
def test_mixing_blends_labels_as_it_blends_pixels(option):
    shades = [torch.full((3, 40 + i, 50), 255 * (i % 2), dtype=torch.uint8) for i in range(8)]
    data = ImageDataModule(ImageSet.from_paths(shades, [0, 1] * 4), batch_size=8, augment=False, **{option: 5.0})
    data.setup("fit")
    (images, labels), again = next(iter(data.train_dataloader())), next(iter(data.train_dataloader()))
    assert ((labels > 0) & (labels < 1)).any() and torch.equal(labels, again[1])
    torch.testing.assert_close(torch.stack(images).float().mean((1, 2, 3)) / 255, labels[:, 1], atol=0.01, rtol=0)
    module = gap(finetune=True)
    assert first_loss(module, ImageDataModule(named(CLASSES), **{option: 1.0})) > 0 and not module.model.multilabel


def test_a_transform_reaches_only_the_gradient_steps(tmp_path):
    data = ImageDataModule(ImageFolder(write_classes(tmp_path, [4, 4])), val_fraction=0.5, transform=v2.RandomCrop(20))
    data.setup("fit")
    assert {image.shape[1:] for images, _ in data.train_dataloader() for image in images} == {(20, 20)}
    assert {image.shape[1:] for images, _ in data.val_dataloader() for image in images} == {(48, 56)}
    with pytest.raises(ValueError, match="give that to ImageDataModule as transform"):
        ImageDataModule(ImageFolder(tmp_path, v2.RandomHorizontalFlip()), val_fraction=0.5).setup("fit")


@pytest.mark.parametrize(
    ("weights", "factors"), [("balanced", (8 / 12, 8 / 4)), ({"down": 3}, (1, 3)), ([2, 0], (2, 0))]
)
def test_class_weights_scale_each_image_s_loss(weights, factors):
    images = named(CLASSES, 6, only=[0, 1]).subset([0, 2, 4, 6, 8, 10, 1, 3])
    expected = (6 * factors[0] * -math.log(0.2) + 2 * factors[1] * -math.log(0.8)) / 8
    module = ClassifierModule(constant([0, math.log(4)]), class_weights=weights)
    assert first_loss(module, ImageDataModule(images)) == pytest.approx(expected)


def test_head_dropout_acts_only_in_training():
    model, dropped = replace_head(network(), num_classes=3, reduce_to=16), []
    module, data = ClassifierModule(model, head_dropout=0.5), ImageDataModule(named(CLASSES), val_fraction=0.25)
    hook = lambda head, inputs, _: dropped.append((head.training, float((inputs[0] == 0).float().mean())))  # noqa: E731
    watch = pl.callbacks.LambdaCallback(on_train_start=lambda *_: model.head.register_forward_hook(hook))
    trainer(max_epochs=1, callbacks=[watch]).fit(module, data)
    assert dropped == [(True, pytest.approx(0.5, abs=0.1)), (False, pytest.approx(0, abs=0.05))]


def test_another_optimiser_keeps_its_rate_and_each_layer_learns_slower_than_the_next():
    module = gap(
        finetune=True,
        optimizer=functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
        scheduler=functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.1),
        layer_decay=0.5,
    )
    run = trainer(max_epochs=1)
    run.fit(module, ImageDataModule(named(CLASSES), batch_size=4))
    rate = {weight: group["lr"] for group in run.optimizers[0].param_groups for weight in group["params"]}
    net = module.model.backbone.net
    layers = [next(layer.parameters()) for layer in (module.model.head, net.layer4, net.layer3, net.layer2)]
    assert [rate[weight] for weight in layers] == pytest.approx([1e-3, 3e-4, 1.5e-4, 7.5e-5])
    assert isinstance(run.optimizers[0], torch.optim.SGD)


class Stream(IterableDataset):
    def __init__(self, endless):
        self.endless = endless

    def __iter__(self):
        return itertools.cycle(tensors()) if self.endless else iter(tensors())


@pytest.mark.parametrize(("endless", "length"), [(False, {"max_epochs": 2}), (True, {"max_steps": 4})])
def test_a_stream_of_unknown_length_is_solved_and_trained_to_the_schedule_s_end(endless, length):
    module, run = gap(num_classes=3, finetune=True), trainer(**length)
    run.fit(module, DataLoader(Stream(endless), 6))
    assert run.global_step == 4 and module.cross_validation["accuracy"] > 0.8
    assert run.optimizers[0].param_groups[0]["lr"] == pytest.approx(0, abs=1e-12)


def test_solving_does_not_use_up_the_first_epoch_of_persistent_workers():
    run = trainer(max_epochs=1)
    run.fit(gap(num_classes=3, finetune=True), DataLoader(tensors(), 6, num_workers=1, persistent_workers=True))
    assert run.global_step == 2
