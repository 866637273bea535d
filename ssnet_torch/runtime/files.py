"""Write a file so that a crash leaves either the old one or the new one, whole."""

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden neighbour of ``path`` to write to, which takes its place when the block ends without error.

    Args:
        path: The file to make or replace. Missing folders are created.
        durable: Whether to wait for the disk first, so that the file also survives a power cut.
    """
    name, path = f".{uuid.uuid4().hex}.partial{Path(path).suffix}", _target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(name)
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    """Make or replace a JSON file."""
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def check_writable(path: str | os.PathLike[str]) -> None:
    """Find out before long work, and without making anything, whether a file can be written."""
    folder = next(parent for parent in _target(path).parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write {path}, because of {folder}: {error.strerror}. Choose another place.") from error


def _target(path: str | os.PathLike[str]) -> Path:
    """The file behind any links, so that moving another into its place replaces neither a link nor a device."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"Cannot write {path}, which is a folder, a pipe or a device: name a file.")
    return Path(os.path.realpath(path))
