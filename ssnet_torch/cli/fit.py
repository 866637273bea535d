"""``ssnet fit``."""

import contextlib
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from ssnet_torch.cli.lightning import TrainingCLI
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.runtime.files import write_json
from ssnet_torch.runtime.ranks import on_first_rank
from ssnet_torch.training.checkpointing import BestCheckpoint
from ssnet_torch.training.runs import claimed, remove_if_empty, run_folder
from ssnet_torch.training.scoring import describe_scores, score_best

_EPOCHS = 10


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("fit", argv)
    module, data, config = cli.model, cli.datamodule, cli.config
    folder = run_folder(config.out, config.data.root, config.ckpt_path)
    data.setup("fit")
    module.build(len(data.classes))
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(claimed(folder, config.ckpt_path))
            if config.out is None:
                stack.callback(remove_if_empty, folder)
            classes = textwrap.shorten(", ".join(data.classes), 80, placeholder=" ...")
            print(f"Fitting to {len(data.splits['train'])} images of {len(data.classes)} classes: {classes}")
            if not module.finetune and max(config.trainer.max_epochs or 0, config.trainer.max_steps) > 1:
                print("The model is frozen, so it has no epochs or steps: add --model.finetune true to train it.")

        # Only once the ranks have started is it known which is the first. Its choice of folder holds for all.
        first = LambdaCallback(setup=lambda *_, stage: stage != "fit" or on_first_rank(claim))
        best = BestCheckpoint(folder, validated="val" in data.splits and config.trainer.limit_val_batches != 0)
        trainer = _make_trainer(cli, folder, first, best)
        trainer.fit(module, datamodule=data, ckpt_path=config.ckpt_path)
        folder = on_first_rank(lambda: folder)
        if config.trainer.fast_dev_run:
            trainer.print(f"{describe_scores(score_best(trainer, module, data, folder))}\nfast_dev_run saves no model.")
            return
        best.judge_last(trainer)
        scores = score_best(trainer, module, data, folder)
        if trainer.is_global_zero:
            write_json(folder / "metrics.json", scores)
            _draw_confusion(cli, scores, folder / "confusion.png")
            if module.finetune and read_checkpoint(folder / "best.ckpt")["global_step"] == 0:
                print("Fine-tuning did not lower the validation loss, so the model is the one from before it.")
            if module.finetune and data.tested_split == "train":
                print("No images were held out to score the fine-tuned model: --data.val_fraction 0.1 would do that.")
            print(f"{describe_scores(scores)}\nThe model is {folder / 'best.ckpt'}")


def _make_trainer(cli: TrainingCLI, folder: Path, first: LambdaCallback, best: BestCheckpoint) -> Trainer:
    # A frozen model needs one empty step, after which Lightning validates and saves it.
    length: dict[str, Any] = {"max_epochs": 1, "limit_train_batches": 1}
    if cli.model.finetune:
        length = {"max_epochs": _EPOCHS} if cli.config.trainer.max_steps < 0 else {}
    # A sanity check over the whole split gives the loss that fine-tuning has to beat.
    length["num_sanity_val_steps"] = -1 if cli.model.finetune else 0
    # Written once the model is built and fitted, so that a run that fails to start changes nothing.
    write_config = LambdaCallback(on_train_start=lambda *_: cli.save_config(folder))
    callbacks = [first, best, ModelCheckpoint(folder, "last", enable_version_counter=False), write_config]
    return cli.make_trainer(callbacks, logger=CSVLogger(folder, name="logs"), default_root_dir=folder, **length)


def _draw_confusion(cli: TrainingCLI, scores: dict[str, float], path: Path) -> None:
    from ssnet_torch import plots

    if cli.model.last_scored and not cli.datamodule.multilabel:
        logits, labels = cli.model.last_scored
        title = "Test" if "test_loss" in scores else "Validation" if "val_loss" in scores else "Cross-validation"
        plots.confusion(logits, labels, cli.datamodule.classes, title).write(path)
