"""Compare recipes at retrieval."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.sources import open_data
from ssnet_torch.models.registry import create_model
from ssnet_torch.models.running import show_progress
from ssnet_torch.retrieval.describer import DIMS, WHITEN, Describer
from ssnet_torch.retrieval.metrics import retrieval_metrics
from ssnet_torch.training.devices import autocast, default_device, usable_device
from ssnet_torch.training.protocols import Result, settings_for_each
from ssnet_torch.training.solving import fit_to_images


def evaluate_retrieval(
    data: Any,
    recipes: Sequence[str] = ("gap", "ssnet"),
    backbone: str | nn.Module | None = None,
    *,
    dims: int = DIMS,
    whiten: float = WHITEN,
    repeats: int = 1,
    settings: dict[str, Any] | None = None,
    pretrained: bool = True,
    skip_unreadable: bool = False,
    device: str | None = None,
    precision: str = "32-true",
    batch_size: int = 16,
    cache: str | bool = True,
    seed: int = 0,
    progress: bool = True,
) -> list[Result]:
    """Describe labelled images as an index would, without their labels, and let each query all the others.

    Any splits of the data are joined. ``dims`` and ``whiten`` are as for :func:`index_images`, and the other arguments
    as for :func:`ssnet_torch.training.evaluate`.
    """
    own = settings_for_each(recipes, settings or {})
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}.")
    splits = open_data(data, training=False, skip_unreadable=skip_unreadable).values()
    images = ImageSet.from_paths([item for split in splits for item in split.items])
    labels = torch.cat([split.membership() for split in splits])
    place, results = usable_device(device or default_device()), [Result(recipe) for recipe in recipes]
    work = [(result, run_seed) for run_seed in range(seed, seed + repeats) for result in results]
    for result, run_seed in show_progress(work, "Evaluating", progress):
        start = time.perf_counter()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run_seed)
            model = create_model(result.recipe, backbone, 0, pretrained, **own[result.recipe])
        describer = Describer(model, dims, whiten).to(place)
        with autocast(place, precision):
            fit_to_images(describer, images, batch_size=batch_size, cache=cache, seed=run_seed, progress=progress)
            with cached_features(describer, cache):
                descriptors = describer.describe_all(images, batch_size, progress)
        result.runs.append(retrieval_metrics(descriptors, labels))
        result.descriptor_length = describer.out_features
        result.seconds += time.perf_counter() - start
    return results
