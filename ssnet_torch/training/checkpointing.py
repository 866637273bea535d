"""The checkpoints that a run writes."""

import math
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.ranks import on_first_rank
from ssnet_torch.training.averaging import averagers

_ONLY_FOR_RESUMING = ("callbacks", "optimizer_states", "lr_schedulers", "current_model_state", "averaging_state")


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them without running code from the file.

    Its ``storage_options`` are the keys to leave out.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial:
            torch.save({key: value for key, value in checkpoint.items() if key not in (storage_options or ())}, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class BestCheckpoint(Checkpoint):
    """Keeps ``best.ckpt``: the weights with the lowest validation loss, or the latest if nothing is validated.

    Lightning's own judges only the weights that it validates in training. Here the solved model competes too, when the
    sanity check covers the whole validation split, and so do the weights that a run ends with.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "best.ckpt"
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
        if not trainer.enable_validation:
            self._judge(trainer)

    def judge_last(self, trainer: Trainer) -> None:
        """After fitting, let the final weights compete if they have not."""
        # These have put their average into the model by now, and must not touch the weights that are scored later.
        for averager in averagers(trainer):
            trainer.callbacks.remove(averager)  # type: ignore[attr-defined]
            self._judged_step = None
        if self._judged_step != trainer.global_step:
            if trainer.enable_validation:
                trainer.validate(trainer.lightning_module, datamodule=trainer.datamodule, verbose=False)  # type: ignore[attr-defined]
            self._judge(trainer)

    def _judge(self, trainer: Trainer) -> None:
        self._judged_step, validated = trainer.global_step, trainer.enable_validation
        if not torch.stack([weight.isfinite().all() for weight in trainer.lightning_module.parameters()]).all():
            raise ValueError("Training made some weights NaN or inf: lower the learning rates.")
        loss = float(trainer.callback_metrics["val_loss"]) if validated else math.inf
        if (loss < self._lowest_loss or not validated) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._lowest_loss = loss
            # With weights_only, a callback that validated averaged weights would get no chance to save those.
            trainer.save_checkpoint(self.path, weights_only=False, storage_options=_ONLY_FOR_RESUMING)


class StopOnSigterm(Callback):
    """On SIGTERM, finish the step, write ``last.ckpt``, say how to resume, and exit with the signal's status.

    Lightning's own handler exits with 0, and it can leave the ranks out of step. It puts back the earlier one itself.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._signalled = folder, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:  # There is no work to save.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    on_test_start = on_validation_start

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        # An epoch's last step goes on to its validation, and any other must not have gradients waiting.
        if not trainer.is_last_batch and not trainer.fit_loop._should_accumulate():
            self._stop_if_signalled(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_signalled(trainer)

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        if trainer.strategy.reduce_boolean_decision(self._signalled, all=False):
            trainer.save_checkpoint(last := self.folder / "last.ckpt", weights_only=False)
            resume = shlex.join(["ssnet", "fit", "--ckpt_path", str(last)])
            trainer.print(f"Stopped at step {trainer.global_step}. Resume with: {resume}", file=sys.stderr)
            # Lightning kills the first process of a node if one that it started fails, which would hide the status.
            raise SystemExit(0 if trainer.local_rank else 128 + signal.SIGTERM)
