"""``ssnet test``."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ssnet_torch.cli.files import load_classifier
from ssnet_torch.cli.lightning import TrainingCLI, describe_model
from ssnet_torch.data.places import check_output
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.runtime.files import write_json
from ssnet_torch.training.datamodule import UNSPLIT, ImageDataModule
from ssnet_torch.training.module import ClassifierModule
from ssnet_torch.training.runs import SCORES, data_root, read_config
from ssnet_torch.training.scoring import describe_scores


def main(argv: Sequence[str]) -> None:
    cli = TrainingCLI("test", argv)
    config, data = cli.config, cli.datamodule
    if config.ckpt_path is None and config.out is None:
        raise ValueError("Name the model to test, with --ckpt_path FILE or with its run's --config.")
    folder = Path(config.out or ".").expanduser()
    checkpoint = Path(config.ckpt_path or (cli.run or folder) / "best.ckpt")
    model = load_classifier(checkpoint)
    # A run's own metrics.json speaks of the data that it was fitted with.
    out = folder / ("test_metrics.json" if (folder / "best.ckpt").exists() else "metrics.json")
    if config.out is not None:
        check_output(out, SCORES)
    data.load_state_dict(read_checkpoint(checkpoint).get("ImageDataModule", {}))
    run = read_config(checkpoint.with_name("config.yaml"))
    own_data = run is not None and _same_place(data.root, data_root(run, checkpoint.parent))
    # A run's way of drawing splits is for its own data. Other data is tested whole.
    inherited = _inherited(data, run["data"]) if run and not own_data else []
    data.may_draw = not inherited
    trainer = cli.make_trainer(logger=False)
    scores = dict(trainer.test(ClassifierModule(model), datamodule=data, verbose=False)[0])
    if data.trained_on is not None:
        scores["test_overlap"] = int(torch.isin(data.splits[data.tested_split].digests(), data.trained_on).sum())
    if trainer.is_global_zero:
        print(describe_model(model, trainer), *describe_scores(scores), sep="\n")
        if own_data and data.trained_on is None:
            print("This run did not record its images, so some of these may be ones that the model was fitted to.")
        if inherited and not data.follows_record:
            print(f"The run's {' and '.join(inherited)} split its own data, and not this.")
        if config.out is not None:
            write_json(out, scores)


def _same_place(*roots: object) -> bool:
    return len({Path(str(root)).expanduser().resolve() for root in roots}) == 1


def _inherited(data: ImageDataModule, run: dict[str, object]) -> list[str]:
    """The options that draw splits and that are still the run's; none if the user changed any of them."""
    used = [name for name, unused in UNSPLIT.items() if getattr(data, name) != unused]
    return used if all(getattr(data, name) == run.get(name) for name in used) else []
