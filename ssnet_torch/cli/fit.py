"""``ssnet fit``."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger

from ssnet_torch import plots
from ssnet_torch.cli.lightning import TrainingCLI
from ssnet_torch.models.atomic import write_json
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.training.runs import checkpoint_callbacks, describe_scores, run_folder, score_best

_EPOCHS = 10


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("fit", argv)
    module, data, config = cli.model, cli.datamodule, cli.config
    if config.ckpt_path:
        read_checkpoint(config.ckpt_path)
    folder = run_folder(config.out, config.data.root, config.ckpt_path)
    data.setup("fit")
    module.build(len(data.classes))
    # A frozen model needs one empty step, after which Lightning validates and saves it.
    length: dict[str, Any] = {"max_epochs": 1, "limit_train_batches": 1}
    if module.finetune:
        length = {"max_epochs": _EPOCHS} if config.trainer.max_steps < 0 else {}
    if "val" not in data.splits:
        length["limit_val_batches"] = 0
    callbacks = checkpoint_callbacks(folder, validated="val" in data.splits)
    # Written once the model is built and fitted, so that a run that fails to start changes nothing.
    write_config = LambdaCallback(on_train_start=lambda *_: cli.save_config(folder))
    logger = CSVLogger(folder, name="logs")
    trainer = cli.make_trainer([*callbacks, write_config], logger=logger, default_root_dir=folder, **length)
    trainer.fit(module, datamodule=data, ckpt_path=config.ckpt_path)
    scores = score_best(trainer, module, data, folder)
    if trainer.is_global_zero:
        write_json(folder / "metrics.json", scores)
        logits, labels = module.last_scored or (None, None)
        if labels is not None and labels.ndim == 1:
            plots.confusion(logits, labels, data.classes).savefig(folder / "confusion.png")
        print(f"{describe_scores(scores)}\nThe model is {folder / 'best.ckpt'}")
