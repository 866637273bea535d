"""``ssnet fit``."""

from collections.abc import Sequence

from pytorch_lightning.loggers import CSVLogger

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
    length = (
        {"max_epochs": _EPOCHS if config.trainer.max_steps < 0 else None}
        if module.finetune
        else {"max_epochs": 1, "limit_train_batches": 1}
    )
    callbacks = checkpoint_callbacks(folder, validated="val" in data.splits)
    trainer = cli.make_trainer(callbacks, logger=CSVLogger(folder, name="logs"), default_root_dir=folder, **length)
    if trainer.is_global_zero:
        folder.mkdir(parents=True, exist_ok=True)
        resolved = config.clone()
        resolved.out, resolved.ckpt_path = str(folder), None
        cli.parser.save(resolved, folder / "config.yaml", skip_none=False, overwrite=True, multifile=False)

    trainer.fit(module, datamodule=data, ckpt_path=config.ckpt_path)
    scores = score_best(trainer, module, data, folder)
    if trainer.is_global_zero:
        write_json(folder / "metrics.json", scores)
        print(f"{describe_scores(scores)}\nThe model is {folder / 'best.ckpt'}")
