"""A fit that takes no gradient steps."""

import contextlib
from collections.abc import Iterator

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint


@contextlib.contextmanager
def without_training(trainer: Trainer) -> Iterator[None]:
    """Have the trainer skip its sanity check and its training loop."""
    before = trainer.limit_train_batches, trainer.num_sanity_val_steps
    trainer.limit_train_batches = trainer.num_sanity_val_steps = 0
    try:
        yield
    finally:
        trainer.limit_train_batches, trainer.num_sanity_val_steps = before


def validate_and_save(trainer: Trainer) -> None:
    """What Lightning does at the end of an epoch, and has no public call for inside ``fit``."""
    savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]  # type: ignore[attr-defined]
    for saver in savers:
        saver._last_global_step_saved = -1  # It starts at 0, and so takes step 0 to be saved already.
    if trainer.enable_validation:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True
    for saver in savers:
        saver.on_train_epoch_end(trainer, trainer.lightning_module)
