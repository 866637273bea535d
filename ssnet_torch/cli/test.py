"""``ssnet test``."""

from collections.abc import Sequence
from pathlib import Path

from ssnet_torch.cli.lightning import TrainingCLI
from ssnet_torch.models.atomic import write_json
from ssnet_torch.models.checkpoints import load
from ssnet_torch.training.module import ClassifierModule
from ssnet_torch.training.runs import describe_scores


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("test", argv)
    config = cli.config
    if config.ckpt_path is None and config.out is None:
        raise ValueError("Name the model to test, with --ckpt_path FILE or with its run's --config.")
    module = ClassifierModule(load(config.ckpt_path or Path(config.out, "best.ckpt")))
    trainer = cli.make_trainer(logger=False, enable_checkpointing=False)
    scores = dict(trainer.test(module, datamodule=cli.datamodule, verbose=False)[0])
    if trainer.is_global_zero:
        print(describe_scores(scores))
        if config.out is not None:
            # A run's own metrics.json speaks of the data that it was fitted with.
            fitted_here = Path(config.out, "best.ckpt").exists()
            write_json(Path(config.out, "test_metrics.json" if fitted_here else "metrics.json"), scores)
