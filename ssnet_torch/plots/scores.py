"""How well models did."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.colors import PowerNorm
from torch import Tensor

from ssnet_torch.evaluation.results import Result
from ssnet_torch.plots.figure import Picture
from ssnet_torch.plots.text import plain_text_options, shortened

_MAX_NAMED, _MAX_COUNTED = 120, 50


def confusion(
    predicted: Tensor | Sequence[int], labels: Tensor | Sequence[int], classes: Sequence[str], title: str = ""
) -> Picture:
    """Where each class's images went. Up to 120 classes are named, and up to 50 get counts.

    Args:
        predicted: ``(n, K)`` logits or probabilities, or ``(n,)`` class indices.
        labels: ``(n,)`` class indices.
        classes: The K names.
        title: What was scored.

    Example:
        >>> figure = confusion(torch.tensor([[1.0, 0], [0, 1], [0, 1]]), torch.tensor([0, 0, 1]), ["cat", "dog"])
        >>> figure.axes[0].images[0].get_array().tolist()
        [[50.0, 50.0], [0.0, 100.0]]
    """
    size, counts = len(classes), _count(torch.as_tensor(predicted).cpu(), torch.as_tensor(labels).cpu(), len(classes))
    percent = (100 * counts / counts.sum(1, keepdim=True).clamp(min=1)).numpy()
    names = [shortened(str(name)) for name in classes] if size <= _MAX_NAMED else []
    side, margin = min(2.5 + 0.25 * size, 15), 0.07 * max(map(len, names), default=0)
    figure = Picture(figsize=(side + margin + 1.8, side + 0.85 * margin + 1.1), layout="compressed")
    axes = figure.subplots()
    # The root keeps a few mistakes visible beside a full diagonal.
    image = axes.imshow(percent, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    figure.colorbar(image, label="% of the true class", ticks=[0, 5, 25, 50, 100], shrink=min(1, 5 / side))
    right, total = int(counts.trace()), int(counts.sum())
    title = f"{title}\n{right:,} of {total:,} right ({right / total:.1%})".lstrip()
    axes.set_title(title, **plain_text_options(title))
    axes.set(xlabel="Predicted", ylabel="True")
    if names:
        style: dict[str, Any] = plain_text_options("".join(names)) | {"fontsize": min(10, 55 * side / size)}
        slant = 45 if size <= _MAX_COUNTED else 90
        axes.set_xticks(range(size), names, rotation=slant, ha="right", va="center", rotation_mode="anchor", **style)
        axes.set_yticks(range(size), names, **style)
        borders = [index + 0.5 for index in range(4, size - 1, 5)] if size > 10 else []
        for draw in (axes.hlines, axes.vlines):
            draw(borders, -0.5, size - 0.5, color="0.85", linewidth=0.5)
    digits = 11 if size <= 10 else 8
    for row, column in counts.nonzero().tolist() if size <= _MAX_COUNTED else []:
        color = "white" if percent[row, column] > 35 else "black"
        axes.text(column, row, str(int(counts[row, column])), ha="center", va="center", size=digits, color=color)
    return figure


def comparison(results: Sequence[Result]) -> Picture:
    """Recipes side by side, from ``evaluate`` or ``evaluate_retrieval``: each run, and their mean and spread.

    Example:
        >>> results = [Result("gap", runs=[{"map": 0.7}, {"map": 0.8}]), Result("ssnet", runs=[{"map": 0.9}])]
        >>> [text.get_text() for text in comparison(results).axes[0].texts]
        ['75.0 ± 7.1', '90.0']
    """
    if not results:
        raise ValueError("There are no results to draw.")
    titles = results[0].titles()
    figure = Picture(figsize=(1.2 + 3.2 * len(titles), 1.3 + 0.55 * len(results)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(titles), sharey=True, squeeze=False)[0], titles, strict=True):
        for row, result in enumerate(results):
            mean, std = (100 * result.summary()[name][key] for key in ("mean", "std"))
            if len(result.runs) > 1:
                axes.plot([100 * run[name] for run in result.runs], [row + 0.2] * len(result.runs), "|", color="0.5")
            axes.errorbar(mean, row, xerr=std, fmt="o", color="C0")
            axes.text(mean, row - 0.17, result.describe(name), ha="center", fontsize=9)
        axes.set_yticks(range(len(results)), [result.recipe for result in results])
        axes.set(title=f"{titles[name]}, %", ylim=(len(results) - 0.5, -0.6), xmargin=0.2)
        # A narrower axis would make a tenth of a point look like a lead.
        low, high = axes.get_xlim()
        axes.set_xlim(min(low, (low + high) / 2 - 2.5), max(high, (low + high) / 2 + 2.5))
        axes.set_xticks([tick for tick in axes.get_xticks()[1:-1] if 0 <= tick <= 100])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", color="0.92")
    runs = len(results[0].runs)
    key = f"Mean ± standard deviation of {runs} runs; a grey mark for each" if runs > 1 else "One run, so no spread"
    figure.supxlabel(key, fontsize=9, color="0.35")
    return figure


def _count(predicted: Tensor, labels: Tensor, size: int) -> Tensor:
    if labels.ndim != 1 or not len(labels) or predicted.shape not in (labels.shape, (len(labels), size)):
        raise ValueError(
            f"A confusion matrix needs (n,) labels, one for each image, and (n,) or (n, {size}) predictions; "
            f"got {tuple(labels.shape)} and {tuple(predicted.shape)}."
        )
    pairs = torch.stack([labels, predicted.argmax(1) if predicted.ndim == 2 else predicted])
    if pairs.is_floating_point() or pairs.min() < 0 or pairs.max() >= size:
        raise ValueError(f"Class indices must be integers from 0 to {size - 1}, since there are {size} classes.")
    return torch.bincount(pairs[0].long() * size + pairs[1], minlength=size**2).view(size, size)
