"""The training images that deserve a look, on one sheet."""

import dataclasses
from pathlib import Path

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.evaluation.review import Reviewed
from ssnet_torch.plots.figure import Picture
from ssnet_torch.plots.grid import pixels_of
from ssnet_torch.plots.text import plain_text_options, shortened

_COLUMNS, _LABELS, _PAIRS = 6, 18, 6


def review_sheet(images: ImageSet, entries: list[Reviewed]) -> Picture | None:
    """The likeliest wrong labels, and then pairs of duplicates; or None if there are neither."""
    images, by_index = dataclasses.replace(images, needed_side=224), {entry.index: entry for entry in entries}
    doubtful = [entry for entry in entries if entry.doubtful]
    pairs = [(by_index[entry.duplicate_of], entry) for entry in entries if entry.duplicate_of is not None]
    sections = {
        f"Labels that are likely wrong: {_count(_LABELS, doubtful)}": doubtful[:_LABELS],
        f"Duplicates, in pairs: {_count(_PAIRS, pairs)}": [entry for pair in pairs[:_PAIRS] for entry in pair],
    }
    rows = {title: -(-len(shown) // _COLUMNS) for title, shown in sections.items() if shown}
    if not rows:
        return None
    heights = [2.6 * count + 0.5 for count in rows.values()]
    figure = Picture(figsize=(2.3 * _COLUMNS, sum(heights)), layout="constrained")
    for part, title in zip(figure.subfigures(len(rows), squeeze=False, height_ratios=heights).flat, rows, strict=True):
        part.suptitle(title, fontweight="bold")
        for place, entry in enumerate(sections[title], 1):
            axes = part.add_subplot(rows[title], _COLUMNS, place, xticks=[], yticks=[], frame_on=False)
            axes.imshow(pixels_of(images[entry.index][0]))
            classes = f"given: {shortened(entry.label, 22)}\npredicted: {shortened(entry.predicted or '?', 19)}"
            axes.set_title(classes, fontsize=9, **plain_text_options(classes))
            name = shortened(Path(images.names[entry.index]).name, 30)
            axes.set_xlabel(name, fontsize=8, color="0.35", **plain_text_options(name))
    return figure


def _count(most: int, found: list) -> str:
    return f"the first {most} of {len(found)}" if len(found) > most else str(len(found))
