"""Every recipe, on resnet18 unless its row says otherwise, beside the baseline that it replaces."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import timm
import torch
from torch import Tensor, nn

from benchmarks.synthetic import photos
from benchmarks.timing import Case, Lazy
from ssnet_torch import create_model, fit, list_recipes, replace_head

BASELINES = {
    "ssnet": "gap_matched",
    "ssnet_paper": "gap",
    "dspmk": "gap",
    "drop_in": "gap",
    "ssnet_sift": "fisher_sift",
    "ssnet_sift_paper": "fisher_sift",
    "scc": "fisher_sift",
    "roi_bow": "bow",
}
WITHOUT_GRADIENTS = {"bow", "roi_bow"}


def _finite(ours: Tensor, theirs: Tensor) -> None:
    assert len(ours) == len(theirs) and ours.isfinite().all() and theirs.isfinite().all()


def _step(model: nn.Module, inputs: Tensor | list[Tensor], half: bool = False) -> Tensor:
    model.zero_grad()
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=half):
        outputs = model(inputs)
    outputs.float().logsumexp(1).mean().backward()
    return outputs.detach()


@torch.no_grad()
def _infer(model: nn.Module, images: list[Tensor]) -> Tensor:
    return model(images)


def _training_step(device: torch.device, count: int, name: str) -> Case:
    stock = timm.create_model("resnet50", num_classes=10).to(device, memory_format=torch.channels_last)
    x = torch.randn(count, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
    ours, theirs = (partial(_step, model, x, x.is_cuda) for model in (replace_head(stock, "second_order"), stock))
    return Case(name, ours, {"the stock model": theirs}, _finite, "what it replaces", rounds=9, goal=0.9)


def cases(device: torch.device) -> Iterator[Lazy]:
    gpu = device.type == "cuda"

    @cache
    def fitted(recipe: str, backbone: str) -> nn.Module:
        model = create_model(recipe, backbone, pretrained=False).to(device)
        return fit(model, [photos(4, 240, 320)], progress=False)

    def beside_baseline(recipe: str, backbone: str, run: Callable, sizes: list, name: str, **timing: float) -> Case:
        images = [photos(1, *size)[0].to(device) for size in sizes]
        others = [BASELINES[recipe]] if recipe in BASELINES else []
        ours, *theirs = (partial(run, fitted(each, backbone), images) for each in (recipe, *others))
        note = "what it replaces" if others else "a baseline"
        return Case(name, ours, dict(zip(others, theirs, strict=True)), _finite, note, **timing)

    count = 64 if gpu else 4
    build = partial(
        beside_baseline, "ssnet", "resnet50", _infer, [(300, 400)] * count, rounds=9, goal=0.8 if gpu else 0.9
    )
    yield Lazy(f"ssnet, resnet50, {count} images of 400 x 300", build)
    name = f"Training step, resnet50 with SecondOrderPool, B={2 * count}{', bfloat16' * gpu}"
    yield Lazy(name, partial(_training_step, device, 2 * count))

    mixed = [(375, 500), (500, 333), (301, 417), (375, 500)]
    runs = {
        "1 image of 131 x 97": (_infer, [(97, 131)]),
        f"{2 * count} images of mixed sizes": (_infer, mixed * (count // 2)),
        f"forward and backward, {count // 2} images": (_step, (mixed * count)[: count // 2]),
    }
    for recipe in list_recipes():
        for label, (run, sizes) in runs.items():
            if run is _infer or recipe not in WITHOUT_GRADIENTS:
                build = partial(beside_baseline, recipe, "resnet18", run, sizes, rounds=2, budget=0.05, goal=0)
                yield Lazy(f"{recipe}, {label}", build)
