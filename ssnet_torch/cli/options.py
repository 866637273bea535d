"""Options that several commands share."""

import argparse
from typing import Any

import yaml

from ssnet_torch.cli import COMMANDS


def command_parser(name: str) -> argparse.ArgumentParser:
    summary = COMMANDS[name]
    return argparse.ArgumentParser(prog=f"ssnet {name}", description=f"{summary[0].upper()}{summary[1:]}.")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def add_model_options(parser: argparse.ArgumentParser, backbone: str | None = None) -> None:
    """``backbone``, ``pretrained`` and ``settings``."""
    parser.add_argument(
        "--backbone", default=backbone, help=f"a timm name, or torchvision/NAME (default: {backbone or 'by recipe'})"
    )
    parser.add_argument("--no-pretrained", dest="pretrained", action="store_false", help="use random weights")
    parser.add_argument(
        "--set",
        dest="settings",
        type=setting,
        action=MergeSettings,
        default={},
        metavar="NAME=VALUE",
        help="a recipe's setting, such as 'scales=[224,448]'; may be repeated",
    )


def add_device_options(parser: argparse.ArgumentParser) -> None:
    """``accelerator``, ``devices``, ``num_nodes``, ``num_workers``, ``precision`` and ``batch_size``."""
    parser.add_argument(
        "--accelerator", "--device", default="auto", help="cpu or cuda (default: a GPU if there is one)"
    )
    parser.add_argument("--devices", type=positive, default=1, help="how many devices on each node share the images")
    parser.add_argument("--num-nodes", type=positive, default=1)
    parser.add_argument("--num-workers", type=int, help="processes that read the images (default: none; threads do)")
    add_batch_options(parser)


def add_single_device_option(parser: argparse.ArgumentParser) -> None:
    """``device``."""
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_cache_options(parser: argparse.ArgumentParser) -> None:
    """``cache``."""
    parser.add_argument("--cache", default=True, metavar="DIR", help="where to keep the backbone's maps")
    parser.add_argument("--no-cache", dest="cache", action="store_false")


def add_batch_options(parser: argparse.ArgumentParser) -> None:
    """``precision`` and ``batch_size``."""
    parser.add_argument("--precision", default="32-true", choices=["32-true", "bf16-mixed", "16-mixed"])
    parser.add_argument("--batch-size", type=positive, help="images in one pass (default: as suits the device)")


def add_descriptor_options(parser: argparse.ArgumentParser) -> None:
    """``dims`` and ``whiten``, each only if it is given."""
    group = parser.add_argument_group("descriptors for retrieval", argument_default=argparse.SUPPRESS)
    group.add_argument("--dims", type=int, metavar="F", help="their most values; 0 for the model's own (default: 512)")
    group.add_argument("--whiten", type=float, metavar="W", help="even out their variances, from 0 to 1 (default: 0)")


def setting(text: str) -> dict[str, Any]:
    """``NAME=VALUE`` as a dict of one entry."""
    name, equals, value = text.partition("=")
    try:
        parsed = yaml.safe_load(value)
    except yaml.YAMLError:
        equals = ""
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE with a YAML value, got {text!r}")
    return {name.replace("-", "_"): parsed}


class MergeSettings(argparse.Action):
    """Gathers a repeated option's settings in one dict."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) | values)
