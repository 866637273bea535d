"""Time our code beside its alternatives, in one process."""

import ctypes
import dataclasses
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch


@dataclasses.dataclass
class Case:
    """One piece of work, done by us and by each alternative.

    Attributes:
        agree: Called with our result and an alternative's, it raises unless they are the same answer.
        note: Says why, if there is no alternative or it does not compute the same thing.
        forward: Our forward pass alone, if the work has a backward pass too.
        rounds: How many turns each contender gets. With 0, the call that measures its memory is the one timed.
        budget: The least seconds of calls in a turn.
        warm_up: Whether a first call comes before those that count.
        memory: Whether the work is done in this process, so that its memory can be measured.
        goal: The speed-up that we aim for over each alternative. A row that falls short of it is profiled.
        goals: Another goal over some of the alternatives, by name.
    """

    name: str
    ours: Callable[[], Any]
    alternatives: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    agree: Callable[[Any, Any], None] = torch.testing.assert_close
    note: str = ""
    forward: Callable[[], Any] | None = None
    rounds: int = 3
    budget: float = 0.3
    warm_up: bool = True
    memory: bool = True
    goal: float = 2
    goals: dict[str, float] = dataclasses.field(default_factory=dict)


class Lazy(NamedTuple):
    """A case whose inputs are made only if it is run. ``build`` is given the name."""

    name: str
    build: Callable[[str], Case]


@dataclasses.dataclass
class Timing:
    first_call: float
    seconds: float
    peak_bytes: int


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


def _watched(work: Callable[[], Any], device: torch.device) -> tuple[Any, float, int]:
    """A call's result, seconds and peak memory."""
    outcome = []
    peak = peak_memory(lambda: outcome.extend(timed(work, device)), device)
    return *outcome, peak


def measure(case: Case, device: torch.device) -> dict[str, Timing]:
    """Median times of ``"ours"``, ``"forward"`` if the case has it, and each alternative.

    Contenders take turns, so that a drift in the machine's speed falls on all alike.
    """
    contenders = {"ours": case.ours, **({"forward": case.forward} if case.forward else {}), **case.alternatives}
    first = {name: timed(work, device)[1] for name, work in contenders.items() if case.warm_up}
    # Searching all of the compiler's objects for garbage at each call would take longer than many cases do.
    gc.collect()
    gc.freeze()
    watched = {name: _watched(work, device) for name, work in contenders.items()}
    gc.unfreeze()
    for name in case.alternatives:
        case.agree(watched["ours"][0], watched[name][0])
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, case.rounds + 1):
        for name, work in contenders.items():
            while len(times[name]) < turn or sum(times[name]) < turn * case.budget:
                times[name].append(timed(work, device)[1])
    return {
        name: Timing(first.get(name, seconds), statistics.median(times[name] or [seconds]), peak)
        for name, (_, seconds, peak) in watched.items()
    }
