"""The checkpoints that a run writes."""

import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.ranks import on_first_rank


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial:
            torch.save(checkpoint, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class BestCheckpoint(Checkpoint):
    """Keeps ``best.ckpt``: the weights with the lowest validation loss, or the latest if nothing is validated.

    Lightning's own judges only the weights that it validates in training. Here the solved model competes too, when the
    sanity check covers the whole validation split, and so do the weights of a run that ends between validations.
    """

    def __init__(self, folder: Path, validated: bool) -> None:
        self.path, self.validated = folder / "best.ckpt", validated
        self._lowest_loss = math.inf
        self._judged_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_loss": self._lowest_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A resumed run may remember a best model whose file has been removed.
        if on_first_rank(self.path.is_file):
            self._lowest_loss = state_dict["lowest_loss"]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and (not trainer.sanity_checking or trainer.num_sanity_val_steps == math.inf):
            self._judge(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.validated:
            self._judge(trainer)

    def judge_last(self, trainer: Trainer) -> None:
        """After fitting, let the final weights compete if they have not."""
        if self._judged_step != trainer.global_step:
            if self.validated:
                trainer.validate(trainer.lightning_module, datamodule=trainer.datamodule, verbose=False)  # type: ignore[attr-defined]
            self._judge(trainer)

    def _judge(self, trainer: Trainer) -> None:
        self._judged_step = trainer.global_step
        loss = float(trainer.callback_metrics["val_loss"]) if self.validated else math.inf
        if (loss < self._lowest_loss or not self.validated) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._lowest_loss = loss
            trainer.save_checkpoint(self.path, weights_only=True)
