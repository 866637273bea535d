"""``ssnet test``."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from ssnet_torch.cli.lightning import TrainingCLI
from ssnet_torch.models.checkpoints import load
from ssnet_torch.runtime.files import check_writable, write_json
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule
from ssnet_torch.training.scoring import describe_scores

_UNSPLIT = {"val_fraction": 0.0, "train_per_class": None, "val_per_class": 0, "test_per_class": None}


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("test", argv)
    config, data = cli.config, cli.datamodule
    if config.ckpt_path is None and config.out is None:
        raise ValueError("Name the model to test, with --ckpt_path FILE or with its run's --config.")
    folder = Path(config.out or ".").expanduser()
    checkpoint = Path(config.ckpt_path or folder / "best.ckpt")
    model = load(checkpoint)
    if not model.num_classes:
        raise ValueError(f"{checkpoint} has no classes to test: use ssnet extract for its descriptors.")
    # A run's own metrics.json speaks of the data that it was fitted with.
    out = folder / ("test_metrics.json" if (folder / "best.ckpt").exists() else "metrics.json")
    if config.out is not None:
        check_writable(out)
    remark = _compare_with_run(data, checkpoint.with_name("config.yaml"))
    trainer = cli.make_trainer(logger=False, enable_checkpointing=False)
    scores = dict(trainer.test(ClassifierModule(model), datamodule=data, verbose=False)[0])
    if trainer.is_global_zero:
        print(describe_scores(scores), *remark, sep="\n")
        if config.out is not None:
            write_json(out, scores)


def _compare_with_run(data: ImageDataModule, run_config: Path) -> list[str]:
    """Keep a run's way of splitting its own data from other data, and say if that changes what the figures mean."""
    try:
        fitted = yaml.safe_load(run_config.read_bytes())["data"]
        roots = {Path(str(root)).expanduser().resolve() for root in (fitted["root"], data.root)}
    except (OSError, yaml.YAMLError, KeyError, TypeError):  # The checkpoint is not in a run's folder.
        return []
    if len(roots) == 1:
        data.setup("test")
        return ["The model was fitted to these very images."] if data.tested_split == "train" else []
    inherited = {name: value for name, value in _UNSPLIT.items() if value != getattr(data, name) == fitted.get(name)}
    vars(data).update(inherited)
    return [f"The run's {' and '.join(inherited)} split {fitted['root']}, and not this data."] if inherited else []
