"""Local features from a network's maps (SSNet section 2.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps, join_scales
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.features.images import Images, at_own_size, resize
from ssnet_torch.functional.features.maps import join_layers, window_features
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.features.pca import PCA

# Pixels in one pass without gradients. The CPU's share keeps activations near its caches.
_PASS_PIXELS = {"cpu": 2**19, "cuda": 2**24}
_MIN_SIDE = 32


class CNNFeatures(nn.Module):
    """Turn images (one tensor or a list of any sizes; uint8, or floats in [0, 1]) into ``LocalFeatures``.

    Scales are joined along N. Several layers are each scaled to unit mean square, resampled to the grid of the
    last one listed, and joined along C.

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
        super().__init__()
        if window < 1:
            raise ValueError(f"window must be at least 1, got {window}.")
        self.backbone = backbone if isinstance(backbone, Backbone) else Backbone(backbone, layers)
        self.scales = _checked(self.backbone, scales, max_side)
        self.max_side, self.window = max_side, window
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
        maps = join_layers(_run(self.backbone, images, size))
        return flatten_maps(maps) if self.window == 1 else window_features(maps, self.window)


class LayerFeatures(nn.Module):
    """Like :class:`CNNFeatures`, but gives a list with each layer's ``LocalFeatures``, on that layer's own grids.

    Example:
        >>> features = LayerFeatures(Backbone(nn.Conv2d(3, 8, 16, stride=16)), scales=(32, 64))
        >>> [layer.values.shape for layer in features(torch.rand(2, 3, 50, 70))]
        [torch.Size([2, 20, 8])]
    """

    def __init__(self, backbone: Backbone, scales: Sequence[int] | None = None) -> None:
        super().__init__()
        self.backbone, self.scales = backbone, _checked(backbone, scales, max_side=None)

    def forward(self, images: Images) -> list[LocalFeatures]:
        scales = [_run(self.backbone, images, (int(side), int(side))) for side in self.scales]
        return [join_scales([flatten_maps(maps) for maps in layer]) for layer in zip(*scales, strict=True)]


class FeatureMaps(nn.Module):
    """Turn images into the ``(B, C, H, W)`` maps that a pool takes, at ``size`` or the backbone's usual one.

    Example:
        >>> FeatureMaps(Backbone(nn.Conv2d(3, 8, 16, stride=16)), size=64)(torch.rand(2, 3, 50, 70)).shape
        torch.Size([2, 8, 4, 4])
    """

    def __init__(self, backbone: Backbone, size: int | None = None) -> None:
        super().__init__()
        self.backbone, self.size = backbone, int(_checked(backbone, [size] if size else None, max_side=None)[0])

    def forward(self, images: Images) -> Tensor:
        return join_layers(_run(self.backbone, images, (self.size, self.size)))


def _checked(backbone: Backbone, scales: Sequence[float] | None, max_side: int | None) -> tuple[float, ...]:
    usual = backbone.usual_size
    scales = (scales,) if isinstance(scales, int | float) else tuple(scales or ([1.0] if max_side else [usual]))
    if backbone.fixed_size and (max_side or scales != (usual,)):
        raise ValueError(f"This backbone takes only {usual} x {usual} images: use scales=({usual},) and no max_side.")
    if not all(0 < scale <= 8 if max_side else _MIN_SIDE <= scale <= 4096 for scale in scales):
        expected = "factors from 0 to 8" if max_side else f"sides from {_MIN_SIDE} to 4096 pixels"
        raise ValueError(f"scales must be {expected}, got {scales}.")
    return scales


def _run(backbone: Backbone, images: Images, size: tuple[int, int]) -> list[Tensor]:
    """Each layer's maps, of images stretched to ``size``."""
    frozen = not (backbone.training or torch.is_grad_enabled() or torch.compiler.is_compiling())

    def compute(images: Images) -> list[Tensor]:
        x = backbone.normalize(resize(images, size)).contiguous()
        step = max(1, _PASS_PIXELS.get(x.device.type, _PASS_PIXELS["cuda"]) // (size[0] * size[1]))
        if not frozen or len(x) <= step:
            return backbone(x)
        return [torch.cat(layer) for layer in zip(*map(backbone, x.split(step)), strict=True)]

    maps = backbone.cache(compute, images, size) if frozen and backbone.cache is not None else compute(images)
    return [widen(layer) for layer in maps]
