"""The LightningModule that fits, fine-tunes and tests any classifier."""

from types import SimpleNamespace
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ssnet_torch.evaluation.metrics import classification_loss, classification_metrics
from ssnet_torch.models.checkpoints import RECORD, check_same_model, rebuild, record_in, record_of
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inputs import prepare
from ssnet_torch.models.labels import are_named, probabilities
from ssnet_torch.models.model import Model
from ssnet_torch.models.registry import create_model, plain_settings, warn_of_unused_backbone
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.optimizers import fine_tuning_optimizer, warm_cosine
from ssnet_torch.training.tally import Tally


class ClassifierModule(pl.LightningModule):
    """Fit a model's stages and solve its head; then, with ``finetune``, train all of it by gradient steps.

    It maps a ``(B, 3, H, W)`` tensor or a list of images to ``(B, K)`` logits.
    It logs ``loss``, ``accuracy``, ``mean_class_accuracy``, ``map`` and the count of ``images``, each after ``val_``
    or ``test_``.

    Args:
        recipe: One of ``ssnet_torch.list_recipes()``. From Python, also any module from images to logits.
        backbone: A timm name, or ``torchvision/NAME``. By default the recipe's own.
        settings: The recipe's settings.
        pretrained: Whether the backbone loads its published weights.
        num_classes: Needed only when the data is not an ``ImageDataModule``.
        finetune: Whether to go on to train end to end. By default a recipe stays frozen and a module is trained.
        lr: The learning rate of the head.
        backbone_lr: The learning rate of the backbone and the fitted stages.
        weight_decay: AdamW's.
        label_smoothing: Of the training loss.
        freeze_epochs: Epochs at the start in which the backbone stays as it is.
        freeze_norm: Whether BatchNorm keeps the statistics that the stages and the head were fitted under. By default
            it does in a recipe with a pretrained backbone.
        cache: Where a frozen backbone's maps are kept: a folder, true for the usual one, or false for nowhere.
        seed: Decides which rows the stages are fitted to, and where codebooks start.

    Example:
        >>> module = ClassifierModule("gap", "resnet18", pretrained=False)
        >>> module.build(num_classes=5)  # Trainer.fit does this, with the data's classes.
        >>> module([torch.rand(3, 40, 60)]).shape
        torch.Size([1, 5])
    """

    model: nn.Module

    def __init__(
        self,
        recipe: str | nn.Module = "ssnet",
        backbone: str | None = None,
        settings: dict[str, Any] | None = None,
        pretrained: bool = True,
        num_classes: int | None = None,
        finetune: bool | None = None,
        lr: float = 1e-4,
        backbone_lr: float = 3e-5,
        weight_decay: float = 0.01,
        label_smoothing: float = 0.0,
        freeze_epochs: int = 0,
        freeze_norm: bool | None = None,
        cache: bool | str = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        given = isinstance(recipe, nn.Module)
        self.save_hyperparameters(ignore=["recipe", "cache"] if given else ["cache"], logger=False)
        self.hparams.update(plain_settings(dict(self.hparams)))
        self.finetune = given if finetune is None else finetune
        self.freeze_norm = (pretrained and not given) if freeze_norm is None else freeze_norm
        self.cache, self.solved = cache, False
        self.cross_validation: dict[str, float] = {}
        self.last_scored: tuple[Tensor, Tensor] | None = None
        self._tally = Tally(None)
        self._own_labelling = SimpleNamespace(classes=None, multilabel=False)
        if isinstance(recipe, nn.Module):
            self.model = recipe

    def forward(self, images: Any) -> Tensor:
        return self.model(prepare(self.model, images))

    def setup(self, stage: str) -> None:
        if stage == "fit":
            if self.trainer.precision in ("16-true", "bf16-true"):
                raise ValueError("Fitted stages need float32 weights: use the precision bf16-mixed or 16-mixed.")
            self.build(len(self._data.classes or ()) if self._data else self.hparams["num_classes"])
            self.model.train()

    def build(self, num_classes: int | None) -> None:
        """Make the recipe's model, unless there is one. Fitting calls this once it knows the classes."""
        if hasattr(self, "model"):
            return
        if not num_classes:
            raise ValueError("Give ClassifierModule num_classes, or use an ImageDataModule, which knows them.")
        recipe, backbone, pretrained = (self.hparams[name] for name in ("recipe", "backbone", "pretrained"))
        warn_of_unused_backbone(recipe, backbone)
        self.model = create_model(recipe, backbone, num_classes, pretrained, **(self.hparams["settings"] or {}))
        if hasattr(self.model, "backbone"):
            self.model.backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def on_fit_start(self) -> None:
        if not self.solved:
            self._solve()

    def _solve(self) -> None:
        data, seed = self._data, self.hparams["seed"]
        if data and data.classes:
            if isinstance(self.model, Model) and self.model.num_classes != len(data.classes):
                raise ValueError(f"The model has {self.model.num_classes} classes and the data {len(data.classes)}.")
            self._labelling.classes, self._labelling.multilabel = data.classes, data.multilabel
        progress = self.trainer.progress_bar_callback is not None
        with self.trainer.precision_plugin.forward_context():
            if data:
                loading: dict[str, Any] = {"batch_size": data.batch_size, "num_workers": data.num_workers}
                images = data.splits["train"]
                solved = solve(self.model, images, cache=self.cache, seed=seed, progress=progress, **loading)
            else:
                self.trainer.fit_loop.setup_data()
                batches: Any = self.trainer.train_dataloader
                solved = solve(self.model, batches, seed=seed, progress=progress)
        if solved is not None:
            held_out = solved.logits, solved.labels
            self.cross_validation, self.last_scored = classification_metrics(*held_out), held_out
        elif not self.finetune:
            raise ValueError("This module has no linear head to solve, so it has to be trained: set finetune=True.")
        self.solved = True

    def configure_optimizers(self) -> Any:
        optimizer = fine_tuning_optimizer(
            self.model, self.hparams["lr"], self.hparams["backbone_lr"], self.hparams["weight_decay"]
        )
        if not self.finetune:
            return optimizer
        schedule = warm_cosine(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        self.model.train()
        for part in self.model.modules():
            frozen_norm = isinstance(part, nn.modules.batchnorm._BatchNorm) and (self.freeze_norm or _is_frozen(part))
            if frozen_norm or (isinstance(part, Backbone) and (self._backbone_frozen or _is_frozen(part))):
                part.eval()

    def training_step(self, batch: Any) -> Tensor:
        if not self.finetune:
            # One empty step lets Lightning validate and write its checkpoints as usual.
            self.trainer.should_stop = True
            return torch.stack([parameter.sum() * 0 for parameter in self.parameters()]).sum()
        images, labels = batch
        loss = classification_loss(self(images), labels, self.hparams["label_smoothing"])
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Freezing drops gradients here, because DDP never averages those of parameters that it first saw frozen.
        for part in self.modules():
            if not self.finetune or (self._backbone_frozen and isinstance(part, Backbone)):
                part.zero_grad()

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
        progress = {"solved": self.solved, "cross_validation": self.cross_validation}
        checkpoint[RECORD] = vars(self._own_labelling) | record_of(self.model) | progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = record_in(checkpoint)
        if not hasattr(self, "model"):
            self.model = rebuild(record)
        elif isinstance(self.model, Model):
            check_same_model(record, self.model)
        self._labelling.classes, self._labelling.multilabel = record["classes"], record["multilabel"]
        self.solved, self.cross_validation = record.get("solved", True), record.get("cross_validation", {})

    def match_labels(self, data: ImageDataModule) -> None:
        """Give the data the model's classes, since labels are positions among those."""
        classes, given = self._labelling.classes, data.classes or []
        if not classes or (self.trainer.state.fn == "fit" and not self.solved):
            return
        # A model whose classes were never named can only take as many names in their order.
        unnamed = not are_named(classes) and set(classes).isdisjoint(given)
        if not (unnamed and len(given) == len(classes)):
            data.use_classes(classes, self._labelling.multilabel)

    def _log_metrics(self, split: str) -> None:
        self.last_scored = logits, labels = self._tally.total()
        for name, value in (classification_metrics(logits, labels) | {"images": float(len(labels))}).items():
            # Every rank already has the figure for all the images.
            self.log(f"{split}_{name}", value, prog_bar=name in ("loss", "accuracy"), sync_dist=True, reduce_fx="max")

    @property
    def _labelling(self) -> Any:
        """What keeps ``classes`` and ``multilabel``: our models do, and a user's own module is left as it is."""
        return self.model if isinstance(self.model, Model) else self._own_labelling

    @property
    def _data(self) -> ImageDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageDataModule) else None

    @property
    def _backbone_frozen(self) -> bool:
        return self.current_epoch < self.hparams["freeze_epochs"]


def _is_frozen(part: nn.Module) -> bool:
    """Whether the user has switched off the gradients of all its weights."""
    return {parameter.requires_grad for parameter in part.parameters()} == {False}
