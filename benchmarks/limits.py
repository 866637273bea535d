"""Where a piece of work spends its time, and the least time that the machine could do it in."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import timed
from ssnet_torch.kernels.product import product
from ssnet_torch.kernels.threads import parallel_for

# An operator is of the first kind that matches its name.
KINDS = {
    "products": r"aten::(add|badd)?b?m[mv]$|ssnet_torch.+product|aten::.*convolution",
    "LAPACK": r"aten::.*(linalg_(?!vector_norm)|cholesky)",
    "our loops": r"ssnet_torch",
    "passes": r"aten::",
}

# From an operator's result and arguments to its multiply-adds, or to the pairs of entries that it compares.
TERMS: dict[str, Callable[..., int]] = {
    "mm": lambda out, a, b: out.numel() * a.shape[-1],
    "bmm": lambda out, a, b: out.numel() * a.shape[-1],
    "addmm": lambda out, base, a, b: out.numel() * a.shape[-1],
    "product": lambda out, a, b, base, summed: a.numel() * b.shape[-1] if summed else out.numel() * a.shape[-1],
    "convolution": lambda out, x, weight, *_: out.numel() * weight[0].numel(),
    "convolution_backward": lambda out, grad, x, weight, *_: 2 * grad.numel() * weight[0].numel(),
    "nearest": lambda out, x, codebook, _: x.numel() * len(codebook),
    "sparse_statistics": lambda out, x, regions, count, means, *_: 2 * x.numel() * len(means),
    "sparse_statistics_backward": lambda out, _, __, x, regions, means, *rest: 2 * x.numel() * len(means),
    "block_product": lambda out, terms, rows, columns, weight, _: terms.numel() * weight.shape[2],
    "transposed_block_product": lambda out, terms, rows, columns, other, _: terms.numel() * other.shape[1],
    "sampled_block_product": lambda out, other, *_: out.numel() * other.shape[1],
    "outer_max": lambda out, x: out[0].numel() * x.shape[1],
    "pair_sums": lambda out, a, b, chi2: a.numel() * len(b),
    "pair_sums_backward": lambda out, grad, a, b, chi2: a.numel() * len(b),
}


def _fastest(work: Callable[[], Any], device: torch.device, budget: float = 0) -> float:
    """Of ten calls, or as many as fill the budget: a shared machine can be slow for seconds at a time."""
    times: list[float] = []
    while len(times) < 10 or sum(times) < budget:
        times.append(timed(work, device)[1])
    return min(times)


@functools.cache
def multiply_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The most multiply-adds a second that a large product reaches."""
    x = torch.randn(2 * (1536 if device.type == "cpu" else 6144,), device=device).to(dtype)
    return len(x) ** 3 / _fastest(lambda: product(x, x), device, budget=3)


@numba.njit(nogil=True, fastmath={"reassoc"}, error_model="numpy")
def _divide(start: int, stop: int, x: np.ndarray, out: np.ndarray) -> None:
    for i in range(start, stop):
        total = np.float32(0)
        for j in range(len(x)):
            total += x[i % len(x)] / x[j]
        out[i] = total


@functools.cache
def division_rate() -> float:
    """The CPU's float32 divisions a second."""
    x, out = 1 + torch.rand(4096), torch.empty(20_000 * torch.get_num_threads())
    return len(x) * len(out) / _fastest(lambda: parallel_for(_divide, len(out), x, out), x.device, budget=3)


def reading_time(size: int, device: torch.device) -> float:
    """The seconds to read so many bytes, from a cache if they fit in one."""
    x = torch.ones(1 + min(size, 2**29) // 4, device=device)
    return _fastest(x.sum, device) * size / x.nbytes


def _spans(values: Any) -> set[tuple[StorageWeakRef, int, int]]:
    """Each tensor's storage, and its first and last byte there if its entries lay side by side."""
    tensors = [(x, x.storage_offset() * x.itemsize) for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return {
        (StorageWeakRef(x.untyped_storage()), start, min(start + x.nbytes, x.untyped_storage().nbytes()))
        for x, start in tensors
    }


def _size(spans: set[tuple[StorageWeakRef, int, int]]) -> int:
    """The bytes that they cover, each counted once."""
    size, reached = 0, collections.Counter()
    for storage, start, stop in sorted(spans, key=lambda span: span[1]):
        size += max(0, stop - max(start, reached[storage]))
        reached[storage] = max(stop, reached[storage])
    return size


class _Counting(TorchDispatchMode):
    """Counts operators other than views, their terms by the kind of arithmetic, and the bytes of their inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.operators, self.terms, self.read, self.made = 0, collections.Counter(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if not operator.is_view:
            self.operators += 1
            self.read |= {span for span in _spans(args) if span[0] not in self.made}
            self.made |= {span[0] for span in _spans(result)}
        if name in TERMS:
            divides = name.startswith("pair_sums") and args[-1] and args[0].is_cpu
            self.terms["divisions" if divides else args[0].dtype] += TERMS[name](result, *args)
        return result


def profile(work: Callable[[], Any], seconds: float, device: torch.device) -> dict[str, float]:
    """The share of the time that each kind of operator takes. The rest is Python's, and autograd's."""
    calls = max(1, round(0.05 / seconds))
    with torch.profiler.profile() as record:
        _, elapsed = timed(lambda: collections.deque((work() for _ in range(calls)), maxlen=0), device)
    shares = dict.fromkeys(KINDS, 0.0)
    for event in record.key_averages():
        if kind := next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.key)), None):
            own = event.self_cpu_time_total if device.type == "cpu" else event.self_device_time_total
            shares[kind] += own / 1e6 / elapsed
    return shares | {"Python": max(0, 1 - sum(shares.values()))}


def least_time(work: Callable[[], Any], device: torch.device) -> tuple[float, int]:
    """The seconds that its arithmetic takes at the best rates, or its inputs and results to read, and its operators."""
    with _Counting() as counts:
        results = _spans(work())
    rates = {kind: division_rate() if kind == "divisions" else multiply_rate(kind, device) for kind in counts.terms}
    size = _size(counts.read) + _size({span for span in results if span[0] in counts.made})
    return max(sum(counts.terms[kind] / rates[kind] for kind in rates), reading_time(size, device)), counts.operators
