"""The checkpoints that a run writes."""

import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ssnet_torch.models.atomic import atomic_path
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.models.ranks import on_first_rank


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial:
            torch.save(checkpoint, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class BestCheckpoint(ModelCheckpoint):
    """Keeps ``best.ckpt``: the weights with the lowest validation loss, or the latest if nothing is validated.

    Lightning's own judges only the weights that it validates in training. Here the solved model competes too, when the
    sanity check covers the whole validation split, and so do the weights of a run that ends between validations.
    """

    def __init__(self, folder: Path, validated: bool) -> None:
        monitor, mode = ("val_loss", "min") if validated else ("step", "max")
        super().__init__(folder, "best", monitor, mode=mode, save_weights_only=True, enable_version_counter=False)
        self.validated = validated
        self._judged_step: int | None = None

    @property
    def state_key(self) -> str:
        # A last.ckpt keeps the best loss so far under this key, which would otherwise change with the class's name.
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if not trainer.sanity_checking:
            self._judged_step = trainer.global_step
        elif trainer.num_sanity_val_steps == math.inf:
            self._judge(trainer)

    def judge_last(self, trainer: Trainer) -> None:
        """After fitting, let the final weights compete if they have not."""
        if self.validated and self._judged_step != trainer.global_step:
            trainer.validate(trainer.lightning_module, datamodule=trainer.datamodule, verbose=False)  # type: ignore[attr-defined]
        # A resumed run may remember a best model whose file has been removed.
        if not on_first_rank(Path(self.best_model_path).is_file):
            self.best_k_models.clear()
        self._judge(trainer)

    def _judge(self, trainer: Trainer) -> None:
        self._save_monitor_checkpoint(trainer, self._monitor_candidates(trainer))
