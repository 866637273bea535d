"""Lightning, as the commands set it up."""

import argparse
import functools
import logging
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.utilities.warnings import disable_possible_user_warnings
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint, LambdaCallback, ProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, instantiate_class
from torch import nn

from ssnet_torch.cli import COMMANDS
from ssnet_torch.runtime.devices import default_device, device_name, has_bfloat16, print_device
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.training.checkpointing import SafeCheckpointIO
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule
from ssnet_torch.training.runs import data_root, read_config

_USAGE = {
    "fit": "ssnet fit --data.root FOLDER [--model.finetune true] [--out DIR] [--config FILE] [...]",
    "test": "ssnet test (--ckpt_path FILE --data.root FOLDER | --config RUN/config.yaml) [...]",
}
_MAIN_OPTIONS = {
    "fit": """
  --data.root FOLDER       your images, in a folder for each class; or a CSV with the columns path and labels
  --out DIR                where the model and its scores go (default: a new folder under runs/)
  --data.val_fraction 0.2  hold out this share of the images, and score the model on them too
  --model.recipe NAME      the method: salient (default), probe, ssnet, ssnet_sift (needs no download), ...
  --model.backbone NAME    the pretrained network, by its name in timm
  --model.finetune true    also train the network, which is slow without a GPU
  --ckpt_path FILE         go on with a run that was stopped, from its last.ckpt
  --trainer.devices 2      use more than one GPU""",
    "test": """
  --config RUN/config.yaml  score a run on the images that it held out
  --ckpt_path FILE          or score this model ...
  --data.root FOLDER        ... on these images, in a folder for each class
  --out DIR                 also write the scores to a file there""",
}


def _quiet() -> None:
    """Drop Lightning's banners, and its advice on choices that the commands make on purpose."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "The dirpath has changed")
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


def describe_model(model: nn.Module, trainer: Trainer) -> str:
    """The line that names a model's recipe, its backbone and the device."""
    blueprint: Any = getattr(model, "blueprint", {})
    device, count = trainer.strategy.root_device, trainer.world_size
    facts = {
        "recipe": blueprint.get("recipe"),
        "pool": blueprint.get("pool"),
        "backbone": blueprint.get("backbone"),
        "device": device_name(device) if count == 1 else f"{count} x {device.type}",
    }
    line = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    return line[0].upper() + line[1:]


class _Parser(LightningArgumentParser):
    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """The main options first, and without the list of every module and dataset in torch."""
        command = self.prog.split()[-1]
        text = re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args, **kwargs))
        if command not in COMMANDS:  # The help of one class, such as an optimiser.
            return text
        main = f"This will {COMMANDS[command]}.\n\nThe main options:{_MAIN_OPTIONS[command]}"
        return text.replace("\n\n", f"\n\n{main}\n\nAll the options follow.\n\n", 1)


class TrainingCLI(LightningCLI):
    """The options of ``fit`` and ``test``, which are the same so that a run's config serves both.

    Attributes:
        run: The folder of the run whose own config was given, if any.
    """

    def __init__(self, command: str, argv: Sequence[str]) -> None:
        _quiet()
        self.command = command
        self.run: Path | None = None
        super().__init__(
            ClassifierModule,
            ImageDataModule,
            save_config_callback=None,
            trainer_defaults={"enable_model_summary": False, "devices": 1},
            seed_everything_default=0,
            parser_kwargs={"prog": f"ssnet {command}", "usage": _USAGE[command], "description": ""},
            parser_class=_Parser,
            args=list(argv),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="The run's folder. By default a new one under runs/.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from, or to test.")
        parser.add_optimizer_args((torch.optim.Optimizer,))
        parser.add_lr_scheduler_args()

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=parser.usage)
        early.add_argument("-c", "--config", action="append", default=[])
        early.add_argument("--ckpt_path")
        named = early.parse_known_args(args)[0]
        configs = [Path(name).expanduser() for name in named.config]
        if self.command == "fit" and named.ckpt_path and not any(map(read_config, configs)):
            # A resumed run keeps its own options, but for those that are given.
            own = Path(named.ckpt_path).with_name("config.yaml")
            args, configs = (["--config", str(own), *args], [own, *configs]) if read_config(own) else (args, configs)
        self.config = parser.parse_args(args)
        for path in configs:
            if saved := read_config(path):
                self._follow_run(saved, path.parent, given={word.partition("=")[0] for word in args})

    def _follow_run(self, saved: dict[str, Any], folder: Path, given: set[str]) -> None:
        """A run is where its config is, whatever its folder was called and wherever it was started from."""
        self.run, config = folder, self.config
        if config.out == saved["out"] and "--out" not in given:
            config.out = str(folder)
        if config.data.root == saved["data"]["root"] and "--data.root" not in given:
            config.data.root = str(data_root(saved, folder))
        # A seed that only repeats the run's gives way to a new --seed_everything.
        for part in ("model", "data"):
            if config[part].seed == saved.get("seed_everything") and f"--{part}.seed" not in given:
                config[part].seed = None

    def after_instantiate_classes(self) -> None:
        # LightningCLI would give these all the parameters as one group, before there is a model.
        for option, attribute in {"optimizer": "optimizer", "lr_scheduler": "scheduler"}.items():
            if init := self.config_init.get(option):
                setattr(self.model, attribute, functools.partial(instantiate_class, init=init))

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """The commands make the trainer themselves, once they know the data and the run's folder."""

    def save_config(self, folder: Path) -> None:
        """Write every option, as resolved, to the run's ``config.yaml``."""
        resolved = self.config.clone()
        resolved.out, resolved.ckpt_path = str(folder), None
        resolved.model.recipe = resolved.model.recipe or self.model.model.blueprint.get("recipe")
        if isinstance(resolved.data.root, str):
            resolved.data.root = str(Path(resolved.data.root).expanduser().absolute())
        with atomic_path(folder / "config.yaml") as partial:
            partial.write_text(self.parser.dump(resolved), encoding="utf-8")

    def fast_precision(self) -> str | None:
        """Mixed bfloat16 if the device has instructions for it, unless the user chose a precision or plugins."""
        config = self.config.trainer
        device = {"cpu": "cpu", "cuda": "cuda", "gpu": default_device()}.get(_accelerator(config.accelerator))
        present = device == "cpu" or (device == "cuda" and torch.cuda.is_available())
        free = config.precision is None and not config.plugins
        return "bf16-mixed" if free and present and has_bfloat16(torch.device(str(device))) else None

    def make_trainer(self, callbacks: Sequence[Any] = (), **defaults: Any) -> Trainer:
        """The configured trainer, with more callbacks, and with defaults for the options that were left unset."""
        config = self.config_init.trainer
        if re.search("spawn|fork|notebook", str(config["strategy"])):
            raise ValueError(f"The strategy {config['strategy']} is for Python code: give the commands ddp.")
        # A run's own callbacks are for training. Those that average weights would change the ones being tested.
        own = [c for c in _listed(config["callbacks"]) if self.command == "fit" or isinstance(c, ProgressBar)]

        def announce(trainer: Trainer, _: Any, stage: str) -> None:
            if stage == self.command:
                print_device(trainer.strategy.root_device)

        callbacks = [LambdaCallback(setup=announce), *own, *callbacks]
        defaults["enable_progress_bar"] = sys.stderr.isatty() or any(isinstance(c, ProgressBar) for c in own)
        defaults["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
        options = {name: value for name, value in defaults.items() if config[name] is None}
        options["accelerator"] = _accelerator(config["accelerator"])
        options["plugins"] = [*_listed(config["plugins"]), SafeCheckpointIO()]
        return super().instantiate_trainer(**options, callbacks=callbacks)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
