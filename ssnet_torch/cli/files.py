"""What the commands that run a model over image files share."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssnet_torch.cli.options import add_device_options, command_parser

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from ssnet_torch.models.model import Model


def files_parser(name: str) -> argparse.ArgumentParser:
    """A command's parser, with ``checkpoint``, ``paths`` and the options of the devices."""
    parser = command_parser(name)
    parser.add_argument("checkpoint", metavar="CKPT", help="written by ssnet fit or ssnet_torch.save")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="images, or folders to search at any depth")
    add_device_options(parser)
    return parser


def load_classifier(path: str | Path) -> "Model":
    """A checkpoint's model, once it is sure that its logits mean something."""
    from ssnet_torch.models.checkpoints import load

    model = load(path)
    if not model.num_classes:
        raise ValueError(f"{path} has no classes: use ssnet extract for its descriptors.")
    if not model.head.is_trained:
        raise ValueError(f"The head of {path} was never fitted or trained: run ssnet fit or ssnet_torch.fit.")
    return model


def write_results(
    args: argparse.Namespace,
    model: "nn.Module",
    function: Callable[[Any], "Tensor"],
    write: Callable[[Iterator[tuple[Path, "Tensor"]]], None],
) -> int:
    """Pass each readable image's path and result to ``write`` on rank 0, name the others, and give the status."""
    from ssnet_torch.data.folders import list_images
    from ssnet_torch.data.messages import first_few
    from ssnet_torch.models.inference import run_files
    from ssnet_torch.runtime.devices import autocast, print_device
    from ssnet_torch.runtime.ranks import rank_and_size

    paths = list_images(args.paths)
    device = _own_device(args)
    print_device(device)
    model.to(device)
    failures: list[str] = []
    cure = (
        "its training may have diverged, so fit it again" if args.precision == "32-true" else "try --precision 32-true"
    )

    def results() -> Iterator[tuple[Path, "Tensor"]]:
        with autocast(device, args.precision):
            for outputs in run_files(model, paths, function, batch_size=args.batch_size, num_workers=args.num_workers):
                failures.extend(outputs.failures)
                for path, values in zip(outputs.paths, outputs.values, strict=True):
                    if values.isfinite().all():
                        yield path, values
                    else:
                        failures.append(f"The model gave NaN or inf for {path}: {cure}.")
        if len(failures) == len(paths):
            raise ValueError("No image gave a result:\n" + first_few(failures, "\n"))

    if rank_and_size()[0] > 0:
        for _ in results():
            pass
        return 0
    write(results())
    print(f"Wrote {len(paths) - len(failures)} of {len(paths)} images to {args.out}")
    return report_failures(failures)


def _own_device(args: argparse.Namespace) -> "torch.device":
    """Lightning is slow to import, so it is left to runs on several devices."""
    if args.devices * args.num_nodes > 1:
        from ssnet_torch.cli.lightning import launch

        return launch(args)
    from ssnet_torch.runtime.devices import usable_device

    return usable_device({"auto": None, "gpu": "cuda"}.get(args.accelerator, args.accelerator))


def report_failures(failures: list[str]) -> int:
    """Name the files that could not be read, and give the command's exit status."""
    from ssnet_torch.data.messages import first_few

    if failures:
        print(first_few(failures, "\n", shown=50), file=sys.stderr)
    return int(bool(failures))
