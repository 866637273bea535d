"""Which parts of an image a model's decision rests on."""

import torch
from torch import Tensor

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.functional.regions.pooling import regions_at
from ssnet_torch.models.model import ImageModel
from ssnet_torch.nn.regions.superpixels import SalientFeatures, Superpixels
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.modes import evaluating


def region_evidence(model: ImageModel, image: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """How far the log-odds of a class fall when each superpixel's features are left out of the pooling.

    Returns:
        The ``(h, w)`` superpixels of the ``(3, H, W)`` image, and their ``(R,)`` evidence.
    """
    extract, rest = model.stages[0], model.stages[1:]
    superpixels = extract.superpixels if isinstance(extract, SalientFeatures) else Superpixels(saliency=False)
    with evaluating(model):
        images = to_device_of(model, [image])
        labels, features = superpixels(images)[0], extract(images)

        def without(part: LocalFeatures | Tensor, region: int) -> LocalFeatures | Tensor:
            if isinstance(part, Tensor):
                # A drop-in pool takes whole maps, so the region's cells get the mean of all cells.
                cells = torch.nn.functional.interpolate((labels == region)[None].float(), part.shape[2:], mode="area")
                return part.lerp(part.mean((2, 3), keepdim=True), cells)
            # Another extractor's regions, such as RoI and non-RoI, are not these superpixels.
            owners = part.region if isinstance(extract, SalientFeatures) else regions_at(labels, part.xy)
            return part.replace(mask=part.mask & (owners != region))

        def log_odds(region: int) -> Tensor:
            kept = (
                [without(part, region) for part in features]
                if isinstance(features, list)
                else without(features, region)
            )
            logits = model.head(rest(kept))[0]
            others = torch.cat([logits[:label], logits[label + 1 :]])
            return logits[label] if model.multilabel else logits[label] - others.logsumexp(0)

        count = superpixels.num_regions
        return labels[0].cpu(), (log_odds(count) - torch.stack([log_odds(region) for region in range(count)])).cpu()
