"""Compare recipes at retrieval."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.sources import open_data
from ssnet_torch.evaluation.protocols import measure_each, seeds_of, settings_for_each
from ssnet_torch.evaluation.results import Result
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.registry import DEFAULT_RECIPE
from ssnet_torch.retrieval.describer import DIMS, SAMPLE_IMAGES, WHITEN, Describer
from ssnet_torch.retrieval.metrics import retrieval_metrics
from ssnet_torch.retrieval.recipe_defaults import search_model
from ssnet_torch.runtime.devices import autocast, usable_device
from ssnet_torch.runtime.modes import seeded


def evaluate_retrieval(
    data: Any,
    recipes: Sequence[str] = ("probe", DEFAULT_RECIPE),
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
    batch_size: int | None = None,
    cache: str | bool = True,
    seed: int = 0,
    progress: bool = True,
) -> list[Result]:
    """Describe labelled images as an index would, without their labels, and let each query all the others.

    The figures are those of a search with re-ranking, and under ``plain_`` without. Any splits of the data are joined.
    ``dims`` and ``whiten`` are as for :func:`index_images`, and the rest as for :func:`ssnet_torch.training.evaluate`.

    Example:
        >>> images = ImageSet.from_paths(torch.rand(8, 3, 40, 40), ["cat", "dog"] * 4)
        >>> (result,) = evaluate_retrieval(images, ["bow"], settings={"num_codewords": 4}, progress=False)
        >>> list(result.summary())
        ['precision_at_10', 'precision_at_20', 'map', 'plain_precision_at_10', 'plain_map']
    """
    own, seeds, place = settings_for_each(recipes, settings or {}), seeds_of(seed, repeats), usable_device(device)
    images, labels = joined(open_data(data, training=False, skip_unreadable=skip_unreadable).values())
    options: dict[str, Any] = {"batch_size": batch_size, "cache": cache, "progress": progress}

    def measure(result: Result, run_seed: int) -> None:
        with seeded(run_seed):
            model = search_model(result.recipe, backbone, pretrained, **own[result.recipe])
        with autocast(place, precision):
            descriptors = describe_all(Describer(model, dims, whiten).to(place), images, seed=run_seed, **options)
        plain = {f"plain_{name}": value for name, value in retrieval_metrics(descriptors, labels, at=[10]).items()}
        result.runs.append(retrieval_metrics(descriptors, labels, rerank=True) | plain)
        result.descriptor_length = descriptors.shape[1]

    return measure_each(recipes, seeds, measure)


def joined(splits: Collection[ImageSet]) -> tuple[ImageSet, Tensor]:
    """The images of all splits without their labels, and those labels."""
    images = ImageSet.from_paths([item for split in splits for item in split.items])
    images.facts = [facts for split in splits for facts in split.survey()]
    return images, torch.cat([split.membership() for split in splits])


def describe_all(describer: Describer, images: ImageSet, *, seed: int = 0, **options: Any) -> Tensor:
    """Fit a describer to a sample, as a new index of these images would, and return all their descriptors."""
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    sample, rest = order[:SAMPLE_IMAGES].sort().values, order[SAMPLE_IMAGES:]
    describer.model.intensity_range = images.intensity_range
    parts = [describer.fit(images.subset(sample), seed=seed, **options)]
    if len(rest):
        parts.append(outputs_for(describer.model, images.subset(rest), describer, **options))
    return torch.cat(parts)[torch.cat([sample, rest]).argsort()]
