"""Keep sensitive mathematics in float32 or better, whatever autocast is doing."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def widen(value: Any) -> Any:
    """Turn a float16 or bfloat16 tensor into float32, and leave all else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def widest(x: Tensor) -> Tensor:
    """``x`` in float64 on devices that have it."""
    return x if x.device.type == "mps" else x.double()


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with autocast off and its half-precision tensor arguments widened to float32."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
            return function(*[widen(value) for value in args], **{key: widen(value) for key, value in kwargs.items()})

    return wrapper


def widest_in_training(x: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """:func:`widest` if a gradient of x or of the weights is being recorded, and else x."""
    training = torch.is_grad_enabled() and any(part.requires_grad for part in (x, *weights))
    return widest(x) if training and not torch.compiler.is_exporting() else x
