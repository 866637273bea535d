"""The ``ssnet`` command. Each subcommand is a module with ``main(argv)``, imported only when it is run."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "demo": "train and test on sample photos, and draw each stage",
    "fit": "train a classifier on a folder of class folders, or a CSV",
    "test": "score a checkpoint on labelled images",
    "predict": "label images with a checkpoint",
    "extract": "save the descriptors of images",
    "explain": "draw the regions that decided an image's class",
    "export": "write a checkpoint as one ONNX file",
    "evaluate": "compare recipes by a paper's protocol",
    "choose": "pick settings by cross-validation on training images",
    "index": "make images searchable, or add them to an index",
    "search": "find the indexed images most like some others",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else [str(word) for word in argv]
    parser = argparse.ArgumentParser(
        prog="ssnet",
        description="Pool local image features better than average pooling does.",
        epilog="ssnet COMMAND --help lists a command's options. SSNET_DEBUG=1 shows the traceback of an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return importlib.import_module(f"{__name__}.{command}").main(argv[1:]) or 0
    except Exception as error:
        message = _message(error)
        if message is None or os.environ.get("SSNET_DEBUG"):
            raise
        print(f"ssnet {command}: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _message(error: Exception) -> str | None:
    """What to say of an error that the user can cure. Types go by name, since importing them would slow --help."""
    kind = type(error).__name__
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error):
        return "Out of memory. Lower the batch size, or the recipe's scales or widths; SSNET_DEBUG=1 shows where."
    return str(error) if isinstance(error, ValueError | OSError) or kind == "MisconfigurationException" else None
