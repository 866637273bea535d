"""Write a file so that a crash leaves either the old one or the new one, whole."""

import contextlib
import errno
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden neighbour of ``path`` to write to, which takes its place when the block ends without error.

    Args:
        path: The file to make or replace. Missing folders are created.
        durable: Whether to wait for the disk first, so that the file also survives a power cut.
    """
    given, name, path = path, f".{uuid.uuid4().hex}.partial{Path(path).suffix}", _target(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(name)
    try:
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:
        if cause := _lack_of_room(error, partial):
            raise OSError(f"Cannot write {given}: {cause}. Free some space, or choose another place.") from error
        raise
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


def _lack_of_room(error: Exception, partial: Path) -> str | None:
    """The system's words for a full disk or quota, if that is why a write failed."""
    if getattr(error, "errno", None) not in _NO_ROOM:
        # torch and NumPy raise errors that do not tell, so the system is asked again.
        try:
            with partial.open("ab") as file:
                file.write(bytes(2**16))
        except OSError as second:
            error = second
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno and error.errno in _NO_ROOM else None


def _target(path: str | os.PathLike[str]) -> Path:
    """The file behind any links, so that moving another into its place replaces neither a link nor a device."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"Cannot write {path}, which is a folder, a pipe or a device: name a file.")
    return Path(os.path.realpath(path))
