import itertools
import re

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from ssnet_torch import create_model, fit, load, replace_head
from ssnet_torch.data import ImageSet, image_loader
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import BACKBONE, CLASSES, SMALL, labelled, write_classes, write_splits
from tests.training.runs import gap, network, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")


def small(**options):
    return ClassifierModule("ssnet", BACKBONE, SMALL, pretrained=False, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("photos"))


def test_a_frozen_run_is_fit_without_gradient_steps(root, tmp_path):
    module, data, run = small(), ImageDataModule(root), trainer(max_epochs=5)
    torch.manual_seed(0)
    run.fit(module, data)
    torch.manual_seed(0)
    expected = fit(create_model("ssnet", BACKBONE, 3, pretrained=False, **SMALL), image_loader(data.splits["train"], 5))
    images = labelled(2, first=70)[0]
    torch.testing.assert_close(module.eval()(images), expected(images), atol=2e-2, rtol=1e-2)
    assert (run.global_step, run.optimizers, module.model.training) == (0, [], False)
    assert run.callback_metrics["val_accuracy"] == 1

    run.save_checkpoint(tmp_path / "run.ckpt")
    for restored in (load(tmp_path / "run.ckpt"), ClassifierModule.load_from_checkpoint(tmp_path / "run.ckpt").model):
        assert restored.classes == CLASSES
        torch.testing.assert_close(restored.cpu().eval()(images), module(images), atol=1e-3, rtol=1e-3)

    one_class = ImageDataModule(write_classes(tmp_path / "last class", [0, 0, 3], first=90))
    assert trainer().test(module, one_class, verbose=False)[0]["test_accuracy"] == 1


@pytest.mark.parametrize(("folder", "monitor"), [(".", "val_loss"), ("train", None)])
def test_lightning_saves_a_frozen_run_and_its_trainer_stays_as_it_was(root, folder, monitor, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor=monitor)
    run = trainer(callbacks=[saver], enable_checkpointing=True, enable_progress_bar=True)
    run.fit(gap(), ImageDataModule(root / folder))
    assert [str(path) for path in tmp_path.iterdir()] == [saver.best_model_path]
    assert run.test(datamodule=ImageDataModule(root), ckpt_path="best", verbose=False)[0]["test_accuracy"] == 1
    assert (run.limit_train_batches, run.num_sanity_val_steps) == (1.0, 2)


def test_data_without_a_validation_split_draws_no_warning(root, recwarn):
    module, data, run = small(), ImageDataModule(root / "train"), trainer(max_epochs=1)
    run.fit(module, data)
    assert [str(w.message) for w in recwarn if not re.search("LeafSpec|many workers", str(w.message))] == []
    with pytest.raises(ValueError, match="val_fraction"):
        run.validate(module, data)
    run = trainer(max_epochs=1)
    run.fit(module, ImageDataModule(root))
    assert run.callback_metrics["val_images"] == 5


def test_the_summary_shows_a_model_in_training(root):
    modes = []
    summary = pl.callbacks.LambdaCallback(on_fit_start=lambda _, module: modes.append(module.model.training))
    trainer(max_epochs=1, callbacks=[summary]).fit(gap(finetune=True), ImageDataModule(root))
    assert modes == [True]


def test_the_backbone_trains_only_after_its_frozen_epochs(root):
    class Watch(pl.Callback):
        def on_train_epoch_start(self, _, module):
            states.append({key: value.clone() for key, value in module.model.state_dict().items()})

    states = []
    trainer(max_epochs=3, callbacks=[Watch()], precision="bf16-mixed").fit(
        small(finetune=True, freeze_epochs=1, freeze_norm=True), ImageDataModule(root, batch_size=9)
    )
    changed = [{key for key in a if not torch.equal(a[key], b[key])} for a, b in itertools.pairwise(states)]
    assert "head.weight" in changed[0]
    assert not any("backbone" in key for key in changed[0])
    assert any(key.endswith("net.conv1.0.weight") for key in changed[1])
    assert not any("running_mean" in key for key in changed[1])


@pytest.mark.parametrize("swapped", [False, True])
def test_a_module_of_the_user_s_own_is_given_normalised_batches(root, swapped):
    model = replace_head(network(), reduce_to=8) if swapped else network()
    module = ClassifierModule(model, freeze_norm=True, lr=1e-6, refit=True)
    run = trainer(max_epochs=1)
    run.fit(module, ImageDataModule(root))
    assert run.callback_metrics["val_accuracy"] == 1


def test_plain_loaders_and_several_labels():
    images, labels = labelled(8, first=1)
    images, labels = torch.stack([image[:, :44, :44] for image in images]), torch.eye(3)[labels]
    labels = torch.cat([labels, labels[:, :2].sum(1, keepdim=True)], dim=1)
    loader = DataLoader(TensorDataset(images, labels), batch_size=8)
    module, run = small(num_classes=4, finetune=True, freeze_norm=True), trainer(max_epochs=1)
    run.fit(module, loader, loader)
    assert run.callback_metrics["val_map"] > 0.95
    assert torch.equal(torch.cat(run.predict(module, loader)) > 0.5, labels.bool())


def test_augmentation_depends_on_the_seed_and_epoch_but_not_on_workers():
    def epoch(number, workers):
        data = ImageDataModule(ImageSet.from_paths(*labelled(2)), batch_size=3, num_workers=workers)
        data.setup("fit")
        loader = data.train_dataloader()
        loader.sampler.set_epoch(number)
        return [(tuple(image.shape), int(image.sum())) for images, _ in loader for image in images]

    assert epoch(0, workers=0) == epoch(0, workers=2)
    assert set(epoch(0, workers=0)) != set(epoch(1, workers=0))
