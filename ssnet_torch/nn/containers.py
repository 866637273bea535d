"""Modules that connect stages into a recipe."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures


class OnValues(nn.Module):
    """Apply a stage that takes ``(B, N, C)`` rows and their mask to the values of ``LocalFeatures``.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> from ssnet_torch.nn import PCA
        >>> OnValues(PCA(8, 3, random_start=True))(flatten_maps(torch.rand(2, 8, 4, 5))).values.shape
        torch.Size([2, 20, 3])
    """

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage, self.out_features = stage, stage.out_features

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return features.replace(values=self.stage(features.values, features.mask))


class Chain(nn.Sequential):
    """Stages in a row, whose ``out_features`` is that of the last one to have it.

    Example:
        >>> from ssnet_torch.nn import PCA, PowerNorm
        >>> chain = Chain(PCA(8, 3, random_start=True), PowerNorm())
        >>> chain.out_features, chain(torch.rand(2, 8)).shape
        (3, torch.Size([2, 3]))
    """

    @property
    def out_features(self) -> int:
        return next(stage.out_features for stage in reversed(self) if hasattr(stage, "out_features"))  # type: ignore


class Pick(nn.Module):
    """Take one layer's ``LocalFeatures`` from a list, such as :class:`LayerFeatures` gives.

    Example:
        >>> from ssnet_torch.functional import flatten_maps
        >>> Pick(-1)([flatten_maps(torch.rand(2, 8, 4, 4)), flatten_maps(torch.rand(2, 16, 2, 2))]).values.shape
        torch.Size([2, 4, 16])
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, layers: list[LocalFeatures]) -> LocalFeatures:
        return layers[self.index]


class Branches(nn.ModuleList):
    """Give all branches the same input, and join their unit ``(B, F)`` descriptors into one.

    :func:`ssnet_torch.fit` fits the stages of different branches in the same pass over the data.

    Args:
        branches: Modules that know their ``out_features``.
        weights: The ratios of the parts' lengths; equal by default.

    Example:
        >>> Branches([nn.Linear(8, 3), nn.Linear(8, 4)], weights=[2, 1])(torch.rand(2, 8)).shape
        torch.Size([2, 7])
    """

    def __init__(self, branches: Sequence[nn.Module], weights: Sequence[float] | None = None) -> None:
        super().__init__(branches)
        weights = weights or [1.0] * len(branches)
        self.lengths = [weight / math.hypot(*weights) for weight in weights]
        self.out_features = sum(branch.out_features for branch in branches)  # type: ignore[misc]

    def forward(self, inputs: LocalFeatures | list[LocalFeatures]) -> Tensor:
        return torch.cat([length * branch(inputs) for branch, length in zip(self, self.lengths, strict=True)], dim=1)
