"""What was trained, saved or named before is neither lost nor mixed up."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging

from ssnet_torch import create_model, load, replace_head, save
from ssnet_torch.training import ClassifierModule, ImageDataModule
from tests.photos import BACKBONE, CLASSES, labelled
from tests.stored import FOLDER, Stages
from tests.training.runs import gap, named, network, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning")
STILL = {"lr": 0, "backbone_lr": 0, "freeze_norm": True}


def trained_by_hand():
    model = replace_head(network(), num_classes=3, reduce_to=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.nn.functional.cross_entropy(model(torch.randn(3, 3, 48, 48)), torch.arange(3)).backward()
    optimizer.step()
    return model


def test_trained_weights_are_refitted_only_when_asked(tmp_path):
    save(model := trained_by_hand(), tmp_path / "model.ckpt")
    for refit in (False, True):
        module = ClassifierModule(load(tmp_path / "model.ckpt"), refit=refit, **STILL)
        trainer(max_steps=1).fit(module, ImageDataModule(named(CLASSES, 2)))
        same = [torch.equal(a, b) for a, b in zip(module.model.parameters(), model.parameters(), strict=True)]
        assert all(same) != refit and module.model.classes == CLASSES
    assert ClassifierModule.load_from_checkpoint(tmp_path / "model.ckpt").finetune


@pytest.mark.parametrize("finetune", [None, False])
def test_a_foreign_module_keeps_its_head_if_it_is_to_be_trained(finetune):
    before = copy.deepcopy(model := network())
    trainer(max_steps=1).fit(ClassifierModule(model, finetune=finetune, **STILL), ImageDataModule(named(CLASSES, 2)))
    assert torch.equal(model.fc.weight, before.fc.weight) == (finetune is None)


def test_classes_are_matched_by_name_and_never_by_position():
    module = gap()
    trainer().fit(module, ImageDataModule(named("01", only=[0, 1])))
    with pytest.raises(ValueError, match="Unknown class 'defect', 'negative'"):
        trainer().test(module, ImageDataModule(named(["defect", "negative"], only=[0, 1])))
    trainer().fit(module, ImageDataModule(named(["x", "y"], only=[0, 1])))
    assert module.model.classes == ["x", "y"]

    tuned = ClassifierModule(module.model)
    with pytest.raises(ValueError, match="refit=True"):
        trainer(max_steps=1).fit(tuned, ImageDataModule(named(["a", "b"], only=[0, 1])))
    assert module.model.classes == ["x", "y"]


def test_a_kept_head_trains_on_some_of_its_classes():
    trainer().fit(module := gap(), ImageDataModule(named(CLASSES)))
    run = trainer(max_steps=1)
    run.fit(ClassifierModule(module.model, **STILL), ImageDataModule(named(CLASSES, only=[1, 2]), augment=False))
    assert module.model.classes == CLASSES and run.callback_metrics["train_loss"] < 0.5


def test_a_released_run_resumes_with_its_optimiser():
    path, steps = FOLDER / "ssnet_trained.ckpt", []
    module = ClassifierModule(load(path, backbone=Stages()))
    before = module.model.head.weight.clone()
    watch = pl.callbacks.LambdaCallback(on_train_batch_start=lambda run, *_: steps.append(run.global_step))
    run = trainer(max_epochs=2, callbacks=[watch])
    run.fit(module, ImageDataModule(named(CLASSES), batch_size=6), ckpt_path=path)
    assert steps == [2, 3] and not torch.equal(module.model.head.weight, before)
    assert all(state["exp_avg"].shape == weight.shape for weight, state in run.optimizers[0].state.items())
    assert run.optimizers[0].state[module.model.head.weight]["step"] == 4
    assert trainer().test(module, ImageDataModule(named(CLASSES, first=50)), verbose=False)[0]["test_accuracy"] > 0.8


def test_a_checkpoint_s_settings_hold_for_all_that_is_not_given(tmp_path):
    run, data = trainer(max_epochs=1), named(CLASSES, 2)
    run.fit(gap(finetune=True), ImageDataModule(data))
    run.save_checkpoint(tmp_path / "last.ckpt")
    run = trainer(max_epochs=2)
    run.fit(module := ClassifierModule(), ImageDataModule(data), ckpt_path=tmp_path / "last.ckpt")
    assert run.global_step == 2 and module.model.blueprint["settings"]["scales"] == [48]
    with pytest.raises(ValueError, match=r"scales is \[32\], not \[48\]"):
        trainer().fit(
            ClassifierModule(settings={"scales": [32]}), ImageDataModule(data), ckpt_path=tmp_path / "last.ckpt"
        )


def test_stochastic_weight_averaging_gives_the_mean_with_the_frozen_statistics():
    heads, module = [], gap(finetune=True, freeze_norm=True, backbone_lr=1e-7)
    module.build(3)
    for name, buffer in module.named_buffers():
        if name.endswith("running_var"):
            buffer.fill_(0.5)
    watch = pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: heads.append(module.model.head.weight.clone()))
    averaging = StochasticWeightAveraging([1e-7, 1e-7, 1e-2, 1e-2], swa_epoch_start=1, device=None)
    run = trainer(max_epochs=3, callbacks=[watch, averaging])
    run.fit(module, ImageDataModule({"train": named(CLASSES), "val": named(CLASSES, first=50)}))
    torch.testing.assert_close(module.model.head.weight, torch.stack(heads[:3]).mean(0))
    assert all((buffer == 0.5).all() for name, buffer in module.named_buffers() if name.endswith("running_var"))
    assert run.callback_metrics["val_accuracy"] == 1


@pytest.mark.parametrize("averaging", [EMAWeightAveraging, lambda: StochasticWeightAveraging(1e-4, 3, device=None)])
def test_weight_averaging_resumes_as_if_it_had_never_stopped(averaging, tmp_path):
    def train(resume):
        module = ClassifierModule(None, BACKBONE, {"scales": [48], "reduce_to": 4}, False, finetune=True)
        callbacks = [averaging(), pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        run = trainer(max_epochs=4, callbacks=callbacks, enable_checkpointing=True)
        run.fit(module, ImageDataModule(named(CLASSES, 2)), ckpt_path=resume)
        return dict(module.state_dict())

    torch.testing.assert_close(train(None), train(tmp_path / "epoch=0.ckpt"))


@pytest.mark.parametrize("averaging", [WeightAveraging, lambda: EMAWeightAveraging(decay=0.9)])
def test_weight_averaging_starts_from_the_solved_model_and_leaves_its_indices_alone(averaging):
    model = create_model("drop_in", BACKBONE, 3, False, size=48, pool_settings={"reduce_to": 8, "out_features": 30})
    model.register_buffer("indices", torch.arange(1000))
    trainer(max_epochs=3, callbacks=[averaging()]).fit(
        ClassifierModule(model, **STILL), ImageDataModule(named(CLASSES))
    )
    images, labels = labelled(4)
    assert torch.equal(model.indices, torch.arange(1000)) and torch.equal(model.eval()(images).argmax(1), labels)
