"""The figures that a recipe reached, and their table."""

import dataclasses
import statistics
from collections.abc import Sequence

_TITLES = {
    "accuracy": "Accuracy",
    "mean_class_accuracy": "Mean class accuracy",
    "map": "mAP",
    "precision_at_10": "Precision at 10",
    "precision_at_20": "Precision at 20",
    "plain_precision_at_10": "At 10, not re-ranked",
    "plain_map": "mAP, not re-ranked",
}


@dataclasses.dataclass
class Result:
    """One recipe's figures, as fractions, for each run of a protocol.

    When each image has one class, ``predicted`` and ``labels`` index ``classes`` for the test images of all runs.

    Example:
        >>> Result("gap", runs=[{"map": 0.7}, {"map": 0.8}]).describe("map")
        '75.0 ± 7.1'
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


def results_table(results: Sequence[Result]) -> str:
    """A Markdown table of percentages, as mean ± standard deviation.

    Example:
        >>> print(results_table([Result("gap", 512, runs=[{"accuracy": 0.7}, {"accuracy": 0.8}])]))
        | Recipe | Length | Accuracy   |
        | ------ | ------ | ---------- |
        | gap    | 512    | 75.0 ± 7.1 |
    """
    titles = results[0].titles()
    rows = [["Recipe", "Length", *titles.values()]]
    rows += [[result.recipe, f"{result.descriptor_length:,}", *map(result.describe, titles)] for result in results]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
