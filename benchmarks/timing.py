"""Time our code beside its alternatives, in one process."""

import ctypes
import dataclasses
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


@dataclasses.dataclass
class Case:
    """One piece of work, done by us and by each alternative.

    ``agree(ours, theirs)`` raises unless two results are the same answer; it runs before any timing.
    """

    name: str
    ours: Callable[[], Any]
    alternatives: dict[str, Callable[[], Any]]
    agree: Callable[[Any, Any], None]


@dataclasses.dataclass
class Timing:
    first_call: float
    seconds: float
    peak_bytes: int


def _timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - start


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(work: Callable[[], Any], device: torch.device) -> int:
    """The most bytes that a call adds: to torch's allocator on CUDA, and to the resident set on the CPU (Linux)."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def measure(case: Case, device: torch.device, budget: float = 0.3, rounds: int = 3) -> dict[str, Timing]:
    """Median times, ours first. Contenders take turns, so that a drift in the machine's speed falls on all alike."""
    contenders = {"ours": case.ours, **case.alternatives}
    first = {name: _timed(work, device) for name, work in contenders.items()}
    for name in case.alternatives:
        case.agree(first["ours"][0], first[name][0])
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, rounds + 1):
        for name, work in contenders.items():
            while len(times[name]) < turn or sum(times[name]) < turn * budget:
                times[name].append(_timed(work, device)[1])
    return {
        name: Timing(first[name][1], statistics.median(times[name]), peak_memory(work, device))
        for name, work in contenders.items()
    }
