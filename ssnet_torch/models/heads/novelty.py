"""How unlike the training images an image looks."""

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.models.heads.layers import resize_on_load
from ssnet_torch.models.heads.scaled import row_blocks
from ssnet_torch.models.heads.solve import Solved
from ssnet_torch.models.heads.spool import Spool

_MIN_IMAGES = 4
_MAX_STORED = 1000


class Novelty(nn.Module):
    """The share, from 0 to 1, of held-out training images that look more familiar than an image.

    An image looks familiar when its top logit is high, that logit is far above the second, and its descriptor is near
    the training images' mean.

    Attributes:
        centre: ``(F,)``, the mean descriptor.
        weight: ``(3,)``, on those three signs.
        reference: The weighted sums of at most 1,000 held-out images.
        bias: That of the head which it was fitted for, to tell when training has changed that head.
    """

    centre: Tensor
    weight: Tensor
    reference: Tensor
    bias: Tensor

    def __init__(self, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("bias", torch.zeros(0) if bias is None else bias.detach().clone())
        for name in ("centre", "weight", "reference"):
            self.register_buffer(name, self.bias.new_zeros(0))
        self.register_load_state_dict_pre_hook(resize_on_load)

    @property
    def is_fitted(self) -> bool:
        """False also after a fit in which too few images could be held out."""
        return self.reference.shape[0] > 0

    @torch.no_grad()
    def fit(
        self, descriptors: Tensor | Spool, labels: Tensor, solved: Solved, factors: Tensor | None = None
    ) -> "Novelty":
        """Fit to what :func:`solve_head` was given and what it returned.

        ``factors`` is for a model that will give its descriptors on another scale: ``(F,)``, with 0 for a column
        that it will leave out.
        """
        count, classes = len(labels), solved.logits.shape[1]
        multilabel = solved.labels.ndim == 2
        # Held out, an image that is alone in its class is a stranger itself.
        known = slice(None) if multilabel else solved.labels.bincount()[solved.labels] > 1
        if len(solved.rows[known]) < _MIN_IMAGES:
            self.reference = self.reference[:0]
            return self
        factors = torch.ones(descriptors.shape[1]) if factors is None else factors.cpu().float()
        blocks = row_blocks(*descriptors.shape)
        centre = torch.stack([descriptors[rows].cpu().float().sum(0) for rows in blocks]).sum(0) / count
        distances = torch.cat([((descriptors[rows].cpu().float() - centre) * factors).norm(dim=1) for rows in blocks])
        # This is each image's distance to the mean of the others.
        signs = _signs(solved.logits, distances[solved.rows] * count / (count - 1))[known]
        # The fewer the classes, the less their logits say about strangers.
        weight = torch.tensor([1, 0 if multilabel else 1.5, -(classes**-0.5)]) / signs.std(0).clamp(min=1e-6)
        stored = min(len(signs), _MAX_STORED)
        reference = (signs * weight).sum(1).sort().values[(2 * torch.arange(stored) + 1) * len(signs) // (2 * stored)]
        fitted = ((centre * factors)[factors != 0], weight, reference)
        self.centre, self.weight, self.reference = (value.to(self.centre) for value in fitted)
        return self

    def forward(self, descriptors: Tensor, logits: Tensor) -> Tensor:
        """``(B,)`` from ``(B, F)`` descriptors and their ``(B, K)`` logits."""
        if not self.is_fitted:
            raise RuntimeError("Novelty is not fitted: call ssnet_torch.fit(model, loader) with labels first.")
        reference = widen(self.reference)
        signs = _signs(widen(logits), (widen(descriptors) - self.centre).norm(dim=1))
        # Soft comparisons fill the gaps between few reference images, and keep strangers beyond all of them in order.
        softness = 1e-6 + 1.5 * reference.std() / reference.shape[0] ** 0.6
        return torch.sigmoid((reference - (signs * self.weight).sum(1, keepdim=True)) / softness).mean(1)


def _signs(logits: Tensor, distances: Tensor) -> Tensor:
    top = logits.topk(min(2, logits.shape[1])).values
    return torch.stack([top[:, 0], top[:, 0] - top[:, -1], distances], dim=1)
