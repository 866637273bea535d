"""Modules that connect stages into a recipe."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.features import LocalFeatures


class OnValues(nn.Module):
    """Apply a stage that takes ``(B, N, C)`` rows and their mask to the values of ``LocalFeatures``."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage, self.out_features = stage, stage.out_features

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return features.replace(values=self.stage(features.values, features.mask))


class Chain(nn.Sequential):
    """Stages in a row, whose width is that of the last one to have a width."""

    @property
    def out_features(self) -> int:
        return next(stage.out_features for stage in reversed(self) if hasattr(stage, "out_features"))  # type: ignore


class Pick(nn.Module):
    """Take one layer's ``LocalFeatures`` from a list."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, layers: list[LocalFeatures]) -> LocalFeatures:
        return layers[self.index]


class Branches(nn.ModuleList):
    """Give all branches the same input, and join their unit descriptors into one.

    Args:
        branches: Modules that know their ``out_features``.
        weights: The ratios of the parts' lengths; equal by default.
    """

    def __init__(self, branches: Sequence[nn.Module], weights: Sequence[float] | None = None) -> None:
        super().__init__(branches)
        weights = weights or [1.0] * len(branches)
        self.lengths = [weight / math.hypot(*weights) for weight in weights]
        self.out_features = sum(branch.out_features for branch in branches)  # type: ignore[misc]

    def forward(self, inputs: LocalFeatures | list[LocalFeatures]) -> Tensor:
        return torch.cat([length * branch(inputs) for branch, length in zip(self, self.lengths, strict=True)], dim=1)
