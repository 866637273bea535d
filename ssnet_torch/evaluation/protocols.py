"""Compare recipes by the papers' protocols."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import check_counts, k_folds, split_per_class
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.evaluation.results import Result
from ssnet_torch.models.fitting.driver import solved_model
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.registry import DEFAULT_RECIPE, recipe_settings, who_has
from ssnet_torch.runtime.devices import autocast, usable_device
from ssnet_torch.runtime.progress import progress_heading

Run = TypeVar("Run")


def evaluate(
    data: Any,
    recipes: Sequence[str] = (DEFAULT_RECIPE, "probe"),
    backbone: str | nn.Module | None = None,
    *,
    train_per_class: int | None = None,
    val_per_class: int = 0,
    test_per_class: int | None = None,
    folds: int | None = None,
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
    """Fit and test each recipe, with a frozen backbone, on the same splits.

    Data that has splits is used as given. Otherwise it is split by ``train_per_class``, or else into folds.

    Args:
        data: Anything that :func:`ssnet_torch.data.open_data` takes.
        recipes: Their names.
        backbone: For the recipes that have one.
        train_per_class: Train on this many images a class, and test on the rest.
        val_per_class: Set this many more aside, unused, as some protocols do.
        test_per_class: Test on at most this many a class.
        folds: Cross-validate in this many folds; 5 if no other protocol applies.
        repeats: How often to run the protocol, with the seeds ``seed``, ``seed + 1`` and so on.
        settings: Each goes to the recipes that have it.
        precision: The backbone's: ``"32-true"``, ``"bf16-mixed"`` or ``"16-mixed"``.

    Example:
        >>> import torch
        >>> images = ImageSet.from_paths(torch.rand(8, 3, 40, 40), ["cat", "dog"] * 4)
        >>> (result,) = evaluate(images, ["bow"], folds=2, settings={"num_codewords": 4}, progress=False)
        >>> len(result.runs), list(result.summary())
        (2, ['accuracy', 'mean_class_accuracy', 'map', 'loss'])
    """
    own, seeds, place = settings_for_each(recipes, settings or {}), seeds_of(seed, repeats), usable_device(device)
    check_counts(train_per_class, val_per_class, test_per_class)
    opened = open_data(data, skip_unreadable=skip_unreadable)
    counts: dict[str, Any] = {"val_per_class": val_per_class, "test_per_class": test_per_class}
    runs = [(s, split) for s in seeds for split in _splits(opened, train_per_class, counts, folds, s)]
    options: dict[str, Any] = {"batch_size": batch_size, "cache": cache, "progress": progress}

    def measure(result: Result, run: tuple[int, dict[str, ImageSet]]) -> None:
        run_seed, split = run
        building: dict[str, Any] = {"pretrained": pretrained, "settings": own[result.recipe], "seed": run_seed}
        with autocast(place, precision):
            model = solved_model(result.recipe, backbone, split["train"], device=place, **building | options)
            logits = outputs_for(model, split["test"], **options)
        result.runs.append(classification_metrics(logits, split["test"].labels))  # type: ignore[arg-type]
        result.descriptor_length = model.out_features
        if not model.multilabel:
            result.classes = model.classes
            result.predicted += logits.argmax(1).tolist()
            result.labels += split["test"].labels.tolist()  # type: ignore[union-attr]

    return measure_each(recipes, runs, measure)


def measure_each(recipes: Sequence[str], runs: Sequence[Run], measure: Callable[[Result, Run], None]) -> list[Result]:
    """Let ``measure`` add each run to each recipe's result, and time it."""
    results = [Result(recipe) for recipe in recipes]
    for number, run in enumerate(runs, start=1):
        for result in results:
            start = time.perf_counter()
            with progress_heading(f"Run {number} of {len(runs)}, {result.recipe}"):
                measure(result, run)
            result.seconds += time.perf_counter() - start
    return results


def seeds_of(seed: int, repeats: int) -> range:
    """A seed for each repeat of a protocol."""
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}.")
    return range(seed, seed + repeats)


def settings_for_each(recipes: Sequence[str], settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Share settings out among the recipes that have them."""
    own = {name: {key: settings[key] for key in recipe_settings(name) if key in settings} for name in recipes}
    if unused := [key for key in settings if all(key not in taken for taken in own.values())]:
        raise ValueError(f"None of the recipes {', '.join(recipes)} has the setting {unused[0]!r}{who_has(unused[0])}.")
    return own


def _splits(
    opened: dict[str, ImageSet], train_per_class: int | None, counts: dict[str, Any], folds: int | None, seed: int
) -> Iterator[dict[str, ImageSet]]:
    if len(opened) > 1:
        if train_per_class is not None or folds is not None:
            raise ValueError(
                f"This data has its own splits ({', '.join(opened)}): leave out train_per_class and folds."
            )
        yield {"train": opened["train"], "test": opened["test" if "test" in opened else "val"]}
    elif train_per_class is None:
        yield from k_folds(opened["train"], 5 if folds is None else folds, seed)
    elif folds is None:
        yield split_per_class(opened["train"], train_per_class, seed=seed, **counts)
    else:
        raise ValueError("Choose one protocol: train_per_class or folds.")
