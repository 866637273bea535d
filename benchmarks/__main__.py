"""Time each topic beside its alternatives, and print a Markdown table for each."""

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import platform
import re
import time
from pathlib import Path

import torch

from benchmarks import limits, speed
from benchmarks.timing import Case, Lazy, Timing, measure

COLUMNS = ["Work", "Ours, ms", "First call, s", "Peak MB", "Fastest alternative", "Its peak MB", "Speed-up", "Others"]
SHORTFALL_COLUMNS = ["Work", "Against", "Speed-up", "Goal", "Bound", "Operators", "Profile"]


def machine(device: torch.device) -> str:
    """The hardware, and the versions of what runs on it."""
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1] or [platform.machine()]
    cpu = f"{model[0]} ({torch.backends.cpu.get_cpu_capability()})"
    hardware = f"{cpu}, {torch.get_num_threads()} threads on {os.cpu_count()} cores"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}; {hardware}"
    packages = ["torch", "triton" if device.type == "cuda" else "numba", "timm", "scikit-learn", "pillow"]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def figure(value: float) -> str:
    """Two or three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 2 else f"{value:.{2 + (value < 0.1)}f}"


def row(case: Case, timings: dict[str, Timing]) -> list[str]:
    """The cells of a case's line, in the order of ``COLUMNS``."""
    ours = timings["ours"]
    forward = f" (forward {figure(1e3 * timings['forward'].seconds)})" if case.forward else ""
    ranked = sorted(case.alternatives, key=lambda name: timings[name].seconds)
    ratio = {name: f"{figure(timings[name].seconds / ours.seconds)}x" for name in ranked}
    peak = {name: f"{timing.peak_bytes / 1e6:,.0f}" if case.memory else "" for name, timing in timings.items()}
    fastest = [ranked[0], peak[ranked[0]], f"**{ratio[ranked[0]]}**"] if ranked else ["none", "", ""]
    others = "; ".join(filter(None, [*(f"{ratio[name]} {name}" for name in ranked[1:]), case.note]))
    return [case.name, figure(1e3 * ours.seconds) + forward, f"{ours.first_call:.1f}", peak["ours"], *fastest, others]


def shortfall(case: Case, timings: dict[str, Timing], device: torch.device) -> list[str] | None:
    """If a goal is missed, the cells of ``SHORTFALL_COLUMNS`` for the one that is furthest off."""
    ours, goals = timings["ours"].seconds, {name: case.goals.get(name, case.goal) for name in case.alternatives}
    against = max(goals, key=lambda name: goals[name] / timings[name].seconds, default=None)
    if against is None or timings[against].seconds >= goals[against] * ours:
        return None
    shares, (least, operators) = limits.profile(case.ours, ours, device), limits.least_time(case.ours, device)
    theirs, ranked = timings[against].seconds, sorted(shares, key=shares.__getitem__, reverse=True)
    ratios = theirs / ours, goals[against], theirs / (least + shares["LAPACK"] * ours)
    profile = ", ".join(f"{kind} {shares[kind]:.0%}" for kind in ranked if shares[kind] >= 0.05)
    return [case.name, against, *(f"{figure(ratio)}x" for ratio in ratios), f"{operators:,}", profile]


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(columns: list[str]) -> str:
    return f"{line(columns)}\n{'|---' * len(columns)}|"


def main() -> None:
    topics = [module.name for module in pkgutil.iter_modules(speed.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", default=topics, help=f"any of {', '.join(topics)}; all by default")
    parser.add_argument("--only", default="", help="run just the cases whose name holds this text")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if unknown := set(args.topics) - set(topics):
        parser.error(f"there is no topic {min(unknown)}: choose from {', '.join(topics)}")

    print(machine(args.device))
    rate, gigabyte = limits.multiply_rate(torch.float32, args.device), limits.reading_time(10**9, args.device)
    print(
        f"At best {rate / 1e9:,.0f} billion float32 multiply-adds a second, and {1 / gigabyte:,.0f} GB/s from memory."
    )
    for topic in args.topics:
        start, shortfalls = time.perf_counter(), []
        print(f"\n### {topic}\n\n{heading(COLUMNS)}", flush=True)
        torch.manual_seed(0)
        for case in importlib.import_module(f"benchmarks.speed.{topic}").cases(args.device):
            if args.only not in case.name:
                continue
            if isinstance(case, Lazy):
                torch.manual_seed(0)
                case = case.build(case.name)
            timings = measure(case, args.device)
            print(line(row(case, timings)), flush=True)
            if cells := shortfall(case, timings, args.device):
                shortfalls.append(line(cells))
        if shortfalls:
            print("\nShort of the goal:\n", heading(SHORTFALL_COLUMNS), *shortfalls, sep="\n")
        print(f"\nThis topic took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
