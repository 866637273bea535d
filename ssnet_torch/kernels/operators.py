"""Register operators with ``torch.library``, make them differentiable, and choose their loops for a device."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def operator(function: Callable[..., Any]) -> Any:
    """Register an annotated function under its own name. Under ``vmap`` it runs on one sample at a time."""
    op = torch.library.custom_op(f"ssnet_torch::{function.__name__}", function, mutates_args=())

    @op.register_vmap
    def _(info: Any, axes: tuple[int | None, ...], *args: Any) -> Any:
        results = [
            op(*(x if axis is None else x.select(axis, i) for x, axis in zip(args, axes, strict=True)))
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0

    return op


def differentiable(op: Any, save: Callable[..., None], gradient: Callable[..., Any]) -> Callable[..., Any]:
    """The operator with a backward. An operator's own does not work under ``torch.func``, so this wraps it as well."""
    op.register_autograd(gradient, setup_context=save)

    class Function(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context, backward = staticmethod(save), staticmethod(gradient)

        @staticmethod
        def forward(*args: Any) -> Any:
            return op(*args)

    return lambda *args: op(*args) if torch.compiler.is_compiling() else Function.apply(*args)


def differentiable_as(op: Any, plain: Callable[..., Any]) -> Callable[..., Any]:
    """The operator with the backward of ``plain``, its form in torch. On a backward, this gives second derivatives."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]

    def gradient(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [constant if x is None else x for x, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        wanted = {i: x for i, x in enumerate(inputs) if ctx.needs_input_grad[i]}
        pull = torch.func.vjp(lambda varied: plain(*(varied.get(i, x) for i, x in enumerate(inputs))), wanted)[1]
        (found,) = pull(grads if len(grads) > 1 else grads[0])
        return tuple(found.get(i) for i in range(len(inputs)))

    return differentiable(op, save, gradient)


@functools.cache
def _triton_works() -> bool:
    try:
        importlib.import_module("ssnet_torch.kernels.trial_cuda").launch()
    except Exception as error:  # A missing package, compiler, header or driver library each raise their own kind.
        warnings.warn(
            f"Triton cannot run here ({error}), so superpixels, saliency, second-order max and match kernels run on "
            "the CPU. With Triton and a C compiler they would stay on the GPU, which would not have to wait for them.",
            stacklevel=2,
        )
        return False
    return True


def run_loops(folder: str, function: str, *args: Any) -> Any:
    """Call a function of a folder's cuda.py if the first tensor's device can run it, and else that of its cpu.py."""
    device = args[0].device
    if device.type == "cuda":
        with torch.cuda.device(device):
            if _triton_works():
                return getattr(importlib.import_module(f"ssnet_torch.kernels.{folder}.cuda"), function)(*args)
    loops = importlib.import_module(f"ssnet_torch.kernels.{folder}.cpu")
    result = getattr(loops, function)(*(x.cpu() if isinstance(x, Tensor) else x for x in args))
    return result.to(device) if isinstance(result, Tensor) else tuple(part.to(device) for part in result)
