"""How the commands show Lightning's progress."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm.auto import tqdm

from ssnet_torch.runtime.progress import show_progress


class OneBar(ProgressBar):
    """One bar at a time, like those of the other work, and a line for each epoch of fine-tuning, which a log keeps."""

    def __init__(self) -> None:
        super().__init__()
        self._wanted = True
        self._bar: tqdm | None = None

    def enable(self) -> None:
        self._wanted = True

    def disable(self) -> None:
        self._wanted = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if pl_module.finetune:
            self._open(_epoch(trainer), batch_idx, self.total_train_batches)

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        self._close()
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._open("Validating", 0, sum(batches))

    def on_test_start(self, trainer: Trainer, _: Any) -> None:
        self._open("Testing", 0, sum(trainer.num_test_batches))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close()
        if pl_module.finetune and self._wanted:
            figures = ", ".join(f"{name} {value:.3f}" for name, value in trainer.progress_bar_metrics.items())
            print(f"{_epoch(trainer)}: {figures}", flush=True)

    def _open(self, title: str, done: int, total: float) -> None:
        if self._bar is None:
            self._bar = show_progress(None, title, self._wanted, initial=done, total=total)

    def _advance(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def _close(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _advance
    on_validation_end = on_test_end = on_exception = _close


def _epoch(trainer: Trainer) -> str:
    return f"Epoch {trainer.current_epoch + 1}" + (f" of {trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else "")
