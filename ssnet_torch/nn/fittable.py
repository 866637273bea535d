"""The base of the stages that learn from data without gradients: PCA and codebooks."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ssnet_torch.functional.core.precision import widen


class TracksTraining(nn.Module):
    """A module that can tell whether its weights have left their random start, so that fitting spares trained ones."""

    start: Tensor

    def remember_start(self) -> None:
        """Note some of the weights as they are now. The note is a buffer, so casts and files keep it."""
        self.register_buffer("start", self._some_weights())
        self.register_load_state_dict_pre_hook(_start_unknown)

    @property
    def is_trained(self) -> bool:
        """Whether the weights have changed since :meth:`remember_start`."""
        return hasattr(self, "start") and not torch.equal(self.start, self._some_weights())

    def _some_weights(self) -> Tensor:
        weights = next(self.parameters()).detach().flatten()
        return weights[torch.arange(16, device=weights.device) * 7919 % len(weights)]


def _start_unknown(module: TracksTraining, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Weights that come without their start count as trained."""
    if weights := [value for key, value in state.items() if key.startswith(prefix) and value.ndim > 1]:
        state.setdefault(prefix + "start", weights[0].new_zeros(16))


class Fittable(TracksTraining):
    """A stage whose parameters are fitted to a sample of the rows that reach it.

    A subclass allocates its parameters at full size, fills them in ``_fit``, and passes its input to ``observe``
    before it uses them. :func:`ssnet_torch.fit` then finds it wherever it stands in a model.

    Args:
        max_samples: The most rows that :func:`ssnet_torch.fit` gathers for this stage.
        random_start: Whether the stage may be used before it is fitted, from its random initial values.

    Example:
        >>> class Center(Fittable):
        ...     def __init__(self, width):
        ...         super().__init__(max_samples=1000, random_start=False)
        ...         self.mean = nn.Parameter(torch.zeros(width))
        ...     def _fit(self, rows, generator):
        ...         self.mean.copy_(rows.mean(0))
        ...     def forward(self, x):
        ...         self.observe(x)
        ...         return x - self.mean
        >>> Center(1).fit(torch.tensor([[1.0], [3.0]]))(torch.tensor([[5.0]])).item()
        3.0
    """

    fitted: Tensor

    def __init__(self, *, max_samples: int, random_start: bool) -> None:
        super().__init__()
        self.max_samples = max_samples
        self.random_start = random_start
        self.collector: Callable[[Tensor, Tensor | None], None] | None = None
        # The buffer travels in checkpoints. The bool mirrors it, since reading a tensor stalls a GPU and breaks export.
        self.register_buffer("fitted", torch.tensor(False))
        self.is_fitted = False
        self.register_load_state_dict_post_hook(_mirror_flag)

    def observe(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Declare that ``(B, N, C)`` or ``(B, C)`` rows, of which ``mask`` says which count, are about to be used."""
        if self.collector is not None:
            self.collector(x, mask)
        elif not (self.is_fitted or self.random_start):
            raise RuntimeError(f"{type(self).__name__} is not fitted: call ssnet_torch.fit(model, loader) first.")

    def fit(self, rows: Tensor, seed: int = 0) -> Self:
        """Fit to ``(n, C)`` rows."""
        if rows.ndim != 2 or len(rows) == 0:
            raise ValueError(f"{type(self).__name__} needs rows of shape (n, C) with n > 0, got {tuple(rows.shape)}.")
        if not rows.isfinite().all():
            raise ValueError(f"{type(self).__name__} cannot be fitted: the rows hold NaN or inf.")
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            self._fit(widen(rows), torch.Generator(rows.device).manual_seed(seed))
        self.mark_fitted()
        return self

    def mark_fitted(self) -> None:
        """Record that the parameters hold fitted values."""
        self.fitted.fill_(True)
        self.is_fitted = True

    def _fit(self, rows: Tensor, generator: torch.Generator) -> None:
        raise NotImplementedError


def _mirror_flag(stage: Fittable, _keys: Any) -> None:
    stage.is_fitted = bool(stage.fitted)
