"""Give a branch of a recipe its own part of each feature."""

from torch import nn

from ssnet_torch.functional.features import LocalFeatures


class Channels(nn.Module):
    """Keep the values of :class:`LocalFeatures` from ``start`` up to ``stop``.

    Example:
        >>> import torch
        >>> from ssnet_torch.functional.features import flatten_maps
        >>> Channels(1, 3)(flatten_maps(torch.arange(4.0).view(1, 4, 1, 1))).values
        tensor([[[1., 2.]]])
    """

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop, self.out_features = start, stop, stop - start

    def forward(self, features: LocalFeatures) -> LocalFeatures:
        return features.replace(values=features.values[..., self.start : self.stop])

    def extra_repr(self) -> str:
        return f"{self.start}, {self.stop}"
