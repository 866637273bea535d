"""Whole models beside their average-pooling baselines. The two sides compute different descriptors by design."""

from collections.abc import Iterator

import timm
import torch
import torch.nn.functional as F

from benchmarks.timing import Case
from ssnet_torch import create_model, fit, replace_head


def _same_shape(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    assert ours.shape == theirs.shape and ours.isfinite().all()


def cases(device: torch.device) -> Iterator[Case]:
    gpu = device.type == "cuda"
    count = 64 if gpu else 4
    images = F.interpolate(torch.rand(count, 3, 12, 12, device=device), (300, 400), mode="bilinear")
    ours, baseline = (
        create_model(name, "resnet50", 10, pretrained=False).to(device) for name in ("ssnet", "gap_matched")
    )
    fit(ours, [images], progress=False)
    infer = torch.no_grad()(lambda model: model(images))
    yield Case(
        f"ssnet recipe, resnet50, B={count}", lambda: infer(ours), {"gap_matched": lambda: infer(baseline)}, _same_shape
    )

    stock = timm.create_model("resnet50", num_classes=10).to(device, memory_format=torch.channels_last)
    swapped = replace_head(stock, "second_order")
    x = torch.randn(2 * count, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)

    def step(model: torch.nn.Module) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
            logits = model(x)
        logits.float().logsumexp(1).mean().backward()
        return logits.detach()

    name = f"Training step, resnet50 with SecondOrderPool, B={len(x)}"
    yield Case(name, lambda: step(swapped), {"the stock model": lambda: step(stock)}, _same_shape)
