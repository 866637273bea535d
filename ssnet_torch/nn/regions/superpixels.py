"""Find superpixels, score them, and tie local features to them (SSNet Algorithm 1, steps 1-3 and 4.1)."""

import math

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.features.images import Images, crop_regions, resize
from ssnet_torch.functional.regions.pooling import quantize, region_sizes, regions_at
from ssnet_torch.functional.regions.saliency import check_segments, saliency, select_salient
from ssnet_torch.functional.regions.slic import check_settings, slic


class SLIC(nn.Module):
    """Map ``(B, 3, H, W)`` images to ``(B, H, W)`` labels. See :func:`~ssnet_torch.functional.slic`.

    Example:
        >>> import torch
        >>> SLIC(num_segments=16)(torch.rand(2, 3, 32, 48)).shape
        torch.Size([2, 32, 48])
    """

    def __init__(self, num_segments: int = 100, compactness: float = 10.0, backend: str = "native") -> None:
        super().__init__()
        check_settings(num_segments, compactness, backend)
        self.num_segments, self.compactness, self.backend = num_segments, compactness, backend

    def forward(self, images: Tensor, *, trusted: bool = False) -> Tensor:
        return slic(images, self.num_segments, self.compactness, self.backend, trusted=trusted)

    def extra_repr(self) -> str:
        return f"num_segments={self.num_segments}, compactness={self.compactness}, backend={self.backend!r}"


class GestaltSaliency(nn.Module):
    """Map images and their ``(B, H, W)`` labels to ``(B, R)`` scores. See :func:`~ssnet_torch.functional.saliency`.

    Example:
        >>> import torch
        >>> from ssnet_torch.nn.regions.superpixels import SLIC
        >>> images = torch.rand(2, 3, 32, 48)
        >>> GestaltSaliency(16)(images, SLIC(16)(images)).shape
        torch.Size([2, 16])
    """

    def __init__(self, num_segments: int = 100, *, rounds: int = 2) -> None:
        super().__init__()
        self.num_segments, self.rounds = num_segments, rounds

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return saliency(images, labels, self.num_segments, rounds=self.rounds)

    def extra_repr(self) -> str:
        return f"num_segments={self.num_segments}, rounds={self.rounds}"


Features = LocalFeatures | list[LocalFeatures]
_CROP_SOURCE_SIDE = 448
# Rounding gives a plain image scores of about 1e-4. A region that is one 8-bit level off scores over 0.1.
_PLAIN = 0.01


class Superpixels(nn.Module):
    """Map images of any sizes to ``(B, size, size)`` superpixel labels and their ``(B, R)`` saliency in [0, 1].

    Args:
        num_regions: R.
        size: The side of the square that images are stretched to.
        slic: Whether regions are superpixels, or else the cells of a regular grid.
        saliency: Whether regions are scored, or else all get 1.
        compactness, backend: See :func:`~ssnet_torch.functional.slic`.

    Example:
        >>> [part.shape for part in Superpixels(16)([torch.rand(3, 50, 70)])]
        [torch.Size([1, 112, 112]), torch.Size([1, 16])]
    """

    def __init__(
        self,
        num_regions: int = 64,
        size: int = 112,
        *,
        slic: bool = True,
        saliency: bool = True,
        compactness: float = 10.0,
        backend: str = "native",
    ) -> None:
        super().__init__()
        check_segments(num_regions)
        self.num_regions, self.size, self.needed_side = num_regions, size, size
        self.slic = SLIC(num_regions, compactness, backend) if slic else None
        self.saliency = GestaltSaliency(num_regions) if saliency else None

    @torch.no_grad()
    def forward(self, images: Images) -> tuple[Tensor, Tensor]:
        images = resize(images, (self.size, self.size))
        images = images if images.shape[1] in (1, 3) else images.mean(1, keepdim=True)  # Other bands are no colours.
        # A model checks its images' range where they enter, so a GPU need not be waited for again.
        labels = self._grid(images) if self.slic is None else self.slic(images, trusted=not images.is_cpu)
        if self.saliency is None:
            return labels, images.new_ones(images.shape[0], self.num_regions)
        scores = self.saliency(images, labels)
        # In a plain image, nothing is less salient than the rest.
        top = scores.amax(1, keepdim=True)
        return labels, torch.where(top < _PLAIN, 1, scores / top)

    def _grid(self, images: Tensor) -> Tensor:
        side = math.isqrt(self.num_regions)
        cell = quantize((torch.arange(self.size, device=images.device) + 0.5) / self.size, side)
        return (cell[:, None] * side + cell).expand(images.shape[0], -1, -1)


class SalientFeatures(nn.Module):
    """Extract local features, and give each its superpixel as ``region`` and that one's saliency as ``weight``.

    Features that come with a saliency of their own keep it.

    Args:
        extractor: From images to ``LocalFeatures``, or to a list of them.
        superpixels: Finds and scores the regions.
        ratio: The share of the superpixels, the most salient, whose features are kept (Eq. 33).
        crop_size: If given, the extractor is run on the box around each kept superpixel, stretched to this side, as
            in the paper, instead of once on the whole image. Positions are then relative to the box.

    Example:
        >>> from ssnet_torch.nn.features.dense_sift import DenseSIFT
        >>> SalientFeatures(DenseSIFT(), Superpixels(16))(torch.rand(2, 3, 32, 48)).region.shape
        torch.Size([2, 89])
    """

    def __init__(
        self, extractor: nn.Module, superpixels: Superpixels, ratio: float = 1.0, crop_size: int | None = None
    ) -> None:
        super().__init__()
        if not 0 < ratio <= 1:
            raise ValueError(f"The ratio of salient regions must lie in (0, 1], got {ratio}.")
        self.extractor, self.superpixels, self.crop_size = extractor, superpixels, crop_size
        self.ratio = 1.0 if superpixels.saliency is None else ratio
        self.needed_side = _CROP_SOURCE_SIDE if crop_size else superpixels.size
        self.num_crops = math.ceil(self.ratio * superpixels.num_regions)

    def forward(self, images: Images) -> Features:
        labels, scores = self.superpixels(images)
        kept = chosen = None
        if self.ratio < 1 or self.crop_size:
            kept = select_salient(scores, region_sizes(labels.flatten(1), scores.shape[1]) > 0, self.ratio)
            if self.crop_size:
                chosen = kept.int().argsort(dim=1, descending=True, stable=True)[:, : self.num_crops]
                source = resize(images, (_CROP_SOURCE_SIDE, _CROP_SOURCE_SIDE))
                images = crop_regions(source, labels, chosen, self.crop_size)

        def place(features: LocalFeatures) -> LocalFeatures:
            if chosen is None:
                region = regions_at(labels, features.xy)
            else:
                region = chosen.repeat_interleave(features.mask.shape[1], dim=1)
                joined = {
                    name: part.unflatten(0, chosen.shape).flatten(1, 2) for name, part in features.tensors().items()
                }
                features = LocalFeatures(**joined)
            mask = features.mask if kept is None else features.mask & kept.gather(1, region)
            weight = scores.gather(1, region) if features.weight is None else features.weight
            return features.replace(mask=mask, region=torch.where(mask, region, -1), weight=weight)

        features = self.extractor(images)
        return [place(layer) for layer in features] if isinstance(features, list) else place(features)
