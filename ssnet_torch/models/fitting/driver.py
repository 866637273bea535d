"""Fit the stages of a module that learn from data, and solve its head."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen
from ssnet_torch.models.fitting.interception import run_until_stopped, split_batch, stopping_at
from ssnet_torch.models.fitting.sampling import RowSample
from ssnet_torch.models.heads.layers import Head, KernelHead
from ssnet_torch.models.heads.solve import exact_rows, solve_head
from ssnet_torch.models.heads.spool import Spool
from ssnet_torch.models.labels import take_labelling
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.devices import to_device_of
from ssnet_torch.runtime.modes import evaluating
from ssnet_torch.runtime.progress import show_progress
from ssnet_torch.runtime.ranks import gather_steps, on_every_rank, on_first_rank, rank_and_size

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


def fit(module: M, batches: Iterable[Any], *, seed: int = 0, refit: bool = False, progress: bool = True) -> M:
    """Fit every stage of a module that learns from data, in order and in eval mode; with labels, solve its head too.

    The head is the linear layer (or SVM) that gives the module's output. Its regularisation is chosen by
    cross-validation, and it is scaled so that its outputs are sound logits. A model from ``create_model`` or
    ``replace_head`` also takes the names in a loader's ``dataset.classes``. In a distributed run every rank calls this
    with its own share of the data, and all end with the same values.

    Args:
        module: A model from ``create_model`` or ``replace_head``, a pool, or any module that holds our stages.
        batches: Inputs or ``(inputs, labels)``, read several times. Labels are ``(B,)`` class indices, or
            ``(B, K)`` zeros and ones for multi-label data.
        seed: Decides which rows are sampled and where the codebooks start.
        refit: Whether to fit again the stages that are already fitted.
        progress: Whether to show progress bars.

    Returns:
        The module, in the mode that it was in.

    Example:
        >>> from ssnet_torch.nn.features.pca import PCA
        >>> fit(PCA(8, 2), [torch.randn(4, 10, 8)], progress=False).is_fitted
        True
    """
    if isinstance(batches, Iterator):
        raise ValueError("fit reads the batches several times: pass a DataLoader or a list, not a generator.")
    if isinstance(batches, Tensor):
        raise ValueError("fit takes batches, not one tensor: pass [inputs], [(inputs, labels)] or a DataLoader.")
    fit_stages(module, batches, seed=seed, refit=refit, progress=progress)
    held_out = fit_head(module, batches, progress=progress)
    if held_out is not None and hasattr(module, "multilabel"):
        take_labelling(module, batches, *held_out)
    # Inside an autocast block, the half-precision copies of the weights from before would otherwise stay in use.
    torch.clear_autocast_cache()
    return module


def fit_stages(module: nn.Module, batches: Iterable[Any], *, seed: int, refit: bool = False, progress: bool) -> None:
    """Fit each ``Fittable`` in the order that the forward pass reaches them. Parallel branches share their passes."""
    if any(parameter.is_mps for parameter in module.parameters()):
        raise ValueError("Fitting needs float64, which MPS lacks: fit on the CPU, in Lightning with accelerator='cpu'.")
    pending = [stage for stage in module.modules() if isinstance(stage, Fittable) and (refit or not stage.is_fitted)]
    with evaluating(module):
        while pending and (stages := _first_reached(module, batches, pending)):
            samples = {stage: RowSample(stage.max_samples, seed) for stage in stages}
            with stopping_at(module, stages):
                names = " and ".join(dict.fromkeys(type(stage).__name__ for stage in stages))
                shown = show_progress(batches, f"Fitting {names}", progress)
                on_every_rank(functools.partial(_offer_rows, module, shown, samples))
            for stage in stages:
                rows = samples.pop(stage).rows().to(stage.fitted.device)
                _solve_once(stage, functools.partial(_fit_stage, stage, rows, seed))
                pending.remove(stage)


def fit_head(module: nn.Module, batches: Iterable[Any], *, progress: bool) -> tuple[Tensor, Tensor] | None:
    """Solve the head, if there is one and the batches have labels. Returns cross-validated logits and their labels."""
    with evaluating(module):
        head = _find_head(module, batches)
        if head is None:
            return None
        with stopping_at(module, [head]), tempfile.TemporaryFile() as file:
            shown = show_progress(batches, "Describing images", progress)
            own = (_head_input(module, head, batch) for batch in shown)
            spool, labels = Spool(file, head.in_features, exact_rows(head)), []
            for step in gather_steps(own):
                # Ranks take the images in turn, so interleaving their rows restores a single process's order.
                order = torch.cat([torch.arange(len(part[1])) for part in step]).argsort(stable=True)
                rows, step_labels = (torch.cat(column)[order] for column in zip(*step, strict=True))
                labels.append(step_labels)
                if rank_and_size()[0] == 0:
                    spool.append(rows)
            solved = _solve_once(head, lambda: solve_head(head, spool.finish(), torch.cat(labels)))
            return solved.logits, solved.labels


def _fit_stage(stage: Fittable, rows: Tensor, seed: int) -> None:
    # Its fit returns the stage, which would be sent to every rank.
    stage.fit(rows, seed)


def _offer_rows(module: nn.Module, batches: Iterable[Any], samples: dict[Any, RowSample]) -> None:
    for batch in batches:
        for stage, inputs in run_until_stopped(module, batch).items():
            samples[stage].add(*inputs)


def _from_first_batch(batches: Iterable[Any], find: Callable[[Any], T]) -> T:
    """What the ranks that have data find in their first batch."""
    found = [*itertools.chain(*on_every_rank(lambda: [find(batch) for batch in itertools.islice(batches, 1)]))]
    if not found:
        raise ValueError("There is nothing to fit to: the batches are empty.")
    return found[0]


def _first_reached(module: nn.Module, batches: Iterable[Any], stages: list[Fittable]) -> list[Fittable]:
    """The stages whose input depends on none of the others."""

    def find(batch: Any) -> list[int]:
        reached = run_until_stopped(module, batch)
        return [index for index, stage in enumerate(stages) if stage in reached]

    with stopping_at(module, stages):
        return [stages[index] for index in _from_first_batch(batches, find)]


def _find_head(module: nn.Module, batches: Iterable[Any]) -> Head | None:
    """The SVM, or else the linear layer whose output is the module's."""
    heads = [part for part in module.modules() if isinstance(part, nn.Linear | KernelHead)]

    def find(batch: Any) -> int | None:
        inputs, labels = split_batch(module, batch)
        if labels is None:
            return None
        if isinstance(heads[-1], KernelHead):
            return len(heads) - 1
        outputs: dict[nn.Module, Tensor] = {}
        with contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.register_forward_hook(lambda head, _, y: outputs.__setitem__(head, y)))
            result = module(to_device_of(module, inputs))
        return next((index for index, head in enumerate(heads) if outputs.get(head) is result), None)

    found = _from_first_batch(batches, find) if heads else None
    if found is not None and heads[found].bias is None:
        raise ValueError("fit can only solve a head that has a bias: give it one, or pass the inputs without labels.")
    return None if found is None else heads[found]


def _head_input(module: nn.Module, head: Head, batch: Any) -> tuple[Tensor, Tensor]:
    reached, labels = run_until_stopped(module, batch).get(head), split_batch(module, batch)[1]
    if reached is None or labels is None or len(labels) != len(reached[0]):
        raise ValueError("Every batch must be (inputs, labels), with one label for each input.")
    return widen(reached[0]).cpu(), labels.cpu()


def _solve_once(part: nn.Module, solve: Callable[[], T]) -> T:
    """Solve on the first rank and copy to the others, since solving on each would let them differ in rounding."""
    rank, size = rank_and_size()
    if size == 1:
        return solve()
    result, state = on_first_rank(lambda: (solve(), {key: value.cpu() for key, value in part.state_dict().items()}))
    if rank > 0:
        part.load_state_dict(state)
    return result
