"""Lightning, as the commands set it up."""

import argparse
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.utilities.warnings import disable_possible_user_warnings
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities import rank_zero_only

from ssnet_torch.cli import COMMANDS
from ssnet_torch.runtime.devices import default_device
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.training.checkpointing import SafeCheckpointIO
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule
from ssnet_torch.training.progress import OneBar

_USAGE = {
    "fit": "ssnet fit --data.root FOLDER [--model.finetune true] [--out DIR] [--config FILE] [...]",
    "test": "ssnet test (--ckpt_path FILE --data.root FOLDER | --config RUN/config.yaml) [...]",
}


def _quiet() -> None:
    """Drop Lightning's banners, and its advice on choices that the commands make on purpose."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", module="pytorch_lightning.cli")
    warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")


def _accelerator(name: Any) -> Any:
    """Left to itself, Lightning would choose MPS on a Mac."""
    return default_device() if name == "auto" else name


def launch(args: argparse.Namespace) -> torch.device:
    """Start a process for each device, and give this one's."""
    _quiet()
    try:
        fabric = Fabric(accelerator=_accelerator(args.accelerator), devices=args.devices, num_nodes=args.num_nodes)
    except RuntimeError as error:  # The accelerator is not there.
        raise ValueError(error) from error
    fabric.launch()
    return fabric.device


class _Parser(LightningArgumentParser):
    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Without the list of every module and dataset in torch, which runs to a thousand lines."""
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args, **kwargs))


class TrainingCLI(LightningCLI):
    """The options of ``fit`` and ``test``, which are the same so that a run's config serves both."""

    def __init__(self, command: str, argv: Sequence[str]) -> None:
        _quiet()
        super().__init__(
            ClassifierModule,
            ImageDataModule,
            save_config_callback=None,
            trainer_defaults={"enable_model_summary": False},
            seed_everything_default=0,
            parser_kwargs={"prog": f"ssnet {command}", "usage": _USAGE[command], "description": COMMANDS[command]},
            parser_class=_Parser,
            args=list(argv),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="The run's folder. By default a new one under runs/.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from, or to test.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """The commands make the trainer themselves, once they know the data and the run's folder."""

    @rank_zero_only
    def save_config(self, folder: Path) -> None:
        """Write every option, as resolved, to the run's ``config.yaml``."""
        resolved = self.config.clone()
        resolved.out, resolved.ckpt_path = str(folder), None
        with atomic_path(folder / "config.yaml") as partial:
            partial.write_text(self.parser.dump(resolved), encoding="utf-8")

    def make_trainer(self, callbacks: Sequence[Any] = (), **defaults: Any) -> Trainer:
        """The configured trainer, with more callbacks, and with defaults for the options that were left unset."""
        config = self.config_init.trainer
        options = {name: value for name, value in defaults.items() if config[name] is None}
        options["accelerator"] = _accelerator(config["accelerator"])
        options["plugins"] = [*_listed(config["plugins"]), SafeCheckpointIO()]
        own = _listed(config["callbacks"])
        no_bar = config["enable_progress_bar"] is False or any(isinstance(callback, ProgressBar) for callback in own)
        return super().instantiate_trainer(**options, callbacks=[*own, *callbacks, *([] if no_bar else [OneBar()])])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
