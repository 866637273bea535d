"""``ssnet fit``."""

import contextlib
import functools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import Precision
from pytorch_lightning.utilities import rank_zero_only

from ssnet_torch.cli.lightning import TrainingCLI, describe_model
from ssnet_torch.evaluation.review import review, write_review
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.runtime.files import write_json
from ssnet_torch.runtime.ranks import on_first_rank
from ssnet_torch.training.checkpointing import BestCheckpoint, StopOnSigterm
from ssnet_torch.training.novelty import refit_novelty
from ssnet_torch.training.runs import claimed, read_config, remove_if_empty, run_folder
from ssnet_torch.training.scoring import describe_missed_classes, describe_scores, score_best

_EPOCHS = 10
# With the value that each has where a config leaves it out.
_RATES: dict[str, float | None] = {"model.layer_decay": 1.0}
_RATES |= dict.fromkeys(("model.lr", "model.backbone_lr", "model.weight_decay", "optimizer.init_args.lr"))


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("fit", argv)
    module, data, config = cli.model, cli.datamodule, cli.config
    folder = run_folder(config.out, config.data.root, config.ckpt_path)
    if config.ckpt_path is not None:
        _check_same_rates(config)
        checkpoint = read_checkpoint(config.ckpt_path)
        module.on_load_checkpoint(checkpoint)
        data.load_state_dict(checkpoint.pop("ImageDataModule", {}))
        del checkpoint
    # Mistakes show before other ranks are started, and those need not read the images.
    if rank_zero_only.rank == 0:  # type: ignore[attr-defined]
        data.setup("fit")
        module.build(len(data.classes))
    with contextlib.ExitStack() as stack:
        remarks: list[str] = []

        def claim() -> None:
            stack.enter_context(claimed(folder, config.ckpt_path))
            if config.out is None:
                stack.callback(remove_if_empty, folder)
            classes = textwrap.shorten(", ".join(data.classes), 80, placeholder=" ...")
            print(f"Fitting to {len(data.splits['train'])} images of {len(data.classes)} classes: {classes}")
            if not module.finetune and max(config.trainer.max_epochs or 0, config.trainer.max_steps) > 1:
                print("The model is frozen, so it has no epochs or steps: add --model.finetune true to train it.")

        def record() -> None:
            cli.save_config(folder)
            if config.ckpt_path is None and not config.trainer.fast_dev_run:
                remarks.extend(_review(cli, folder))

        # Only once the ranks have started is it known which is the first. Its choice of folder holds for all.
        # Nothing is written before the model is solved, so that a run that fails to start changes nothing.
        first = LambdaCallback(
            setup=lambda *_, stage: stage != "fit" or on_first_rank(claim),
            on_fit_start=lambda *_: on_first_rank(record),
        )
        best = BestCheckpoint(folder)
        trainer = _make_trainer(cli, folder, [first, best])
        trainer.fit(module, datamodule=data, ckpt_path=config.ckpt_path)
        folder = on_first_rank(lambda: folder)
        if config.trainer.fast_dev_run:
            trainer.print(*describe_scores(score_best(trainer, module, data, folder)), sep="\n")
            trainer.print("fast_dev_run saves no model.")
            return
        best.judge_last(trainer)
        if cli.fast_precision():  # The model will be used in float32, so it is scored in that.
            trainer.strategy.precision_plugin = Precision()
        scores = score_best(trainer, module, data, folder)
        if trainer.is_global_zero:
            write_json(folder / "metrics.json", scores)
            if module.finetune and "val" in data.splits and isinstance(config.model.recipe, str | None):
                refit_novelty(folder / "best.ckpt", data.splits["val"], trainer.strategy.root_device)
            lines = [describe_model(module.model, trainer), *_report(cli, scores, folder), *remarks]
            print(*lines, f"The model is {folder / 'best.ckpt'}", sep="\n")


def _check_same_rates(config: Any) -> None:
    """A resumed optimiser takes its rates from the checkpoint, so others would be recorded and never used."""
    saved = read_config(Path(config.ckpt_path).with_name("config.yaml"))
    for name, unset in _RATES.items():
        *parents, last = name.split(".")
        section = functools.reduce(lambda part, key: part.get(key) or {}, parents, saved or {})
        if saved and config.get(name) not in (None, section.get(last, unset)):
            option = name.replace("init_args.", "")
            raise ValueError(f"A resumed run keeps its optimiser's rates: leave out --{option}, or start a new run.")


def _make_trainer(cli: TrainingCLI, folder: Path, callbacks: list[Any]) -> Trainer:
    if not cli.model.finetune:
        return cli.make_trainer(callbacks, logger=False, default_root_dir=folder, max_epochs=1)
    last = ModelCheckpoint(folder, "last", enable_version_counter=False)
    return cli.make_trainer(
        [*callbacks, last, LambdaCallback(on_train_epoch_end=_print_epoch), StopOnSigterm(folder)],
        logger=CSVLogger(folder, name="logs"),
        default_root_dir=folder,
        precision=cli.fast_precision(),
        max_epochs=_EPOCHS if cli.config.trainer.max_steps < 0 else None,
        num_sanity_val_steps=-1,  # The whole split gives the loss that fine-tuning has to beat.
    )


def _print_epoch(trainer: Trainer, module: Any) -> None:
    """A line that stays, in a log too."""
    of = f" of {trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
    figures = ", ".join(f"{name} {value:.3f}" for name, value in trainer.progress_bar_metrics.items())
    module.print(f"Epoch {trainer.current_epoch + 1}{of}: {figures}")


def _review(cli: TrainingCLI, folder: Path) -> list[str]:
    """Write the review of the training images, and give the lines that tell of it."""
    from ssnet_torch.plots.review import review_sheet

    images, solved = cli.datamodule.splits["train"], cli.model.solved
    entries = review(images, solved)
    write_review(folder / "review.csv", images, entries)
    lines = describe_missed_classes(solved.logits, solved.labels, images.classes) if solved else []
    if (sheet := review_sheet(images, entries)) is None:
        (folder / "review.png").unlink(missing_ok=True)  # A run that failed here may have left one.
        return [*lines, f"No training image deserves a look; {folder / 'review.csv'} has them all."]
    sheet.write(folder / "review.png")
    doubtful, copies = sum(e.doubtful for e in entries), sum(e.duplicate_of is not None for e in entries)
    count = sum(entry.doubtful or entry.duplicate_of is not None for entry in entries)
    return [
        *lines,
        f"{count} training image(s) deserve a look ({doubtful} doubtful label(s), {copies} duplicate(s)): "
        f"see {folder / 'review.png'} and review.csv",
    ]


def _report(cli: TrainingCLI, scores: dict[str, float], folder: Path) -> list[str]:
    """Draw the confusion matrix of the saved model, and give the lines that say how good it is."""
    from ssnet_torch import plots

    module, data, remarks = cli.model, cli.datamodule, []
    if module.finetune and read_checkpoint(folder / "best.ckpt")["global_step"] == 0:
        remarks = ["Fine-tuning did not lower the validation loss, so the model is the one from before it."]
    elif module.finetune:  # Cross-validation scored the head that training started from.
        scores = {name: value for name, value in scores.items() if not name.startswith("cv_")}
    titles = {"test_loss": "Test", "val_loss": "Validation", "cv_loss": "Cross-validation"}
    title = next((title for name, title in titles.items() if name in scores), None)
    if title is None:
        return ["No images were held out to score the fine-tuned model: --data.val_fraction 0.1 would do that."]
    if module.last_scored and not data.multilabel:
        logits, labels = module.last_scored
        plots.confusion(logits, labels, data.classes, title).write(folder / "confusion.png")
    return [*describe_scores(scores), *remarks]
