"""The LightningModule that fits, fine-tunes and tests any classifier."""

import contextlib
from types import SimpleNamespace
from typing import Any, Literal, Self

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ssnet_torch.data.messages import first_few
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.models.checkpoints import RECORD, apply_record, check_same_model, rebuild, record_in, record_of
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.heads.solve import Solved
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.labels import are_named, probabilities
from ssnet_torch.models.model import Model
from ssnet_torch.models.registry import DEFAULT_RECIPE, create_model, plain_settings, warn_of_unused_backbone
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.modes import uncompiled
from ssnet_torch.training.averaging import restart_averages
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.freezing import Freezer, allow_unused_layers
from ssnet_torch.training.frozen import validate_and_save, without_training
from ssnet_torch.training.loaders import training_batches, training_steps
from ssnet_torch.training.losses import ClassWeights, are_multilabel, dropping_out, training_loss, weights_of
from ssnet_torch.training.optimizers import (
    MakeOptimizer,
    MakeScheduler,
    fine_tuning_optimizer,
    scheduler_config,
    warm_cosine,
)
from ssnet_torch.training.settings import Plain, check_agrees, run_seed
from ssnet_torch.training.tally import Tally


class ClassifierModule(pl.LightningModule):
    """Fit a model's stages and solve its head; then, with ``finetune``, train all of it by gradient steps.

    It maps a ``(B, 3, H, W)`` tensor or a list of images to ``(B, K)`` logits.
    It logs ``loss``, ``accuracy``, ``mean_class_accuracy``, ``map`` and the count of ``images``, each after ``val_``
    or ``test_``.

    Args:
        recipe: One of ``ssnet_torch.list_recipes()``; by default salient, or that of the checkpoint that is resumed.
            From Python, also any module from images to logits.
        backbone: A timm name, or ``torchvision/NAME``. By default the recipe's own.
        settings: The recipe's settings.
        pretrained: Whether the backbone loads its published weights.
        num_classes: Needed only when the data is not an ``ImageDataModule``.
        finetune: Whether to go on to train end to end. By default a recipe stays frozen and a module is trained.
        lr: The learning rate of the head. By default the optimiser's, 1e-4 for ours.
        backbone_lr: The learning rate of the backbone and the fitted stages. By default 0.3 of the optimiser's.
        weight_decay: By default the optimiser's, 0.01 for ours.
        label_smoothing: Of the training loss.
        freeze_epochs: Epochs at the start in which the backbone stays as it is.
        freeze_norm: Whether BatchNorm keeps the statistics that the stages and the head were fitted under. By default
            it does in a recipe with a pretrained backbone.
        cache: A folder in which to keep a frozen backbone's maps for later runs, or true for the usual one.
        seed: Decides which rows the stages are fitted to, and where codebooks start. By default the run's seed.
        refit: Whether to fit the stages and solve the head even if they were fitted or trained before.
        optimizer: Makes an optimiser from groups of parameters. By default AdamW.
        scheduler: Makes a schedule from the optimiser. By default a warm-up and then a cosine.
        scheduler_interval: When that schedule advances. By default each epoch, but each step for cyclic ones.
        layer_decay: Each layer of the backbone learns at this share of the next one's rate.
        head_dropout: The share of the descriptor that each training step drops.
        class_weights: For the training loss: balanced, a list, or a dict by class name.

    Attributes:
        solved: The cross-validated logits and labels of the head that the last fit solved, if it solved one.

    Example:
        >>> module = ClassifierModule("gap", "resnet18", pretrained=False)
        >>> module.build(num_classes=5)  # Trainer.fit does this, with the data's classes.
        >>> module([torch.rand(3, 40, 60)]).shape
        torch.Size([1, 5])
    """

    model: nn.Module

    def __init__(
        self,
        recipe: str | nn.Module | None = None,
        backbone: str | None = None,
        settings: dict[str, Plain] | None = None,
        pretrained: bool = True,
        num_classes: int | None = None,
        finetune: bool | None = None,
        lr: float | None = None,
        backbone_lr: float | None = None,
        weight_decay: float | None = None,
        label_smoothing: float = 0.0,
        freeze_epochs: int = 0,
        freeze_norm: bool | None = None,
        cache: bool | str = False,
        seed: int | None = None,
        refit: bool = False,
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        layer_decay: float = 1.0,
        head_dropout: float = 0.0,
        class_weights: ClassWeights | None = None,
    ) -> None:
        super().__init__()
        if not (0 < layer_decay <= 1 and 0 <= head_dropout < 1):
            raise ValueError("layer_decay must be above 0 and at most 1, and head_dropout at least 0 and below 1.")
        self._given = given = isinstance(recipe, nn.Module)
        self.save_hyperparameters(
            ignore=["cache", "refit", "optimizer", "scheduler"] + ["recipe"] * given, logger=False
        )
        self.hparams.update(plain_settings(dict(self.hparams)))
        self.finetune = given if finetune is None else finetune
        self.freeze_norm = (pretrained and not given) if freeze_norm is None else freeze_norm
        self.cache, self.refit, self.optimizer, self.scheduler = cache, refit, optimizer, scheduler
        self.solved: Solved | None = None
        self.cross_validation: dict[str, float] = {}
        self.last_scored: tuple[Tensor, Tensor] | None = None
        self._own_labelling = SimpleNamespace(classes=None, multilabel=False)
        self._starting: str | None = None
        self._resumed = False
        if isinstance(recipe, nn.Module):
            self.model = recipe
        # ddp_notebook hands only a state dict back to the main process, so the record travels in its metadata.
        self.register_state_dict_post_hook(_send_record)
        self.register_load_state_dict_pre_hook(_receive_record)

    def forward(self, images: Any) -> Tensor:
        return self.model(prepare(self.model, images))

    def build(self, num_classes: int | None) -> None:
        """Make the recipe's model, unless there is one. Fitting calls this once it knows the classes."""
        if hasattr(self, "model"):
            return
        if not num_classes:
            raise ValueError("Give ClassifierModule num_classes, or use an ImageDataModule, which knows them.")
        options = self.hparams
        recipe, backbone, settings = options["recipe"] or DEFAULT_RECIPE, options["backbone"], options["settings"]
        warn_of_unused_backbone(recipe, backbone)
        self._adopt(create_model(recipe, backbone, num_classes, options["pretrained"], **(settings or {})))

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.precision in ("16-true", "bf16-true"):
            raise ValueError("Fitted stages need float32 weights: use the precision bf16-mixed or 16-mixed.")
        self._starting, self._resumed = stage, False

    def to(self, *args: Any, **kwargs: Any) -> Self:
        # Solving may reshape the model, so it belongs after a checkpoint is restored and before DDP or an optimiser
        # takes hold of the weights. Lightning has no hook there, but it is where it moves the module to its device.
        running = self._trainer is not None and self.trainer.state.status == "running"  # A copy has no trainer.
        stage, self._starting = self._starting if running else None, None
        if stage == "fit":
            self.build(len(self._data.classes or ()) if self._data else self.hparams["num_classes"])
            if layer_sync := getattr(self.trainer.strategy, "_layer_sync", None):
                self.model = layer_sync.apply(self.model)
            self.trainer.precision_plugin.convert_module(self)
        super().to(*args, **kwargs)
        if stage == "fit" and not self._resumed:
            self._solve()
            restart_averages(self.trainer)
        if stage and self._data:
            self._match_data(self._data, stage)
        if stage == "fit":
            self.model.train(self.finetune)
            allow_unused_layers(self.trainer, self.model)
        return self

    def _match_data(self, data: ImageDataModule, stage: str) -> None:
        """Have the data read and labelled as the model expects."""
        if not hasattr(self, "model"):
            raise ValueError("There is no model yet: fit the module first, or give ckpt_path.")
        labelling = self._labelling
        if stage == "test" and isinstance(labelling, Model) and data.multilabel > labelling.multilabel:
            raise ValueError(
                "The data is multi-label, but the model gives each image one class: fit it to multi-label data, "
                "or set its multilabel if you trained it so yourself."
            )
        data.read_for(self.model)
        if labelling.classes and stage != "predict":
            data.use_classes(labelling.classes, labelling.multilabel)

    def _solve(self) -> None:
        """Fit the stages and solve the head, but for what was trained before and is to be trained further."""
        data, labelling, ours = self._data, self._labelling, isinstance(uncompiled(self.model), Model)
        keep, classes = self.finetune and not self.refit, labelling.classes
        if keep and data and classes and set(data.classes or ()) <= set(classes):
            data.use_classes(classes, labelling.multilabel)
        if ours and data and len(classes) != len(data.classes or ()):
            raise ValueError(f"The model has {len(classes)} classes, and the data {len(data.classes or ())}.")
        unfitted = any(isinstance(part, Fittable) and not part.is_fitted for part in self.model.modules())
        self.solved = None
        if ours or unfitted or not keep:
            with self.trainer.precision_plugin.forward_context():
                self.solved = solve(
                    self.model,
                    data.splits["train"] if data else training_batches(self.trainer),
                    batch_size=data.batch_size if data else None,
                    num_workers=data.num_workers if data else None,
                    cache=self.cache,
                    seed=run_seed(self.hparams["seed"]),
                    refit=self.refit,
                    keep_trained_head=keep and ours,
                    progress=self.trainer.progress_bar_callback is not None,
                )
        if self.solved:
            self.last_scored = self.solved.logits, self.solved.labels
            self.cross_validation = classification_metrics(*self.last_scored) | {"images": len(self.solved.labels)}
            labelling.multilabel = self.solved.labels.ndim == 2
        elif not self.finetune:
            raise ValueError("This module has no linear head to solve, so it has to be trained: set finetune=True.")
        if not data:
            return
        # A head that was trained without names takes the data's, if there are as many.
        unnamed = not classes or (not are_named(classes) and len(classes) == len(data.classes or ()))
        if self.solved or unnamed:
            labelling.classes, labelling.multilabel = data.classes, data.multilabel
        elif classes != data.classes:
            raise ValueError(
                f"The model was trained on the classes {first_few(classes)}, and the data has "
                f"{first_few(data.classes or ())}: "
                "to solve a new head for those, set refit=True."
            )

    def configure_optimizers(self) -> Any:
        if not self.finetune:
            return []
        rates = {name: self.hparams[name] for name in ("lr", "backbone_lr", "weight_decay", "layer_decay")}
        optimizer = fine_tuning_optimizer(self.model, self.optimizer, **rates)
        if self.scheduler:
            schedule = scheduler_config(self.scheduler(optimizer), self.hparams["scheduler_interval"])
        else:
            schedule = scheduler_config(warm_cosine(optimizer, training_steps(self.trainer)), "step")
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_fit_start(self) -> None:
        if not self.finetune:
            validate_and_save(self.trainer)
            self._until_fit_ends = contextlib.ExitStack()
            self._until_fit_ends.enter_context(without_training(self.trainer))

    def on_fit_end(self) -> None:
        vars(self).pop("_until_fit_ends", contextlib.ExitStack()).close()

    def on_train_start(self) -> None:
        self._class_weights = None
        if (given := self.hparams["class_weights"]) is not None:
            images = self._data.splits["train"] if self._data else None
            self._class_weights = weights_of(given, self._labelling.classes, images).to(self.device)
        self._freezer = Freezer(self.model, self.freeze_norm)
        self.on_train_epoch_start()  # Lightning skips it when a run resumes within an epoch.

    def on_train_epoch_start(self) -> None:
        self._freezer.start_epoch(self._backbone_frozen)

    def training_step(self, batch: Any) -> Tensor:
        images, labels = batch
        with dropping_out(self.model, self.hparams["head_dropout"]):
            logits = self(images)
        smoothing = self.hparams["label_smoothing"]
        loss = training_loss(logits, labels, self._is_multilabel(labels), smoothing, self._class_weights)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._backbone_frozen:
            self._freezer.drop_backbone_gradients()

    def validation_step(self, batch: Any) -> None:
        self._tally.add(self(batch[0]), batch[1])

    def test_step(self, batch: Any) -> None:
        self._tally.add(self(batch[0]), batch[1])

    def predict_step(self, batch: Any) -> Tensor:
        images = batch if isinstance(batch, Tensor) else batch[0]
        return probabilities(self(images).cpu(), self._labelling.multilabel)

    def on_validation_start(self) -> None:
        self._tally = Tally(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._tally = Tally(self.trainer.test_dataloaders)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD] = self._record()
        getattr(checkpoint["state_dict"], "_metadata", {}).get("", {}).pop(RECORD, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        parts = self.model.modules() if self._given else ()
        network = next((part.net for part in parts if isinstance(part, Backbone)), None)
        self._take_record(record_in(checkpoint, backbone=network))
        if self.hparams["finetune"] is None and not self._given:
            # As in the constructor: what was given as a module, or saved without Lightning, is trained further.
            saved = checkpoint.get("hyper_parameters", {})
            self.finetune = "recipe" not in saved if saved.get("finetune") is None else saved["finetune"]
        if self._starting == "fit" and self._trainer is not None:
            self._resumed = True
            self.load_state_dict(checkpoint["state_dict"])
            restart_averages(self.trainer)

    def _record(self) -> dict[str, Any]:
        return (
            vars(self._own_labelling) | record_of(uncompiled(self.model)) | {"cross_validation": self.cross_validation}
        )

    def _take_record(self, record: dict[str, Any]) -> None:
        """Become a checkpoint's model, but for the weights. Its settings hold for all that the user did not give."""
        if not self._given:
            check_agrees(self.hparams, record["blueprint"] or {})
            if not hasattr(self, "model") or self.model.blueprint != record["blueprint"]:
                self._adopt(rebuild(record))
        elif isinstance(self.model, Model):
            check_same_model(record, self.model)
        if isinstance(labelling := self._labelling, Model):
            apply_record(record, labelling)
        else:
            labelling.classes, labelling.multilabel = record["classes"], record["multilabel"]
        self.cross_validation = record.get("cross_validation", {})

    def _adopt(self, model: Model) -> None:
        self.model = model
        if hasattr(model, "backbone"):
            model.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _is_multilabel(self, labels: Tensor) -> bool:
        """The user's own loader shows it only by its labels. Once any have, it holds for all."""
        if not self._labelling.multilabel:
            self._labelling.multilabel = self._data.multilabel if self._data else are_multilabel(labels)
        return self._labelling.multilabel

    def _log_metrics(self, split: str) -> None:
        logits, labels = self._tally.total()
        if labels.ndim == 2:
            labels = labels.round() if self._is_multilabel(labels) else labels.argmax(1)
        self.last_scored = logits, labels
        for name, value in (classification_metrics(logits, labels) | {"images": float(len(labels))}).items():
            # Every rank already has the figure for all the images.
            self.log(f"{split}_{name}", value, prog_bar=name in ("loss", "accuracy"), sync_dist=True, reduce_fx="max")

    @property
    def _labelling(self) -> Any:
        """What keeps ``classes`` and ``multilabel``: our models do, and a user's own module is left as it is."""
        model = uncompiled(self.model)
        return model if isinstance(model, Model) else self._own_labelling

    @property
    def _data(self) -> ImageDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageDataModule) else None

    @property
    def _backbone_frozen(self) -> bool:
        return self.current_epoch < self.hparams["freeze_epochs"]


def _send_record(module: ClassifierModule, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    if hasattr(module, "model"):
        metadata[RECORD] = module._record()


def _receive_record(module: ClassifierModule, _state: Any, _prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if RECORD in metadata:
        module._take_record(metadata[RECORD])
