"""The container that carries local features from one stage to the next."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ssnet_torch.functional.core.checks import check_mask
from ssnet_torch.functional.core.masks import masked


@dataclasses.dataclass(kw_only=True)
class LocalFeatures:
    """The local features of a batch of images, padded to one length.

    Attributes:
        values: ``(B, N, C)``; scales are joined along N.
        xy: ``(B, N, 2)`` centres in [0, 1] of the unpadded image, x first.
        mask: ``(B, N)`` bool, False for padding.
        scale: ``(B, N)`` int64, the position of each feature's scale among those that were asked for.
        angle: ``(B, N)`` dominant gradient angles in [0, 2 pi).
        color: ``(B, N, 3)`` mean RGB colours in [0, 1].
        region: ``(B, N)`` int64, the superpixel that each feature lies in, or -1 for a feature left out.
        weight: ``(B, N)`` saliency in [0, 1].
        token: ``(B, S, C)``, a transformer's class token at each of S scales.

    Example:
        >>> features = LocalFeatures(values=torch.ones(1, 2, 8), xy=torch.rand(1, 2, 2), mask=torch.ones(1, 2).bool())
        >>> features.replace(values=features.values[..., :3]).values.shape
        torch.Size([1, 2, 3])
    """

    values: Tensor
    xy: Tensor
    mask: Tensor
    scale: Tensor | None = None
    angle: Tensor | None = None
    color: Tensor | None = None
    region: Tensor | None = None
    weight: Tensor | None = None
    token: Tensor | None = None

    def replace(self, **changes: Tensor | None) -> "LocalFeatures":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def by_scale(self) -> Tensor:
        """The ``(B, N)`` partition into scales, with -1 for padding."""
        return torch.where(self.mask, 0 if self.scale is None else self.scale, -1)

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are present, by name."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in fields.items() if value is not None}


torch.export.register_dataclass(LocalFeatures, serialized_type_name="ssnet_torch.LocalFeatures")


def flatten_maps(maps: Tensor, mask: Tensor | None = None) -> LocalFeatures:
    """Treat each cell of ``(B, C, H, W)`` maps as a local feature, row by row.

    Cells outside the ``(B, H, W)`` mask become zero, and positions are relative to the box around the cells inside it.

    Example:
        >>> flatten_maps(torch.ones(1, 8, 1, 2)).xy
        tensor([[[0.2500, 0.5000],
                 [0.7500, 0.5000]]])
    """
    values, flat = cell_rows(maps, mask)
    flat = torch.ones_like(values[..., 0], dtype=torch.bool) if flat is None else flat
    xy = cell_centres(maps, mask).expand(maps.shape[0], -1, -1).contiguous()
    return LocalFeatures(values=values, xy=xy, mask=flat)


def cell_rows(maps: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The ``(B, N, C)`` values of :func:`flatten_maps`, and the ``(B, N)`` mask if there is one."""
    if maps.ndim != 4:
        raise ValueError(f"Expected maps of shape (B, C, H, W), got {tuple(maps.shape)}.")
    check_mask(mask, (maps.shape[0], *maps.shape[2:]))
    mask = None if mask is None else mask.flatten(1)
    return masked(maps.flatten(2).mT, mask), mask


def cell_centres(maps: Tensor, mask: Tensor | None) -> Tensor:
    """The ``(B, N, 2)`` positions of :func:`flatten_maps`; without a mask, ``(1, N, 2)``."""
    dtype = torch.promote_types(maps.dtype, torch.float32)
    y, x = (torch.arange(size, device=maps.device, dtype=dtype)[None] for size in maps.shape[2:])
    if mask is None:
        x, y = (x + 0.5) / maps.shape[3], (y + 0.5) / maps.shape[2]
    else:
        x, y = _in_span(x, mask.any(1)), _in_span(y, mask.any(2))
    return torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1).flatten(1, 2)


def _in_span(index: Tensor, used: Tensor) -> Tensor:
    """Centres along one axis, where 0 and 1 are the edges of the span of the ``(B, L)`` used positions."""
    first = torch.where(used, index, used.shape[1]).amin(1, keepdim=True)
    last = torch.where(used, index, 0).amax(1, keepdim=True)
    return ((index - first + 0.5) / (last - first + 1).clamp(min=1)).clamp(0, 1)


def join_scales(scales: Sequence[LocalFeatures]) -> LocalFeatures:
    """Join several sets of features of the same images along N, and number them in ``scale``."""
    parts = [
        part.replace(scale=torch.full_like(part.mask, index, dtype=torch.int64)).tensors()
        for index, part in enumerate(scales)
    ]
    return LocalFeatures(**{name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]})


def join_images(groups: Sequence[LocalFeatures], positions: Sequence[Sequence[int]]) -> LocalFeatures:
    """Pad the features of several groups of images into one batch, where group i fills the rows ``positions[i]``."""
    if len(groups) == 1 and list(positions[0]) == sorted(positions[0]):
        return groups[0]
    places = sorted((position, i, row) for i, rows in enumerate(positions) for row, position in enumerate(rows))
    parts = [group.tensors() for group in groups]
    return LocalFeatures(
        **{name: pad_sequence([parts[i][name][row] for _, i, row in places], batch_first=True) for name in parts[0]}
    )


def move_padding_last(features: LocalFeatures, length: int) -> LocalFeatures:
    """Bring the features inside the mask to the front, in their order, and follow them with zeros up to ``length``."""
    mask, order = features.mask.sort(dim=1, descending=True, stable=True)

    def moved(field: Tensor) -> Tensor:
        kept, index = (part[:, :length, None] if field.ndim == 3 else part[:, :length] for part in (mask, order))
        return field.take_along_dim(index, 1).masked_fill(~kept, 0)

    return LocalFeatures(**{name: moved(field) for name, field in features.tensors().items()})
