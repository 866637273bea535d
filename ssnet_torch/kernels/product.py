"""Matrix products. On AMD's CPUs with AVX-512, torch's BLAS uses half of each vector, so there we use our own loop."""

import functools
import math

import torch
from torch import Tensor

# With fewer multiplications than these, on one thread and in one matrix, starting the loop costs more than it saves.
_LEAST_WORK, _LEAST_MATRIX = 2**22, 2**13


@functools.cache
def _outruns_blas() -> bool:
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkl.is_available():
        return False
    from ssnet_torch.kernels.vectors_numba import FEATURES

    # Only AMD has SSE4a.
    return "+sse4a" in FEATURES and "+avx512f" in FEATURES


@torch.compiler.assume_constant_result
def _least_work() -> float:
    return _LEAST_WORK * torch.get_num_threads() ** 1.5 if _outruns_blas() else math.inf


@torch.compiler.assume_constant_result
def _portable() -> bool:
    """A traced or exported model should run without this package, and at sizes on both sides of any threshold."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _suits_loop(a: Tensor, b: Tensor, *others: Tensor) -> bool:
    if not a.is_cpu or _portable():
        return False
    work = max(a.numel() * b.shape[-1], b.numel() * a.shape[-2])
    return (
        work >= _LEAST_WORK
        and min(a.numel(), b.numel()) > 0
        and min(a.shape[-2], b.shape[-1]) > 2
        and a.shape[-2] * b.shape[-2] * b.shape[-1] >= _LEAST_MATRIX
        and a.dtype in (torch.float32, torch.float64)
        and all(x.is_cpu and x.dtype == a.dtype for x in (b, *others))
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (a, b, *others)))
        and work >= _least_work()
    )


def product(a: Tensor, b: Tensor, base: Tensor | None = None) -> Tensor:
    """``a @ b``, plus a ``base`` that broadcasts to it, for matrices or batches of them. Autocast has no say."""
    if _suits_loop(a, b) if base is None else _suits_loop(a, b, base):
        return multiply(a, b, base, False)
    with torch.autocast(a.device.type, enabled=False):
        return a @ b if base is None else a @ b + base


def summed_product(a: Tensor, b: Tensor) -> Tensor:
    """``(a @ b).sum(0)`` for ``(B, m, k)`` and ``(B, k, n)``, where B may be several axes."""
    if _suits_loop(a, b):
        return multiply(a, b, None, True)
    return product(a.mT.flatten(0, -2).T, b.flatten(0, -2))


@torch.library.custom_op("ssnet_torch::product", mutates_args=(), device_types="cpu")
def multiply(a: Tensor, b: Tensor, base: Tensor | None, summed: bool) -> Tensor:
    """:func:`product`, or with ``summed`` :func:`summed_product`, of matrices that are not empty."""
    from ssnet_torch.kernels import product_numba

    out = _allocate(a, b, base, summed)
    product_numba.multiply(out, out.new_zeros(out.shape[-1]) if base is None else base, a, b)
    return out


@multiply.register_fake
def _allocate(a: Tensor, b: Tensor, base: Tensor | None, summed: bool) -> Tensor:
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"Cannot multiply matrices of shapes {tuple(a.shape)} and {tuple(b.shape)}.")
    return a.new_empty(*(() if summed else _batch(a, b)), a.shape[-2], b.shape[-1])


def _batch(a: Tensor, b: Tensor) -> torch.Size:
    first, second = a.shape[:-2], b.shape[:-2]
    return first if not second or first == second else torch.broadcast_shapes(first, second)
