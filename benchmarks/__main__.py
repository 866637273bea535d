"""Time each topic beside its alternatives, and print a Markdown table."""

import argparse
import importlib
import pkgutil
import platform

import torch

from benchmarks import speed
from benchmarks.timing import measure


def main() -> None:
    topics = [module.name for module in pkgutil.iter_modules(speed.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", default=topics, help=f"any of {', '.join(topics)}; all by default")
    parser.add_argument("--only", default="", help="run just the cases whose name holds this text")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{torch.cuda.get_device_name() if args.device.type == 'cuda' else cpu}; torch {torch.__version__}\n")
    print("| Work | Ours, ms | First call, s | Peak MB | Alternative | ms | Peak MB | Speed-up |\n" + "|---" * 8 + "|")
    for topic in args.topics:
        torch.manual_seed(0)
        for case in importlib.import_module(f"benchmarks.speed.{topic}").cases(args.device):
            if args.only not in case.name:
                continue
            timings = measure(case, args.device)
            ours = timings.pop("ours")
            for name, other in timings.items():
                print(
                    f"| {case.name} | {ours.seconds * 1e3:.2f} | {ours.first_call:.1f} | {ours.peak_bytes / 1e6:.0f} "
                    f"| {name} | {other.seconds * 1e3:.2f} | {other.peak_bytes / 1e6:.0f} "
                    f"| {other.seconds / ours.seconds:.2f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
