"""Choose among candidate settings by cross-validation on training images."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.registry import create_model, warn_of_unused_backbone
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.devices import usable_device
from ssnet_torch.runtime.modes import seeded
from ssnet_torch.runtime.progress import progress_heading


@dataclasses.dataclass
class Trial:
    """One combination of the candidates, and its cross-validated figures, as from ``classification_metrics``."""

    settings: dict[str, Any]
    metrics: dict[str, float]


def choose_settings(
    images: ImageSet,
    recipe: str,
    candidates: Mapping[str, Sequence[Any]],
    backbone: str | nn.Module | None = None,
    *,
    settings: dict[str, Any] | None = None,
    share_stages: bool = False,
    pretrained: bool = True,
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> list[Trial]:
    """Try every combination of the candidates, and return the trials with the best first.

    Each image is scored by a head that has not seen it; PCA and codebooks, which use no labels, see all the images.
    Trials are ranked by log loss, which ties less and varies less than accuracy.

    Args:
        images: The labelled training images. Keep test images out.
        recipe: Its name.
        candidates: The values to try for each setting, such as ``{"lambda1": [10, 100], "lambda2": [10, 100]}``.
        backbone: For a recipe that has one.
        settings: Those that stay fixed.
        share_stages: Fit PCA and codebooks once, for all trials. Use it only for settings that act after those
            stages, as the lambdas do.

    Example:
        >>> images = ImageSet.from_paths(torch.rand(8, 3, 40, 40), ["cat", "dog"] * 4)
        >>> trials = choose_settings(images, "bow", {"num_codewords": [4, 8]}, progress=False)
        >>> sorted(trial.settings["num_codewords"] for trial in trials)
        [4, 8]
    """
    if images.labels is None:
        raise ValueError("Choosing settings needs labelled images.")
    for name, values in candidates.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"The candidates for {name} must be a list of values, such as [1,2], got {values!r}.")
    grid = [dict(zip(candidates, values, strict=True)) for values in itertools.product(*candidates.values())]
    place = usable_device(device)
    warn_of_unused_backbone(recipe, backbone)
    trials: list[Trial] = []
    fitted: dict[str, Fittable] = {}
    for number, chosen in enumerate(grid, start=1):
        with seeded(seed):
            model = create_model(recipe, backbone, len(images.classes), pretrained, **(settings or {}) | chosen)
        stages = {name: stage for name, stage in model.named_modules() if isinstance(stage, Fittable)}
        if share_stages and trials:
            _copy_stages(fitted, stages)
        model.to(place)
        with progress_heading(f"Trial {number} of {len(grid)}"):
            solved: Any = solve(model, images, batch_size=batch_size, cache=True, seed=seed, progress=progress)
        trials.append(Trial(chosen, classification_metrics(solved.logits, solved.labels)))
        fitted = stages
    return sorted(trials, key=lambda trial: trial.metrics["loss"])


def _copy_stages(sources: dict[str, Fittable], targets: dict[str, Fittable]) -> None:
    def shapes(stages: dict[str, Fittable]) -> dict[str, list[torch.Size]]:
        return {name: [value.shape for value in stage.state_dict().values()] for name, stage in stages.items()}

    if shapes(sources) != shapes(targets):
        raise ValueError("These candidates change the fitted stages, so they cannot share them: drop share_stages.")
    for name, stage in targets.items():
        stage.load_state_dict(sources[name].state_dict())
