"""Local features from a network's maps (SSNet section 2.2)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps, join_scales
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.features.images import Images, at_own_size, resize
from ssnet_torch.functional.features.maps import join_layers, window_features
from ssnet_torch.functional.features.salient_maps import salient_layers, salient_maps
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.packing import Packing
from ssnet_torch.nn.backbones.readers import Reading
from ssnet_torch.nn.features.pca import PCA

# Pixels in one pass without gradients. The CPU's share keeps activations near its caches.
_PASS_PIXELS = {"cpu": 2**19, "cuda": 2**24}
_MIN_SIDE = 32


class LayerFeatures(nn.Module):
    """Turn images into a list with the ``LocalFeatures`` of each of a backbone's layers. Scales are joined along N.

    Images are one tensor or a list of any sizes; uint8, or floats in [0, 1]. This is the one extractor that runs a
    backbone: its subclasses only give the result another form.

    Args:
        backbone: The network, and its layers.
        scales: Sides of the squares that each image is stretched to; by default the backbone's usual size.
        saliency: Whether the features get the backbone's own saliency as their ``weight``, and its class ``token``.
            All layers are then on one grid.

    Example:
        >>> features = LayerFeatures(Backbone(nn.Conv2d(3, 8, 16, stride=16)), scales=(32, 64))
        >>> [layer.values.shape for layer in features(torch.rand(2, 3, 50, 70))]
        [torch.Size([2, 20, 8])]
    """

    max_side: int | None = None

    def __init__(self, backbone: Backbone, scales: Sequence[float] | None = None, *, saliency: bool = False) -> None:
        super().__init__()
        self.backbone, self.scales, self.saliency = backbone, _checked(backbone, scales, self.max_side), saliency

    @property
    def needed_side(self) -> int:
        """The most pixels along a side that it makes use of."""
        return self.max_side or int(max(self.scales))

    def forward(self, images: Images) -> Any:
        scales = [self._layers(self.read(images, (int(side), int(side)))) for side in self.scales]
        if self.saliency and len(scales) == 1:  # Numbering one scale would cost many small launches.
            return scales[0]
        return [join_scales(layer) for layer in zip(*scales, strict=True)]

    def read(self, images: Images, size: tuple[int, int]) -> Reading:
        """What the backbone makes of the images, stretched to ``size``."""
        reading = self.run(self.backbone.normalize(resize(images, size)).contiguous())
        return Reading([*map(widen, reading.maps)], [*map(widen, reading.tokens)], widen(reading.attention))

    def run(self, x: Tensor) -> Reading:
        """The backbone on its own input, a few images at a time where no gradient or batch statistic forbids it."""
        step = max(1, _PASS_PIXELS.get(x.device.type, _PASS_PIXELS["cuda"]) // (x.shape[2] * x.shape[3]))
        if self.backbone.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or len(x) <= step:
            return self.backbone.read(x)
        maps, tokens, attention = zip(*map(self.backbone.read, x.split(step)), strict=True)
        joined = ([torch.cat(layer) for layer in zip(*parts, strict=True)] for parts in (maps, tokens))
        return Reading(next(joined), next(joined), None if attention[0] is None else torch.cat(attention))

    def _layers(self, reading: Reading) -> list[LocalFeatures]:
        if not self.saliency:
            return [flatten_maps(maps) for maps in reading.maps]
        return salient_layers(*salient_maps(reading.maps, reading.attention), reading.tokens)


class CNNFeatures(LayerFeatures):
    """Like :class:`LayerFeatures`, but gives one ``LocalFeatures``, and can keep each image's own size.

    Several layers are each scaled to unit mean square, resampled to the grid of the last one listed, and joined
    along C.

    Args:
        backbone: A :class:`Backbone`, or a network to make one of.
        scales: Sides of the squares that each image is stretched to. With ``max_side``, factors of its own size.
            By default, the backbone's usual size, or the image's own.
        layers: The layers to read, when ``backbone`` is a plain network.
        max_side: If given, images keep their own shape and size, up to this long a side.
        reduce_to: If given, each cell is reduced to this width by PCA, which then has to be fitted.
        window: Join the cells of each ``window x window`` block into one feature; the paper has 3.

    Example:
        >>> features = CNNFeatures(nn.Conv2d(3, 8, 16, stride=16), scales=(32, 64))
        >>> features(torch.rand(2, 3, 50, 70)).values.shape
        torch.Size([2, 20, 8])
    """

    def __init__(
        self,
        backbone: nn.Module,
        scales: Sequence[float] | None = None,
        layers: Sequence[int] = (-1,),
        *,
        max_side: int | None = None,
        reduce_to: int | None = None,
        window: int = 1,
    ) -> None:
        if window < 1:
            raise ValueError(f"window must be at least 1, got {window}.")
        self.max_side, self.window = max_side, window
        super().__init__(backbone if isinstance(backbone, Backbone) else Backbone(backbone, layers), scales)
        self.channels = sum(self.backbone.channels)
        self.reduce = PCA(self.channels, reduce_to) if reduce_to and reduce_to < self.channels else None
        self.out_features = window**2 * (self.reduce.out_features if self.reduce else self.channels)

    def forward(self, images: Images) -> LocalFeatures:
        if self.max_side:
            features = at_own_size(self._own_size, images, self.max_side, _MIN_SIDE)
        else:
            features = join_scales([self._cells(images, (int(side), int(side))) for side in self.scales])
        if self.reduce is None:
            return features
        count, cells = features.values.shape[1], self.window**2
        values = features.values.unflatten(2, (cells, self.channels)).flatten(1, 2)
        reduced = self.reduce(values, features.mask.repeat_interleave(cells, dim=1))
        return features.replace(values=reduced.unflatten(1, (count, cells)).flatten(2))

    def _own_size(self, images: Tensor) -> LocalFeatures:
        height, width = images.shape[-2:]
        sizes = [(max(_MIN_SIDE, round(height * f)), max(_MIN_SIDE, round(width * f))) for f in self.scales]
        return join_scales([self._cells(images, size) for size in sizes])

    def _cells(self, images: Images, size: tuple[int, int]) -> LocalFeatures:
        maps = join_layers(self.read(images, size).maps)
        return flatten_maps(maps) if self.window == 1 else window_features(maps, self.window)


class FeatureMaps(LayerFeatures):
    """Turn images into the ``(B, C, H, W)`` maps that a pool takes, at ``size`` or the backbone's usual one.

    A ``packing`` makes the input of a pool that needs more than the maps.

    Example:
        >>> FeatureMaps(Backbone(nn.Conv2d(3, 8, 16, stride=16)), size=64)(torch.rand(2, 3, 50, 70)).shape
        torch.Size([2, 8, 4, 4])
    """

    def __init__(self, backbone: Backbone, size: int | None = None, packing: Packing | None = None) -> None:
        super().__init__(backbone, [size] if size else None)
        self.size, self.packing = int(self.scales[0]), packing or Packing(backbone)

    def forward(self, images: Images) -> Any:
        images = resize(images, (self.size, self.size))
        return self.packing.unpack(self.packing.pack(self.read(images, (self.size, self.size)), images))


def _checked(backbone: Backbone, scales: Sequence[float] | None, max_side: int | None) -> tuple[float, ...]:
    usual = backbone.usual_size
    scales = (scales,) if isinstance(scales, int | float) else tuple(scales or ([1.0] if max_side else [usual]))
    if backbone.fixed_size and (max_side or scales != (usual,)):
        raise ValueError(f"This backbone takes only {usual} x {usual} images: use scales=({usual},) and no max_side.")
    if not all(0 < scale <= 8 if max_side else _MIN_SIDE <= scale <= 4096 for scale in scales):
        expected = "factors from 0 to 8" if max_side else f"sides from {_MIN_SIDE} to 4096 pixels"
        raise ValueError(f"scales must be {expected}, got {scales}.")
    return scales
