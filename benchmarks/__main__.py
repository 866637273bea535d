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

from benchmarks import speed
from benchmarks.timing import Case, Lazy, Timing, measure

COLUMNS = ["Work", "Ours, ms", "First call, s", "Peak MB", "Fastest alternative", "Its peak MB", "Speed-up", "Others"]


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
    for topic in args.topics:
        start = time.perf_counter()
        print(f"\n### {topic}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
        torch.manual_seed(0)
        for case in importlib.import_module(f"benchmarks.speed.{topic}").cases(args.device):
            if args.only not in case.name:
                continue
            if isinstance(case, Lazy):
                torch.manual_seed(0)
                case = case.build(case.name)
            print(f"| {' | '.join(row(case, measure(case, args.device)))} |", flush=True)
        print(f"\nThis topic took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
