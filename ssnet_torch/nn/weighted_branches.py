"""Branches that count unequally."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.nn.wiring import Branches


class WeightedBranches(Branches):
    """:class:`Branches`, each with a weight: the lengths of their parts of the unit descriptor are in those ratios."""

    def __init__(self, branches: Sequence[tuple[nn.Module, float]]) -> None:
        super().__init__([branch for branch, _ in branches])
        self.weights = [weight for _, weight in branches]

    def forward(self, inputs: LocalFeatures | list[LocalFeatures]) -> Tensor:
        parts = super().forward(inputs).split([branch.out_features for branch in self], dim=1)
        scale = len(self) ** 0.5 / math.hypot(*self.weights)
        return torch.cat([scale * weight * part for weight, part in zip(self.weights, parts, strict=True)], dim=1)
