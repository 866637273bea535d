"""Which parts of an image a model's decision rests on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.features.images import own_size, resize
from ssnet_torch.models.model import ImageModel
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.modes import evaluating

_WINDOWS = 6
_MAX_SIDE = 640


def class_evidence(model: ImageModel, image: Tensor, label: int) -> Tensor:
    """How far the log-odds of a class rise when one place of a ``(3, H, W)`` image is shown on a grey ground.

    Leaving a place out would not do: descriptors have unit length, so the rest would grow to make up for it, and any
    place that speaks for the class less than the average one would seem to speak against it.

    Returns:
        ``(6, 6)`` values, for windows a third as wide as the image.
    """
    pixels = resize([to_device_of(model, image)], own_size(image.shape[1], image.shape[2], _MAX_SIDE))
    centres = (torch.arange(_WINDOWS, device=pixels.device)[:, None] + 0.5) / _WINDOWS
    # Soft borders add no edges of their own.
    down, across = (
        F.hardtanh(3 - 2.5 * _WINDOWS * ((torch.arange(n, device=pixels.device) + 0.5) / n - centres).abs(), 0, 1)
        for n in pixels.shape[2:]
    )
    plain = torch.full_like(pixels, 0.5)

    def log_odds(images: Tensor) -> Tensor:
        logits = model(images)
        others = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1)
        return logits[:, label] if model.multilabel else logits[:, label] - others.logsumexp(1)

    with evaluating(model):
        shown = [log_odds(plain.lerp(pixels, row[:, None] * across[:, None, None])) for row in down]
        return (torch.stack(shown) - log_odds(plain)).cpu()
