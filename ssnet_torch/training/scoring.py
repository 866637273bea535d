"""The figures of a finished run, and the lines that give them."""

import math
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ssnet_torch.data.messages import first_few
from ssnet_torch.data.splits import overlap
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.training.datamodule import ImageDataModule
from ssnet_torch.training.module import ClassifierModule

_TITLES = {"cv": "Cross-validation", "val": "Validation", "test": "Test"}


def score_best(trainer: Trainer, module: ClassifierModule, data: ImageDataModule, folder: Path) -> dict[str, float]:
    """``cv_`` figures for the solved head on its training images, and ``val_`` and ``test_`` for ``best.ckpt``."""
    scores = {f"cv_{name}": value for name, value in module.cross_validation.items()}
    if probe := module.solved and module.solved.probe:
        scores |= {f"probe_{name}": x for name, x in classification_metrics(probe.logits, probe.labels).items()}
    best = folder / "best.ckpt" if module.finetune and not trainer.fast_dev_run else None  # type: ignore[attr-defined]
    if best is None and "val_loss" in trainer.callback_metrics:
        scores |= {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val_")}
    elif trainer.enable_validation:
        scores |= trainer.validate(module, datamodule=data, ckpt_path=best, verbose=False)[0]
    if "test" in data.splits:
        scores |= trainer.test(module, datamodule=data, ckpt_path=best, verbose=False)[0]
    for split in (split for split in ("val", "test") if f"{split}_images" in scores):
        scores[f"{split}_overlap"] = overlap(data.splits["train"], data.splits[split])
    return scores


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% confidence interval of a share of ``count`` trials.

    Example:
        >>> [round(end, 3) for end in wilson_interval(0.9, 10)]
        [0.596, 0.982]
    """
    pull = 1.96**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (share + pull / 2 - half) / (1 + pull)), (share + pull / 2 + half) / (1 + pull)


def describe_scores(scores: dict[str, float]) -> list[str]:
    """A line for each split that was scored, with what is needed to judge it on the lines below."""
    lines = []
    for split in (split for split in _TITLES if f"{split}_images" in scores):
        count, accuracy, by_class, precision = (
            scores[f"{split}_{name}"] for name in ("images", "accuracy", "mean_class_accuracy", "map")
        )
        low, high = wilson_interval(accuracy, count)
        lines.append(
            f"{_TITLES[split]} on {count:.0f} images: accuracy {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}), "
            f"mean class accuracy {by_class:.1%}, mAP {precision:.1%}"
        )
        if split == "cv" and "probe_accuracy" in scores:
            lines.append(
                f"  A linear probe of the same backbone, on the same folds: accuracy {scores['probe_accuracy']:.1%}, "
                f"mean class accuracy {scores['probe_mean_class_accuracy']:.1%}, mAP {scores['probe_map']:.1%}"
            )
        if seen := scores.get(f"{split}_overlap"):
            some = f"{seen:.0f} of these images are also training images"
            cause = "The model was fitted to these very images" if seen == count else some
            lines.append(f"  {cause}, so the score is too high.")
    return lines


def describe_missed_classes(logits: Tensor, labels: Tensor, classes: list[str]) -> list[str]:
    """A line that names the classes whose cross-validated recall is zero, if there are any."""
    if labels.ndim == 2:
        missed = (labels.bool().any(0) & ~(labels.bool() & (logits > 0)).any(0)).nonzero()[:, 0]
    else:
        missed = labels.unique()[~torch.isin(labels.unique(), labels[logits.argmax(1) == labels])]
    if not len(missed):
        return []
    names = first_few(classes[k] for k in missed)
    return [f"Cross-validation recognised no image of {len(missed)} class(es): {names}. Add images, or check labels."]
