"""Time whole jobs and kernels beside their alternatives, and print one Markdown table."""

import argparse
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.speed import dense_sift, fisher, gmp, intersection, jobs, models, search, second_order, slic
from benchmarks.timing import Case, measure

Builder = Callable[[torch.device, bool], Case]
# The most important come first. Each builds its case for a device, on a large input or a small one.
WORK: dict[str, Builder] = {
    "fit": jobs.fit_and_predict,
    "camera": jobs.camera_photos,
    "start": jobs.first_prediction,
    "salient": models.default_beside_probe,
    "ssnet": models.ssnet_beside_averages,
    "train": models.training_step,
    "head": models.head_of_many_images,
    "classes": models.head_of_many_classes,
    "onnx": models.exported,
    "search": search.case,
    "sqrt": second_order.square_root,
    "log": second_order.logarithm,
    "max": second_order.maximum,
    "gmp": gmp.case,
    "slic": slic.case,
    "sift": dense_sift.case,
    "fisher": fisher.case,
    "intersection": intersection.case,
}
ONE_SIZE = {"start", "train", "classes"}
ROWS = [*WORK, *(f"{name}-small" for name in WORK if name not in ONE_SIZE)]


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


def line(row: str, case: Case, seconds: dict[str, float]) -> str:
    """A row of the table. The fastest alternative comes first."""
    ranked = sorted(case.alternatives, key=seconds.__getitem__)
    ratios = "; ".join(f"{figure(seconds[name] / seconds['ours'])}x {name}" for name in ranked)
    return f"| `{row}` | {case.work} | {figure(1e3 * seconds['ours'])} | {ratios} |"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--minutes", type=float, help="start no row after this long (default: 7.5 on a GPU, else none)")
    args = parser.parse_args(words)
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}: choose from {', '.join(ROWS)}")
    deadline = time.monotonic() + 60 * (args.minutes or (7.5 if args.device.type == "cuda" else float("inf")))

    print(f"{machine(args.device)}\n\n| Row | Work | Ours, ms | Our speed over the alternatives' |\n|---|---|---|---|")
    for done, row in enumerate(args.rows):
        if time.monotonic() > deadline:
            print(f"\nOut of time. For the rest, run: python -m benchmarks {' '.join(args.rows[done:])}")
            break
        torch.manual_seed(0)
        # After eight compilations of one function, Dynamo would run it eagerly.
        torch.compiler.reset()
        case = WORK[row.removesuffix("-small")](args.device, not row.endswith("-small"))
        print(line(row, case, measure(case, args.device)), flush=True)


if __name__ == "__main__":
    main()
