"""Keep sensitive mathematics in float32 or better, whatever autocast is doing."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def widen(value: Any) -> Any:
    """Turn a float16 or bfloat16 tensor into float32, and leave all else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with autocast off and its half-precision tensor arguments widened to float32."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        with torch.autocast(device.type, enabled=False):
            return function(*[widen(value) for value in args], **{key: widen(value) for key, value in kwargs.items()})

    return wrapper


def product_for(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` in the shape and layout of x. A pass over tensors of two layouts is many times slower."""
    transposed = not torch.compiler.is_compiling() and x.stride(-1) != 1
    return ((right.mT @ left.mT).mT if transposed else left @ right).sum_to_size(x.shape)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        grad_a = grad_b = None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                grad_a = product_for(a, grad, b.mT) if b.ndim > 2 else grad @ b.mT
            if ctx.needs_input_grad[1] and b.ndim == 2:
                grad_b = a.flatten(0, -2).mT @ grad.flatten(0, -2)
            elif ctx.needs_input_grad[1]:
                grad_b = product_for(b, a.mT, grad)
        return grad_a, grad_b


@full_precision
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` for matrices or batches of them, in full precision forward and backward.

    Under ``torch.compile`` a plain product gets a half-precision backward even in a block with autocast off.
    """
    # Dynamo cannot trace an autograd.Function that is given one tensor twice.
    return _Matmul.apply(a, b.view_as(b) if a is b else b)
