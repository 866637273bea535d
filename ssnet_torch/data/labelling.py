"""Labels in the forms that users have them, as a tensor and class names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssnet_torch.data.messages import first_few

_SEVERAL = list | tuple | set | frozenset


def plain(value: Any) -> Any:
    """Tensors, arrays and pandas columns as Python's numbers and lists."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def encode_labels(labels: Any, classes: Sequence[str] | None) -> tuple[Tensor, list[str]]:
    """``(n,)`` indices or an ``(n, K)`` matrix, and the K names. See ``ImageSet.from_paths``."""
    rows = [plain(label) for label in plain(labels)]
    several = any(isinstance(row, _SEVERAL) for row in rows)
    rows = [row if isinstance(row, _SEVERAL) else [row] for row in rows]
    values = {plain(value) for row in rows for value in row}
    named = all(isinstance(value, str) for value in values)
    if not named and not all(isinstance(value, int | float) and value % 1 == 0 for value in values):
        raise ValueError("Labels must be all names or all whole numbers, with none missing.")
    widths = {len(row) for row in rows}
    if several and not named and values <= {0, 1} and len(widths) == 1 and widths != {1}:
        names = [str(name) for name in (range(len(rows[0])) if classes is None else classes)]
        if widths != {len(names)}:
            raise ValueError(f"The labels have {len(rows[0])} columns, but there are {len(names)} classes.")
        return torch.tensor(rows, dtype=torch.float32), names
    if classes is None:
        index = {value: i for i, value in enumerate(sorted(values))}
        names = [str(value if named else int(value)) for value in index]
    else:
        names = [str(name) for name in classes]
        index = {name if named else i: i for i, name in enumerate(names)}
    if unknown := sorted(values - index.keys()):
        raise ValueError(f"Unknown class {first_few(map(repr, unknown))}: the classes are {first_few(names)}.")
    # A column of an array or a table, or of numbers, is one label for each image.
    if not several or (widths == {1} and (not named or getattr(labels, "ndim", 1) == 2)):
        return torch.tensor([index[value] for (value,) in rows], dtype=torch.int64), names
    matrix = np.zeros((len(rows), len(names)), dtype=np.float32)
    for i, row in enumerate(rows):
        matrix[i, [index[value] for value in row]] = 1
    return torch.from_numpy(matrix), names
