"""What a case in layers.py is made of: its inputs, and the ways to call a layer on them."""

import dataclasses
from collections.abc import Callable

import torch

from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps, join_scales
from ssnet_torch.functional.core.precision import widen

C, REGIONS = 6, 4
LABELS, SALIENCY = torch.tensor([[0, 0, 1, 1, 1], [0, 3, 3, 3, 1], [0, 3, 3, 3, 1]]), torch.tensor([1, 0, 0.5, 2])
# So many Newton-Schulz steps reach the references' exact root, and still run in float32.
STEPS = 6


def maps(count):
    return torch.randn(count, C, 3, 5)


def rows(count):
    return torch.randn(count, 9, C)


def vectors(count):
    return torch.randn(count, C)


def matrices(count):
    x = rows(count)
    return x.mT @ x / 9 + torch.eye(C)


def images(count):
    return torch.rand(count, 3, 32, 32)


@dataclasses.dataclass
class Case:
    """One layer with one set of settings.

    Attributes:
        make: Builds it, unfitted. A pool's takes the channels and the width to reduce them to, both optional.
        reference: From the fitted float64 layer and one image's input, without padding, to that image's output.
        sample: Draws a batch of inputs. Those of ``maps`` and ``rows`` come with a mask.
        call: From the layer, the input and the mask to one tensor. Outputs for single rows come last along axis 1.
        rounds: Whether half precision is meant to show in its result, as it does in a network's.
    """

    make: Callable
    reference: Callable
    sample: Callable = maps
    call: Callable = lambda layer, x, mask: layer(x) if mask is None else layer(x, mask)
    rounds: bool = False


class Subject(torch.nn.Module):
    """A case as a module from an input and a mask to one tensor."""

    def __init__(self, case, *widths):
        super().__init__()
        self.layer, self.call = case.make(*widths), case.call

    def forward(self, x, mask=None):
        return self.call(self.layer, x, mask)


def features(x, mask=None):
    """Rows whose other fields follow from their index alone. Region 2 is empty, and masked rows' fields are NaN."""
    mask = torch.ones_like(x[..., 0], dtype=torch.bool) if mask is None else mask
    index = torch.arange(x.shape[1], device=x.device).expand_as(mask)
    place = torch.where(mask, index.to(torch.promote_types(x.dtype, torch.float32)) + 1, torch.nan)
    return LocalFeatures(
        values=x,
        xy=torch.stack([place * 0.618 % 1, place * 0.274 % 1], dim=2),
        mask=mask,
        scale=(index % 4 == 0).long(),
        region=torch.where(mask, index % 3 * 3 // 2, -1),
        weight=place * 0.37 % 1,
        color=torch.stack([place * step % 1 for step in (0.21, 0.43, 0.77)], dim=2),
    )


def fields(x, *names):
    return [getattr(features(x[None]), name)[0] for name in names]


def over_regions(layer, x, mask):
    placed = features(x, mask)
    return layer(x, placed.xy, placed.region, REGIONS)


def over_features(layer, x, mask):
    return layer(features(x, mask))


def joined(found, *names):
    """The values of ``LocalFeatures`` beside the named fields, with zeros in the rows that do not count."""
    values = widen(found.values)
    columns = [torch.atleast_3d(getattr(found, name)).to(values.dtype) for name in names]
    return torch.where(found.mask[..., None], torch.cat([values, *columns], dim=2), 0)


def passed_on(layer, x, mask, names=()):
    return joined(over_features(layer, x, mask), *names)


def over_layers(pool, x, mask):
    return over_scales(lambda features: pool([features]), x, mask)


def over_scales(layer, x, mask):
    coarse = flatten_maps(x[..., ::2, ::2], None if mask is None else mask[:, ::2, ::2])
    return layer(join_scales([flatten_maps(x, mask), coarse]))


def over_labels(layer, x, mask):
    return layer(x, mask, LABELS.to(x.device).expand(x.shape[0], -1, -1), SALIENCY.to(x).expand(x.shape[0], -1))
