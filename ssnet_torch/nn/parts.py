"""Containers for descriptors that have several parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.nn.containers import Chain, Pick


class Parallel(nn.Module):
    """The base of the containers whose branches all get the same input, so that one pass can fit a stage in each."""

    def active(self) -> list[nn.Module]:
        """The branches that a forward pass runs."""
        raise NotImplementedError


class EachLayer(Parallel):
    """Reduce each layer's ``LocalFeatures`` by a stage of its own, and pool the result in one or more ways.

    It gives a part of the descriptor for each pool and layer, named ``"POOL LAYER"``. Layers of one shape go through
    a pool as one batch, so a pool must have no weights. Chains that end in the same module share that one's batch.

    Args:
        reducers: A stage for each layer, by the layer's name.
        pools: By name, what makes a pool for features of a given width.

    Example:
        >>> from ssnet_torch.nn import PCA, OnValues, WeightedMoments
        >>> EachLayer({-2: OnValues(PCA(8, 3)), -1: OnValues(PCA(16, 4))}, {"moments": WeightedMoments}).parts
        {'moments -2': 6, 'moments -1': 10}
    """

    def __init__(self, reducers: Mapping[Any, nn.Module], pools: Mapping[str, Callable[[int], nn.Module]]) -> None:
        super().__init__()
        self.reduce = nn.ModuleList(Chain(Pick(index), stage) for index, stage in enumerate(reducers.values()))
        widths = [stage.out_features for stage in reducers.values()]
        self.pools = nn.ModuleDict({kind: nn.ModuleList(map(cache(make), widths)) for kind, make in pools.items()})
        self.places = {f"{kind} {name}": (kind, index) for kind in pools for index, name in enumerate(reducers)}
        self.parts = {name: self._pool(*place).out_features for name, place in self.places.items()}
        self.kept = list(self.parts)

    @property
    def out_features(self) -> int:
        return sum(self.parts[name] for name in self.kept)

    def active(self) -> list[nn.Module]:
        return [self.reduce[index] for index in self._needed()]

    def forward(self, layers: list[LocalFeatures]) -> Tensor:
        reduced = {index: self.reduce[index](layers) for index in self._needed()}
        begun, ends = {}, {}
        for name in self.kept:
            kind, index = self.places[name]
            *steps, ends[name] = pool if isinstance(pool := self._pool(kind, index), Chain) else [pool]
            begun[name] = (kind, steps, reduced[index].replace(token=None))
        stepped = _in_batches(begun)
        pooled = _in_batches({name: (id(ends[name]), [ends[name]], stepped[name]) for name in self.kept})
        return torch.cat([pooled[name] for name in self.kept], dim=1)

    def _needed(self) -> list[int]:
        return sorted({self.places[name][1] for name in self.kept})

    def _pool(self, kind: str, index: int) -> Any:
        return self.pools[kind][index]  # type: ignore[index]


def _in_batches(work: dict[str, tuple[Any, list[nn.Module], LocalFeatures]]) -> dict[str, Any]:
    """Take features through their stages, those of one kind and shape as one batch, which spares a GPU launches."""
    groups: dict[Any, list[str]] = {}
    for name, (kind, stages, features) in work.items():
        groups.setdefault((kind, *features.values.shape[1:]) if stages else name, []).append(name)
    results = {}
    for names in groups.values():
        _, stages, batch = work[names[0]]
        if len(names) > 1:
            fields = [work[name][2].tensors() for name in names]
            batch = LocalFeatures(**{key: torch.cat([own[key] for own in fields]) for key in fields[0]})
        for stage in stages:
            batch = stage(batch)
        for place, name in enumerate(names):
            results[name] = tree_map_only(Tensor, partial(_share, place, len(names)), batch)
    return results


def _share(place: int, count: int, batch: Tensor) -> Tensor:
    return batch.unflatten(0, (count, batch.shape[0] // count))[place]


class Branches(nn.ModuleList, Parallel):
    """Give all branches the same input, and join their unit ``(B, F)`` descriptors, the parts, into one of unit length.

    :func:`ssnet_torch.fit` fits the stages of different branches in the same pass over the data. Where a recipe ends
    in one, it also learns how much each part counts, and drops those that do not.

    Args:
        branches: Modules that know their ``out_features``, in a list or by name. One that gives several parts has
            their widths by name in ``parts``, and gives just those that are listed in its ``kept``.
        weights: The ratios of the branches' parts' lengths; equal by default.

    Attributes:
        lengths: Each part's length in the descriptor, in the order of ``widths``; 0 for one that is dropped.
        widths: Each part's width, by name.

    Example:
        >>> Branches([nn.Linear(8, 3), nn.Linear(8, 4)], weights=[2, 1])(torch.rand(2, 8)).shape
        torch.Size([2, 7])
    """

    lengths: Tensor
    factors: Tensor

    def __init__(
        self, branches: Sequence[nn.Module] | Mapping[str, nn.Module], weights: Sequence[float] | None = None
    ) -> None:
        named = dict(branches) if isinstance(branches, Mapping) else {str(i): b for i, b in enumerate(branches)}
        super().__init__(named.values())
        own: list[Any] = [getattr(branch, "parts", {name: branch.out_features}) for name, branch in named.items()]
        self.names: list[list[str]] = [list(parts) for parts in own]
        self.widths: dict[str, int] = {name: width for parts in own for name, width in parts.items()}
        weighted = zip(self.names, weights or [1.0] * len(self), strict=True)
        self.prior = {name: float(weight) for names, weight in weighted for name in names}
        self._frozen: list[str] = []
        self.register_buffer("lengths", torch.ones(len(self.widths)))
        self.register_buffer("factors", None, persistent=False)
        self.weigh(self.prior)
        self.register_load_state_dict_pre_hook(_weigh_as_stored)

    @property
    def kept_widths(self) -> dict[str, int]:
        """The widths of the parts that the descriptor has, in its order."""
        return {name: width for name, width in self.widths.items() if self.weights[name]}

    def with_prior(self, weights: Mapping[str, float] | None) -> Self:
        """Change the weights that fitting starts from, by a part's name or by its kind, which is the first word."""
        kinds = {name: name.partition(" ")[0] for name in self.widths}
        for key, weight in (weights or {}).items():
            if key not in kinds and key not in kinds.values():
                raise ValueError(f"There is no part {key!r}. The parts are {', '.join(kinds)}.")
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise ValueError(f"The weight of {key} must be a number, 0 or more; got {weight!r}.")
        given = weights or {}
        self.prior = {name: given.get(name, given.get(kinds[name], weight)) for name, weight in self.prior.items()}
        self.weigh(self.prior)
        return self

    def weigh(self, weights: Mapping[str, float]) -> None:
        """Set the ratios of the parts' lengths. Those not named are dropped, and their own parameters frozen."""
        total = math.hypot(*weights.values())
        if not total > 0:
            raise ValueError("At least one part of the descriptor needs a weight above 0.")
        self.weights = {name: weights.get(name, 0.0) / total for name in self.widths}
        self.lengths = self.lengths.new_tensor(list(self.weights.values()))
        self._follow_lengths()

    def _follow_lengths(self) -> None:
        self.out_features = sum(self.kept_widths.values())
        self.factors = torch.cat(
            [
                length.expand(self.kept_widths.get(name, 0))
                for name, length in zip(self.widths, self.lengths, strict=True)
            ]
        )
        for branch, names in zip(self, self.names, strict=True):
            if hasattr(branch, "kept"):
                branch.kept = [name for name in names if self.weights[name]]  # type: ignore[assignment]
        # DDP waits for the gradient of every trainable parameter.
        used = {id(parameter) for parameter in _used_parameters(self)}
        parameters = dict(self.named_parameters())
        for name in self._frozen:
            parameters[name].requires_grad_(True)
        self._frozen = [name for name, value in parameters.items() if value.requires_grad and id(value) not in used]
        for name in self._frozen:
            parameters[name].requires_grad_(False)

    def active(self) -> list[nn.Module]:
        return [branch for branch, names in zip(self, self.names, strict=True) if any(map(self.weights.get, names))]

    def forward(self, inputs: LocalFeatures | list[LocalFeatures]) -> Tensor:
        return torch.cat([branch(inputs) for branch in self.active()], dim=1) * self.factors


def _used_parameters(module: nn.Module) -> list[nn.Parameter]:
    children = module.active() if isinstance(module, Parallel) else module.children()
    return [*module.parameters(recurse=False), *(value for child in children for value in _used_parameters(child))]


def _weigh_as_stored(branches: Branches, state: dict[str, Tensor], prefix: str, metadata: Any, *_: Any) -> None:
    lengths = state.setdefault(prefix + "lengths", branches.lengths)
    if lengths.shape == branches.lengths.shape:
        assigned = metadata.get("assign_to_params_buffers", False)
        branches.lengths = lengths.clone() if assigned else lengths.to(branches.lengths, copy=True)
        branches.weights = dict(zip(branches.widths, lengths.tolist(), strict=True))
        branches._follow_lengths()
