"""Modules that connect stages into a recipe."""

from torch import nn

from ssnet_torch.functional.core.local_features import LocalFeatures


class OnValues(nn.Module):
    """Apply a stage that takes ``(B, N, C)`` rows and their mask to the values of ``LocalFeatures``.

    Example:
        >>> import torch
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
        >>> import torch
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
        >>> import torch
        >>> from ssnet_torch.functional import flatten_maps
        >>> Pick(-1)([flatten_maps(torch.rand(2, 8, 4, 4)), flatten_maps(torch.rand(2, 16, 2, 2))]).values.shape
        torch.Size([2, 4, 16])
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, layers: list[LocalFeatures]) -> LocalFeatures:
        return layers[self.index]
