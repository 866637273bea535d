"""Find a module's head, describe the images for it, and solve it."""

import contextlib
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.models.fitting.interception import (
    from_first_batch,
    inputs_of,
    labels_of,
    run_until_stopped,
    stopping_at,
)
from ssnet_torch.models.heads.layers import Head, KernelHead, LinearHead
from ssnet_torch.models.heads.novelty import Novelty
from ssnet_torch.models.heads.solve import Solved, exact_rows, solve_head
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.model import Model
from ssnet_torch.nn.parts import Branches
from ssnet_torch.nn.second_order.averages import Averages, FirstOrder
from ssnet_torch.runtime.progress import show_progress
from ssnet_torch.runtime.ranks import gather_steps, rank_and_size, solve_once


def find_head(module: nn.Module, batches: Iterable[Any]) -> Head | None:
    """The SVM, or else the linear layer whose output is the module's; None if the batches have no labels."""
    heads = [part for part in module.modules() if isinstance(part, nn.Linear | KernelHead)]

    def find(batch: Any) -> int | None:
        labels = labels_of(batch)
        if labels is None:
            return None
        if isinstance(module, Model) and (not module.num_classes or module.head in heads):
            return heads.index(module.head) if module.num_classes else None
        if isinstance(heads[-1], KernelHead):
            return len(heads) - 1
        outputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.register_forward_hook(lambda head, _, y: outputs.__setitem__(head, y)))
            result = module(*inputs_of(module, batch))
        return next((index for index, head in enumerate(heads) if outputs.get(head) is result), None)

    found = from_first_batch(batches, find) if heads else None
    if found is not None and heads[found].bias is None:
        raise ValueError("fit can only solve a head that has a bias: give it one, or pass the inputs without labels.")
    return None if found is None else heads[found]


def fit_head(
    module: nn.Module,
    model: Model | None,
    head: Head,
    passes: Sequence[Iterable[Any]],
    *,
    groups: Tensor | None,
    progress: bool,
) -> Solved:
    """Solve the head for the batches of each pass in turn. If it is ``model``'s, that one's parts are weighed too."""
    model = model if model and model.head is head else None
    pool = model.last_stage if model else None
    with stopping_at(module, [head]), tempfile.TemporaryFile() as file:
        spool, parts = Spool(file, head.in_features, exact_rows(head)), []
        for batches in passes:
            own = (_head_input(module, head, batch) for batch in show_progress(batches, "Describing images", progress))
            for step in gather_steps(own):
                # Ranks take the images in turn, so interleaving their rows restores a single process's order.
                order = torch.cat([torch.arange(len(part[1])) for part in step]).argsort(stable=True)
                rows, labels = (torch.cat(column)[order] for column in zip(*step, strict=True))
                parts.append(labels)
                if rank_and_size()[0] == 0:
                    spool.append(rows)
        descriptors = spool.finish() if rank_and_size()[0] == 0 else spool
        labels = torch.cat(parts)
        solved = solve_once(head, lambda: _solve(head, pool, descriptors, labels, groups))
        if model:
            factors = _weigh(model, solved.part_scales)
            novelty = Novelty(model.head.bias)
            solve_once(novelty, lambda: novelty.fit(descriptors, labels, solved, factors).is_fitted)
            model.novelty = novelty if novelty.is_fitted else None
    return solved


def _weigh(model: Model, scales: Tensor | None) -> Tensor | None:
    """Give the model's parts the scales that the head chose, and return the factor on each value of its descriptor."""
    pool = model.last_stage
    if not isinstance(pool, Branches) or scales is None:
        return None
    before, widths = pool.weights, pool.kept_widths
    model.weigh_parts({name: before[name] * scale for name, scale in zip(widths, scales.tolist(), strict=True)})
    return torch.cat([torch.full((width,), pool.weights[name] / before[name]) for name, width in widths.items()])


def _solve(head: Head, pool: Any, descriptors: Tensor | Spool, labels: Tensor, groups: Tensor | None) -> Solved:
    parts: dict[str, Any] = {}
    if isinstance(head, nn.Linear) and isinstance(pool, Branches):
        parts = {"parts": list(pool.kept_widths.values())}
    elif isinstance(head, nn.Linear) and type(pool) is Averages:
        parts = {"parts": pool.widths, "anchor": len(pool.widths) - pool.num_scales}
    solved = solve_head(head, descriptors, labels, groups=groups, **parts)
    if isinstance(pool, Branches) and isinstance(pool[0], FirstOrder) and pool.weights[name := pool.names[0][0]]:
        # The first part is what a linear probe sees.
        width = pool.widths[name]
        rows = torch.cat([block[:, :width].float() for block in descriptors.split(1024)])
        with torch.random.fork_rng(devices=[]):
            probe = LinearHead(width, head.out_features).to(head.weight.device)
        solved.probe = solve_head(probe, rows, labels, groups=groups)
    return solved


def _head_input(module: nn.Module, head: Head, batch: Any) -> tuple[Tensor, Tensor]:
    reached, labels = run_until_stopped(module, batch).get(head), labels_of(batch)
    if reached is None or labels is None or len(labels) != len(reached[0]):
        raise ValueError("Every batch must be (inputs, labels), with one label for each input.")
    return widen(reached[0]).cpu(), labels.cpu()
