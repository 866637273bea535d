"""Compare recipes by the papers' protocols."""

import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import k_folds, split_per_class
from ssnet_torch.models.registry import recipe_settings
from ssnet_torch.models.running import show_progress
from ssnet_torch.training.devices import autocast, default_device, usable_device
from ssnet_torch.training.metrics import classification_metrics
from ssnet_torch.training.solving import outputs_for, solved_model

_TITLES = {
    "accuracy": "Accuracy",
    "mean_class_accuracy": "Mean class accuracy",
    "map": "mAP",
    "precision_at_10": "Precision at 10",
    "precision_at_20": "Precision at 20",
}


@dataclasses.dataclass
class Result:
    """One recipe's figures, as fractions, for each run of a protocol.

    When each image has one class, ``predicted`` and ``labels`` index ``classes`` for the test images of all runs.
    """

    recipe: str
    descriptor_length: int = 0
    seconds: float = 0.0
    runs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    classes: list[str] = dataclasses.field(default_factory=list, repr=False)
    predicted: list[int] = dataclasses.field(default_factory=list, repr=False)
    labels: list[int] = dataclasses.field(default_factory=list, repr=False)

    def titles(self) -> dict[str, str]:
        """The title of each figure that is a share, by its name."""
        return {name: _TITLES.get(name, name) for name in self.runs[0] if name != "loss"}

    def describe(self, name: str) -> str:
        """A figure in percent, as mean ± standard deviation if there were several runs."""
        figure = self.summary()[name]
        return f"{100 * figure['mean']:.1f}" + (f" ± {100 * figure['std']:.1f}" if len(self.runs) > 1 else "")

    def summary(self) -> dict[str, dict[str, float]]:
        """Each figure's ``mean`` and sample standard deviation ``std`` over the runs."""
        columns = {name: [run[name] for run in self.runs] for name in self.runs[0]}
        return {
            name: {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else 0.0}
            for name, values in columns.items()
        }


def evaluate(
    data: Any,
    recipes: Sequence[str] = ("gap", "ssnet"),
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
    batch_size: int = 16,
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
    """
    own = settings_for_each(recipes, settings or {})
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}.")
    place = usable_device(device or default_device())
    opened = open_data(data, skip_unreadable=skip_unreadable)
    counts: dict[str, Any] = {"val_per_class": val_per_class, "test_per_class": test_per_class}
    runs = [
        (s, split) for s in range(seed, seed + repeats) for split in _splits(opened, train_per_class, counts, folds, s)
    ]
    options: dict[str, Any] = {"batch_size": batch_size, "cache": cache, "progress": progress}
    results = [Result(recipe) for recipe in recipes]
    work = [(result, *run) for run in runs for result in results]
    for result, run_seed, split in show_progress(work, "Evaluating", progress):
        start = time.perf_counter()
        building = {"pretrained": pretrained, "settings": own[result.recipe], "device": place, "seed": run_seed}
        with autocast(place, precision):
            model = solved_model(result.recipe, backbone, split["train"], **building | options)
            logits = outputs_for(model, split["test"], **options)
        result.runs.append(classification_metrics(logits, split["test"].labels))  # type: ignore[arg-type]
        if not model.multilabel:
            result.classes = model.classes
            result.predicted += logits.argmax(1).tolist()
            result.labels += split["test"].labels.tolist()  # type: ignore[union-attr]
        result.descriptor_length = model.out_features
        result.seconds += time.perf_counter() - start
    return results


def settings_for_each(recipes: Sequence[str], settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Share settings out among the recipes that have them."""
    own = {name: {key: settings[key] for key in recipe_settings(name) if key in settings} for name in recipes}
    if unused := [key for key in settings if all(key not in taken for taken in own.values())]:
        raise ValueError(f"None of the recipes {', '.join(recipes)} has the setting {unused[0]!r}.")
    return own


def results_table(results: Sequence[Result]) -> str:
    """A Markdown table of percentages, as mean ± standard deviation."""
    titles = results[0].titles()
    rows = [["Recipe", "Length", *titles.values()]]
    rows += [[result.recipe, f"{result.descriptor_length:,}", *map(result.describe, titles)] for result in results]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _splits(
    opened: dict[str, ImageSet], train_per_class: int | None, counts: dict[str, Any], folds: int | None, seed: int
) -> Iterator[dict[str, ImageSet]]:
    if train_per_class is None and any(counts.values()):
        raise ValueError("val_per_class and test_per_class go with train_per_class.")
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
