"""A training run's folder, and what keeps the model in it from being lost."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ssnet_torch.data.places import check_output, joins_data, new_run_folder, table_signature
from ssnet_torch.evaluation.review import COLUMNS
from ssnet_torch.models.checkpoints import read_checkpoint

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_MODELS = ("best.ckpt", "last.ckpt")
SCORES = rb'^{\s*("(cv|val|test)_|})'
# How each of a run's other files starts, so that none of the user's own is taken for one.
_RESULTS = {
    "config.yaml": rb"^# pytorch_lightning",
    "metrics.json": SCORES,
    "review.csv": table_signature(COLUMNS),
    "review.png": rb"Matplotlib",
    "confusion.png": rb"Matplotlib",
}


def run_folder(out: str | None, data: Any, resumed: str | None) -> Path:
    """The folder for a run, which never holds another run's model. By default a new one under ``runs/``."""
    if resumed is not None and "optimizer_states" not in read_checkpoint(resumed):
        raise ValueError(f"{resumed} holds only weights, so training cannot go on from it: give a run's last.ckpt.")
    if out is not None or resumed is not None:
        folder = Path(out).expanduser() if out is not None else Path(str(resumed)).parent
    else:
        folder = new_run_folder(data if isinstance(data, str) else "run")
    _check_free(folder, resumed)
    for name, signature in _RESULTS.items():
        check_output(folder / name, signature)
    if isinstance(data, str) and joins_data(folder, data):
        logger.warning("%s is inside the data, so a later run would read it as data: move it afterwards.", folder)
    return folder


def read_config(path: Path) -> dict[str, Any] | None:
    """The options in a run's own ``config.yaml``, as plain data; None for any other file."""
    if path.name != "config.yaml" or not any(path.with_name(name).exists() for name in (*_MODELS, _LOCK)):
        return None
    try:
        config = yaml.safe_load(path.read_bytes())
        return config if config["out"] and config["data"]["root"] else None
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None


def data_root(config: dict[str, Any], folder: Path) -> Path:
    """Where a run's data is. A relative path counts from where the run was started, as far as its ``out`` tells."""
    root, out = Path(str(config["data"]["root"])).expanduser(), Path(config["out"])
    from_start = folder.resolve().joinpath(*[".."] * len(out.parts), root).resolve()
    return from_start if not (out.is_absolute() or root.is_absolute()) and from_start.exists() else root


@contextlib.contextmanager
def claimed(folder: Path, resumed: str | None) -> Iterator[None]:
    """Keep other runs out of the folder. The system frees the lock of one that is killed."""
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder}: choose another --out.") from None
    with lock:
        _check_free(folder, resumed)
        for left_by_a_kill in folder.glob(".*.partial.ckpt"):
            left_by_a_kill.unlink()
        yield


def remove_if_empty(folder: Path) -> None:
    """Give up a claimed folder that holds no file but its lock, so that the next run can have its name."""
    if all(path.is_dir() or path == folder / _LOCK for path in folder.rglob("*")):
        with contextlib.suppress(OSError):  # Windows keeps a file that is open.
            (folder / _LOCK).unlink()
            for path in sorted([folder, *folder.rglob("*")], reverse=True):
                path.rmdir()


def _check_free(folder: Path, resumed: str | None) -> None:
    holds_model = any((folder / name).exists() for name in _MODELS)
    if holds_model and not (resumed and Path(resumed).parent.samefile(folder)):
        last = folder / "last.ckpt"
        resume = f", or resume it with --ckpt_path {last}" if last.exists() else ""
        raise FileExistsError(
            f"{folder} already holds a trained model. Choose another --out or remove that one{resume}."
        )
