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

_TURN = 0.3


@dataclasses.dataclass
class Case:
    """One piece of work, done by us and by each alternative.

    Attributes:
        agree: Called with our result and an alternative's, it raises unless both are right.
        rounds: How many turns each contender gets.
        warm_up: Whether a first call comes before those that count.
        repeats: How many calls of an alternative make up the work, if timing them all would take too long.
    """

    work: str
    ours: Callable[[], Any]
    alternatives: dict[str, Callable[[], Any]]
    agree: Callable[[Any, Any], None] = torch.testing.assert_close
    rounds: int = 3
    warm_up: bool = True
    repeats: float = 1


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """A call's result and seconds."""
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


def measure(case: Case, device: torch.device) -> dict[str, float]:
    """Median seconds of ``"ours"`` and of each alternative. They take turns, so that a drift falls on all alike."""
    contenders = {"ours": case.ours, **case.alternatives}
    first = {name: timed(work, device) for name, work in contenders.items()}
    for name in case.alternatives:
        case.agree(first["ours"][0], first[name][0])
    times = {name: [] if case.warm_up else [seconds] for name, (_, seconds) in first.items()}
    del first
    for turn in range(1, case.rounds + 1):
        for name, work in contenders.items():
            while len(times[name]) < turn or sum(times[name]) < turn * _TURN:
                times[name].append(timed(work, device)[1])
    return {name: statistics.median(found) * (1 if name == "ours" else case.repeats) for name, found in times.items()}
