"""Modules that connect stages into a recipe."""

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


class Branches(nn.ModuleList):
    """Give each branch its own item of a list, or all the same input, and join their unit descriptors into one."""

    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__(branches)
        self.out_features = sum(branch.out_features for branch in branches)  # type: ignore[misc]

    def forward(self, inputs: LocalFeatures | list[LocalFeatures]) -> Tensor:
        items = inputs if isinstance(inputs, list) else [inputs] * len(self)
        return torch.cat([branch(item) for branch, item in zip(self, items, strict=True)], dim=1) / len(self) ** 0.5
