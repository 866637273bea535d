"""Fit the stages that learn from a sample of the rows that reach them."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ssnet_torch.models.fitting.interception import from_first_batch, run_until_stopped, stopping_at
from ssnet_torch.models.fitting.sampling import RowSample
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.runtime.progress import show_progress
from ssnet_torch.runtime.ranks import on_every_rank, solve_once


def pending_stages(module: nn.Module, refit: bool) -> list[Fittable]:
    """The stages that have been neither fitted nor trained; with ``refit``, all."""
    stages = [stage for stage in module.modules() if isinstance(stage, Fittable)]
    return [stage for stage in stages if refit or not (stage.is_fitted or stage.is_trained)]


def fit_stages(
    module: nn.Module, batches: Iterable[Any], pending: list[Fittable], *, seed: int, progress: bool
) -> None:
    """Fit each stage in the order that the forward pass reaches them. Parallel branches share their passes."""
    while pending and (stages := _first_reached(module, batches, pending)):
        samples = {stage: RowSample(stage.max_samples, seed) for stage in stages}
        with stopping_at(module, stages):
            names = " and ".join(dict.fromkeys(type(stage).__name__ for stage in stages))
            shown = show_progress(batches, f"Fitting {names}", progress)
            on_every_rank(functools.partial(_offer_rows, module, shown, samples))
        for stage in stages:
            rows = samples.pop(stage).rows().to(stage.fitted.device)
            solve_once(stage, functools.partial(_fit_stage, stage, rows, seed))
        pending = [stage for stage in pending if stage not in stages]


def _fit_stage(stage: Fittable, rows: Tensor, seed: int) -> None:
    # Its fit returns the stage, which would be sent to every rank.
    stage.fit(rows, seed)


def _offer_rows(module: nn.Module, batches: Iterable[Any], samples: dict[Any, RowSample]) -> None:
    for batch in batches:
        for stage, inputs in run_until_stopped(module, batch).items():
            samples[stage].add(*inputs)


def _first_reached(module: nn.Module, batches: Iterable[Any], stages: list[Fittable]) -> list[Fittable]:
    """The stages whose input depends on none of the others."""

    def find(batch: Any) -> list[int]:
        reached = run_until_stopped(module, batch)
        return [index for index, stage in enumerate(stages) if stage in reached]

    with stopping_at(module, stages):
        return [stages[index] for index in from_first_batch(batches, find)]
