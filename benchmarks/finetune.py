"""Fine-tune resnet18 at 224 px with each config, and report it beside its frozen start and the cost of a step."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.timing import peak_memory
from ssnet_torch import load
from ssnet_torch.cli import main as ssnet
from ssnet_torch.runtime.devices import default_device

CONFIGS = {
    "finetune_gap": [],
    "finetune": [],
    "finetune_ssnet": ["--model.settings.scales=[224]"],
    "finetune_second_order": [],
    "finetune_prototypes": [],
}
PROTOCOL = ["--data.train_per_class=40", "--data.val_per_class=20", "--model.backbone=resnet18"]


def step_cost(checkpoint: Path, batch_size: int = 16) -> tuple[float, int]:
    """The least seconds (of processor time, on the CPU) and the peak bytes of one forward and backward pass."""
    device = torch.device(default_device())
    model = load(checkpoint).to(device)
    model.backbone.to(memory_format=torch.channels_last)
    images = F.interpolate(torch.rand(batch_size, 3, 14, 14, device=device), 224, mode="bilinear")
    clock = time.process_time if device.type == "cpu" else time.perf_counter

    def step() -> float:
        start = clock()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(images).logsumexp(1).mean()
        loss.backward()
        torch.get_device_module(device).synchronize()
        return clock() - start

    return min(step() for _ in range(5)), peak_memory(step, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed on to ssnet fit.")
    parser.add_argument("data", help="flowers17, or any folder with over 60 images a class")
    parser.add_argument("--configs", nargs="+", default=list(CONFIGS), choices=list(CONFIGS))
    args, extra = parser.parse_known_args()

    rows = ["| Config | Frozen: val | test | Fine-tuned: val | test | Step, ms | Peak MB |", "|---" * 7 + "|"]
    for name in args.configs:
        config = Path(__file__).parents[1] / "lightning_configs" / f"{name}.yaml"
        options = ["--config", config, "--data.root", args.data, *PROTOCOL, *CONFIGS[name], *extra]
        cells = [name]
        with tempfile.TemporaryDirectory() as folder:
            for finetune in (False, True):
                out = Path(folder, str(finetune))
                if ssnet(["fit", *options, f"--model.finetune={finetune}", "--out", out]):
                    raise SystemExit(1)
                scores = json.loads((out / "metrics.json").read_text())
                cells += [f"{100 * scores[f'{split}_accuracy']:.1f}" for split in ("val", "test")]
            seconds, size = step_cost(out / "best.ckpt")
        rows.append(f"| {' | '.join(cells)} | {1e3 * seconds:.0f} | {size / 1e6:.0f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
