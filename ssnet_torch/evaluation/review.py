"""Which training images deserve a look: those whose label is likely wrong, and copies."""

import dataclasses
import os

import torch

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.tables import write_csv
from ssnet_torch.models.heads.solve import Solved
from ssnet_torch.models.labels import label_and_score, probabilities

COLUMNS = ("path", "label", "predicted", "score", "duplicate_of")


@dataclasses.dataclass
class Reviewed:
    """What a fit found out about one training image.

    Attributes:
        index: Its position in the set.
        label: The class that it was given; several are joined by ``|``.
        predicted: Its class by a head that was solved without it. Empty if cross-validation did not sample it.
        score: That head's probability that the label is right; for several labels, the least of all its decisions.
        doubtful: Whether the head finds another label more likely than not.
        duplicate_of: The position of the first image that it is a copy of.
    """

    index: int
    label: str
    predicted: str = ""
    score: float | None = None
    doubtful: bool = False
    duplicate_of: int | None = None


def review(images: ImageSet, solved: Solved | None) -> list[Reviewed]:
    """An entry for each image, the most suspect first. No image is read."""
    entries = [
        Reviewed(index, "|".join(images.classes[k] for k in labels), duplicate_of=None if first == index else first)
        for index, (labels, first) in enumerate(zip(images.label_lists(), images.copies().tolist(), strict=True))
    ]
    for row, logits, label in zip(solved.rows, solved.logits, solved.labels, strict=True) if solved else ():
        entry, chances = entries[row], probabilities(logits, images.multilabel)
        entry.predicted = label_and_score(logits, images.classes, images.multilabel)[0]
        if images.multilabel:
            entry.score = float(torch.where(label > 0, chances, 1 - chances).min())
            entry.doubtful = entry.score < 0.1
        else:
            entry.score = float(chances[label])
            entry.doubtful = entry.predicted != entry.label and float(chances.max()) > 0.5
    return sorted(entries, key=lambda entry: 2 if entry.score is None else entry.score)


def write_review(path: str | os.PathLike[str], images: ImageSet, entries: list[Reviewed]) -> None:
    """Write the entries as a CSV file."""

    def row(entry: Reviewed) -> list[object]:
        score = "" if entry.score is None else float(f"{entry.score:.6g}")
        original = "" if entry.duplicate_of is None else images.names[entry.duplicate_of]
        return [images.names[entry.index], entry.label, entry.predicted, score, original]

    write_csv(path, COLUMNS, map(row, entries))
