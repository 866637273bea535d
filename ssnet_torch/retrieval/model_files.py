"""An index's folder: its header, its own copy of the model, and the lock that writers take in turn."""

import contextlib
import copy
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import nn

from ssnet_torch.models.checkpoints import load, save
from ssnet_torch.retrieval.describer import Describer
from ssnet_torch.retrieval.store import DESCRIPTORS, TABLE, Store, damaged
from ssnet_torch.runtime.files import atomic_path, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
HEADER, MODEL, COMPACT, LOCK = "index.json", "model.ckpt", "compact.safetensors", ".lock"
FILES = (HEADER, MODEL, COMPACT, LOCK, DESCRIPTORS, TABLE, f"{TABLE}-journal")
_FORMAT_1_SKETCH_WIDTH = 2**16


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Wait for other writers. The system frees the lock of one that is killed."""
    _check_own(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another run to finish writing to %s.", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _check_own(folder: Path) -> None:
    """Refuse to write among, or through links into, files that are not the index's own."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"An index is a folder, but {folder} is a file.")
    for file in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another writer's journal comes and goes.
            if file.name in FILES and (file.is_symlink() or file.stat().st_nlink > 1):
                raise ValueError(f"{file} is a link, so writing would change another file: put a copy in its place.")
    names = [entry.name for entry in folder.glob("[!.]*")]
    if names and not (folder / HEADER).exists():
        raise ValueError(f"{folder} holds {names[0]} but no {HEADER}, so it is not an index: name a new folder.")


def fitted_to(folder: Path) -> int:
    """How many images the index was fitted to; 0 if there is none yet, or its making was cut short."""
    return _header(folder)["fitted_to"] if (folder / HEADER).exists() else 0


def create(folder: Path, describer: Describer, sample_size: int) -> Store:
    """Write an index with no images. The header comes first, so that a rerun knows the other files to be its own."""
    write_json(folder / HEADER, {"format_version": FORMAT_VERSION, "fitted_to": 0})
    save(describer.model, folder / MODEL)
    with atomic_path(folder / COMPACT) as partial:
        # save_file would make it readable by its owner alone.
        partial.write_bytes(safetensors.torch.save(describer.compact.state_dict()))
    store = Store(folder, describer.out_features)
    store.create()
    checksums = {name: _checksum(folder / name) for name in (MODEL, COMPACT)}
    reduction = {"dims": describer.dims, "whiten": describer.whiten, "sketch_width": describer.sketch_width}
    write_json(
        folder / HEADER, {"format_version": FORMAT_VERSION, "fitted_to": sample_size, **reduction, "sha256": checksums}
    )
    return store


def read(folder: Path, backbone: nn.Module | None, pool: nn.Module | None) -> tuple[Describer, Store, int]:
    """An index's model, its images and its format version, offline and without running code from its files."""
    if not (folder / HEADER).is_file():
        raise FileNotFoundError(f"There is no index in {folder}, as {HEADER} is missing: make one with ssnet index.")
    header = _header(folder)
    if not header["fitted_to"]:
        raise ValueError(f"The index in {folder} is unfinished: run ssnet index again.")
    for name in (MODEL, COMPACT):
        if not (folder / name).is_file() or _checksum(folder / name) != header["sha256"].get(name):
            raise damaged(folder, f"{name} is missing or has changed")
    try:
        model = load(folder / MODEL, copy.deepcopy(backbone), copy.deepcopy(pool))
    except ValueError as error:
        cause = str(error).replace("load(path,", "open_index(folder,")
        raise ValueError(f"Cannot open the index in {folder}. {cause}") from error
    describer = Describer(model, header["dims"], header["whiten"], header["sketch_width"])
    try:
        describer.compact.load_state_dict(safetensors.torch.load_file(folder / COMPACT))
    except RuntimeError as error:
        raise damaged(folder, f"{HEADER} does not match {COMPACT}") from error
    return describer, Store(folder, describer.out_features), header["format_version"]


def _header(folder: Path) -> dict[str, Any]:
    try:
        header = json.loads((folder / HEADER).read_bytes())
    except ValueError as error:
        raise damaged(folder, f"{HEADER}: {error}") from error
    match header:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"The index in {folder} has format version {version}, and this ssnet_torch reads up to "
                f"{FORMAT_VERSION}: upgrade it."
            )
        case {"format_version": int(), "fitted_to": 0}:
            return header
        case {"format_version": int(), "fitted_to": int(), "dims": int(), "whiten": float(), "sha256": dict()}:
            if header["format_version"] == 1:
                header["sketch_width"] = _FORMAT_1_SKETCH_WIDTH
            if isinstance(header.get("sketch_width"), int):
                return header
    raise damaged(folder, f"{HEADER} is not an index's header")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
