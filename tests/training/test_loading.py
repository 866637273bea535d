"""What goes wrong only with loader workers, a gradient scaler or the user's own parts, as is usual on a GPU."""

import pickle

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import MixedPrecision
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from ssnet_torch import create_model, fit, replace_head, save
from ssnet_torch.data import collate, open_data
from ssnet_torch.nn import SecondOrderPool
from ssnet_torch.training import ClassifierModule, ImageDataModule, evaluate
from tests.photos import BACKBONE, CLASSES, labelled, write_classes, write_splits
from tests.training.runs import gap, named, network, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")


@pytest.mark.parametrize(("names", "own"), [(CLASSES, False), ("012", False), (CLASSES, True)])
def test_workers_get_labels_that_are_matched_to_the_model_s_classes(names, own, tmp_path):
    def make():
        return ClassifierModule(network(), finetune=False) if own else gap()

    run = trainer(max_epochs=1)
    run.fit(make(), ImageDataModule(named(names)))
    run.save_checkpoint(tmp_path / "run.ckpt")
    last_class = ImageDataModule(named(names, first=50, only=[2]), num_workers=1)
    assert trainer().test(make(), last_class, ckpt_path=tmp_path / "run.ckpt", verbose=False)[0]["test_accuracy"] == 1


def test_a_resumed_run_s_workers_start_at_its_epoch(tmp_path):
    class Watch(pl.Callback):
        def on_train_batch_start(self, run, module, batch, index):
            seen[-1].append([int(image.sum()) for image in batch[0]])

    seen = []
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        seen.append([])
        callbacks = [Watch(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        data = ImageDataModule(named(CLASSES, 2), num_workers=1)
        trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True).fit(
            gap(finetune=True), data, ckpt_path=resume
        )
    assert seen[1] == seen[0][1:] != seen[0][:1]


def test_the_training_loader_can_be_sent_to_spawned_workers(tmp_path):
    data = ImageDataModule(write_classes(tmp_path, [2, 2]))
    data.setup("fit")
    loader = data.train_dataloader()
    dataset, join = pickle.loads(pickle.dumps((loader.dataset, loader.collate_fn)))
    torch.testing.assert_close(join([dataset[key] for key in loader.sampler]), next(iter(loader)))


def test_a_frozen_run_takes_a_gradient_scaler_and_clipping(device):
    scaled = MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))
    run = trainer(accelerator=device.type, plugins=[scaled], gradient_clip_val=1)
    run.fit(gap(), ImageDataModule(named(CLASSES), val_fraction=0.25))
    assert run.global_step == 0 and run.callback_metrics["val_accuracy"] == 1


def test_a_backbone_that_the_user_froze_keeps_its_statistics():
    model = replace_head(network().requires_grad_(False), num_classes=3, reduce_to=4)
    before = {key: value.clone() for key, value in model.backbone.state_dict().items()}
    trainer(max_epochs=1).fit(ClassifierModule(model), ImageDataModule(named(CLASSES, 2)))
    torch.testing.assert_close(dict(model.backbone.state_dict()), before, atol=0, rtol=0)


def test_lightning_loads_what_save_wrote(tmp_path):
    model, images = create_model("gap", BACKBONE, 3, pretrained=False), labelled(1)[0]
    save(model, tmp_path / "model.ckpt")
    torch.testing.assert_close(ClassifierModule.load_from_checkpoint(tmp_path / "model.ckpt")(images), model(images))


def test_shuffled_batches_keep_their_labels():
    def logits(shuffle):
        torch.manual_seed(0)
        model = create_model("ssnet", BACKBONE, 3, pretrained=False, scales=[48], reduce_to=4)
        return fit(model, DataLoader(named(CLASSES), 5, shuffle, collate_fn=collate))(labelled(1, first=50)[0])

    torch.testing.assert_close(logits(True), logits(False), atol=5e-2, rtol=1e-2)


def test_a_head_solved_under_autocast_is_used_at_once():
    labels = torch.arange(20) % 2
    maps = torch.randn(20, 3, 5, 5)
    maps[:, 1] = maps[:, 0] * (2 * labels - 1)[:, None, None]
    model = torch.nn.Sequential(SecondOrderPool(3), torch.nn.Linear(6, 2))
    with torch.autocast("cpu"):
        inside = fit(model, [(maps, labels)])(maps)
    torch.testing.assert_close(inside.float(), model(maps), atol=0.2, rtol=0.05)


def test_torch_datasets_serve_for_training_and_evaluation(tmp_path):
    splits = {name: ImageFolder(write_splits(tmp_path) / name) for name in ("train", "val", "test")}
    run, module, data = trainer(max_epochs=1), gap(), ImageDataModule(splits)
    run.fit(module, data)
    assert module.model.classes == CLASSES and run.callback_metrics["val_accuracy"] == 1
    options = {"pretrained": False, "settings": {"scales": [48]}}
    for source, protocol, count in [(splits, {}, 1), (splits["train"], {"folds": 3}, 3)]:
        (result,) = evaluate(source, ["gap"], BACKBONE, **protocol, **options)
        assert len(result.runs) == count and result.summary()["accuracy"]["mean"] > 0.8


def test_a_dataset_that_normalises_its_images_is_refused_at_the_start():
    images = v2.Normalize([0.5] * 3, [0.2] * 3)(torch.rand(4, 3, 8, 8))
    with pytest.raises(ValueError, match="normalised already"):
        open_data(TensorDataset(images, torch.tensor([0, 0, 1, 1])))
