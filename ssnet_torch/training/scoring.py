"""The figures of a finished run."""

from pathlib import Path

from pytorch_lightning import Trainer

from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule


def score_best(trainer: Trainer, module: ClassifierModule, data: ImageDataModule, folder: Path) -> dict[str, float]:
    """``cv_`` figures for the solved head on its training images, and ``val_`` and ``test_`` for ``best.ckpt``."""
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
