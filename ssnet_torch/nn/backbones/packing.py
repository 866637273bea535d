"""Put all that a pool needs into one ``(B, C, H, W)`` tensor, as timm's ``forward_features`` has to give it."""

from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.functional.core.precision import widen
from ssnet_torch.functional.features.maps import join_layers
from ssnet_torch.functional.features.salient_maps import salient_layers, salient_maps
from ssnet_torch.functional.regions.pooling import regions_at
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.readers import Reading
from ssnet_torch.nn.regions.superpixels import Superpixels


class Packing(nn.Module):
    """The maps as they are, which is what most pools take."""

    needs_images = False

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.channels = sum(backbone.channels)

    def pack(self, reading: Reading, images: Tensor) -> Tensor:
        """``(B, channels, H, W)``, from what the backbone made of ``(B, 3, h, w)`` images in [0, 1]."""
        return join_layers(reading.maps)

    def unpack(self, maps: Tensor) -> Any:
        """The pool's input."""
        return maps


class WithSuperpixels(Packing):
    """The maps, and two more channels: the image's superpixel at each cell, and that one's saliency."""

    needs_images = True

    def __init__(self, backbone: Backbone, num_regions: int) -> None:
        super().__init__(backbone)
        self.superpixels, self.channels = Superpixels(num_regions), self.channels + 2

    def pack(self, reading: Reading, images: Tensor) -> Tensor:
        maps = widen(super().pack(reading, images))
        labels, scores = self.superpixels(images)
        region = regions_at(labels, flatten_maps(maps).xy)
        extra = torch.stack([region.to(maps.dtype), scores.gather(1, region).to(maps.dtype)], dim=1)
        return torch.cat([maps, extra.unflatten(2, maps.shape[2:])], dim=1)

    def unpack(self, maps: Tensor) -> LocalFeatures:
        region, weight = widen(maps[:, -2:]).detach().flatten(2).unbind(1)
        region = region.round().long().clamp(0, self.superpixels.num_regions - 1)
        return flatten_maps(maps[:, :-2]).replace(region=region, weight=weight)


class WithSaliency(Packing):
    """Each layer's maps on one grid, then each one's class token at every cell, then the backbone's saliency.

    They are joined and split as rows. A map of one channel has no clear memory format, and compiling guesses it wrong.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.layers, self.widths = len(backbone.channels), [*backbone.channels * (1 + backbone.has_token), 1]
        self.channels = sum(self.widths)

    def pack(self, reading: Reading, images: Tensor) -> Tensor:
        maps, saliency = salient_maps([*map(widen, reading.maps)], reading.attention)
        tokens = [widen(token)[..., None, None].expand(-1, -1, *saliency.shape[2:]) for token in reading.tokens]
        rows = torch.cat([part.flatten(2).mT for part in (*maps, *tokens, widen(saliency))], dim=2)
        return rows.mT.unflatten(2, saliency.shape[2:])

    def unpack(self, maps: Tensor) -> list[LocalFeatures]:
        columns = widen(maps).flatten(2).mT.split(self.widths, dim=2)
        *parts, saliency = (part.mT.unflatten(2, maps.shape[2:]) for part in columns)
        return salient_layers(parts[: self.layers], saliency, [token.mean((2, 3)) for token in parts[self.layers :]])
