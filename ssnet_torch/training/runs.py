"""A training run's folder: its checkpoints, and what keeps them from being lost."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ssnet_torch.models.atomic import atomic_path, check_writable, unused_path
from ssnet_torch.models.checkpoints import read_checkpoint
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and reads them without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_path(path) as partial:
            torch.save(checkpoint, partial)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


def run_folder(out: str | None, data: Any, resumed: str | None) -> Path:
    """The folder for a run, which never holds another run's model. By default a new one under ``runs/``."""
    if resumed is not None and "optimizer_states" not in read_checkpoint(resumed):
        raise ValueError(f"{resumed} holds only weights, so training cannot go on from it: give a run's last.ckpt.")
    if out is not None or resumed is not None:
        folder = Path(out).expanduser() if out is not None else Path(str(resumed)).parent
    else:
        name = Path(data).resolve().stem if isinstance(data, str) else "run"
        folder = unused_path(Path("runs", name))
    _check_free(folder, resumed)
    check_writable(folder / "best.ckpt")
    return folder


@contextlib.contextmanager
def claimed(folder: Path, resumed: str | None) -> Iterator[None]:
    """Keep other runs out of the folder. The system frees the lock of one that is killed."""
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder}: choose another --out.") from None
    with lock:
        _check_free(folder, resumed)
        for left_by_a_kill in folder.glob(".*.partial.ckpt"):
            left_by_a_kill.unlink()
        yield


def checkpoint_callbacks(folder: Path, validated: bool) -> list[ModelCheckpoint]:
    """``best.ckpt`` has the lowest validation loss, or else the latest weights. ``last.ckpt`` resumes a run."""
    best = ModelCheckpoint(
        folder,
        "best",
        monitor="val_loss" if validated else "step",
        mode="min" if validated else "max",
        save_weights_only=True,
        enable_version_counter=False,
    )
    return [best, ModelCheckpoint(folder, "last", enable_version_counter=False)]


def score_best(trainer: Trainer, module: ClassifierModule, data: ImageDataModule, folder: Path) -> dict[str, float]:
    """The figures of a finished run: ``cv_`` for the solved head on its training images, and those of ``best.ckpt``."""
    scores = {f"cv_{name}": value for name, value in module.cross_validation.items()}
    best = folder / "best.ckpt" if module.finetune and not trainer.fast_dev_run else None  # type: ignore[attr-defined]
    if best is None and "val_loss" in trainer.callback_metrics:
        scores |= {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
    elif "val" in data.splits and trainer.limit_val_batches:
        scores |= trainer.validate(module, datamodule=data, ckpt_path=best, verbose=False)[0]
    if "test" in data.splits:
        scores |= trainer.test(module, datamodule=data, ckpt_path=best, verbose=False)[0]
    return scores


def describe_scores(scores: dict[str, float]) -> str:
    """A line for each split that was scored."""
    titles = {"cv": "Cross-validation of the solved head", "val": "Validation", "test": "Test"}
    lines = []
    for split in (split for split in titles if f"{split}_accuracy" in scores):
        count = f" on {scores[f'{split}_images']:.0f} images" if f"{split}_images" in scores else ""
        accuracy, by_class, precision = (
            scores[f"{split}_{name}"] for name in ("accuracy", "mean_class_accuracy", "map")
        )
        lines.append(
            f"{titles[split]}{count}: accuracy {accuracy:.1%}, mean class accuracy {by_class:.1%}, mAP {precision:.1%}"
        )
    return "\n".join(lines)


def _check_free(folder: Path, resumed: str | None) -> None:
    holds_model = any((folder / name).exists() for name in ("best.ckpt", "last.ckpt"))
    if holds_model and not (resumed and Path(resumed).parent.samefile(folder)):
        raise FileExistsError(
            f"{folder} already holds a trained model. Choose another --out, remove that one, "
            f"or resume it with --ckpt_path {folder / 'last.ckpt'}."
        )
