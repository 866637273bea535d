"""Fit to n images and test on a quarter as many, beside the same with a tenth of the images."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.synthetic import CLASSES, WIDTH, MadeUpDescriptors, photos, tokens
from benchmarks.timing import Case, Lazy
from ssnet_torch import create_model
from ssnet_torch.data import ImageSet
from ssnet_torch.evaluation.metrics import classification_metrics
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.model import ImageModel, Method


def _tenfold(name: str, make: Callable[[], nn.Module], images: Callable[[int], ImageSet], count: int, least: float):
    def run(train: ImageSet, test: ImageSet, models: list[nn.Module]) -> float:
        model = models.pop()
        solve(model, train, cache=False, progress=False)
        logits = outputs_for(model, test, cache=False, progress=False)
        return classification_metrics(logits, test.labels)["accuracy"]

    def agree(accuracy: float, on_a_tenth: float) -> None:
        assert accuracy >= max(least, on_a_tenth - 0.02), (accuracy, on_a_tenth)

    def work(size: int) -> Callable[[], float]:
        # A row that misses its goal is run twice more, and each run needs a model that is not fitted.
        return partial(run, images(size), images(max(CLASSES, size // 4)), [make() for _ in range(3)])

    # Whatever is imported or compiled at first use would otherwise count against the larger run alone.
    work(CLASSES)()
    tenth, note = {"a tenth of the images": work(count // 10)}, "0.091x would be eleven times the time"
    return Case(name, work(count), tenth, agree, note, rounds=0, warm_up=False, goal=1 / 11)


def _recipe(device: torch.device, name: str) -> Case:
    make = partial(create_model, "ssnet", "resnet18", CLASSES, pretrained=False, scales=[64])
    sources = photos(CLASSES, 80, 107)

    def images(count: int) -> ImageSet:
        labels = torch.arange(count) % CLASSES
        return ImageSet.from_paths(sources[labels] // 2 + photos(count, 80, 107) // 2, labels)

    return _tenfold(name, lambda: make().to(device), images, 3000, least=0.1)


def head_alone(device: torch.device, count: int) -> Lazy:
    """With descriptors that cost nothing, which leaves the solver's own growth."""

    def build(name: str) -> Case:
        method = Method({"features": MadeUpDescriptors()}, LinearHead)
        return _tenfold(name, lambda: ImageModel(method, CLASSES, {}).to(device), tokens, count, least=0.3)

    return Lazy(f"Fit and test, {count:,} made-up descriptors of {WIDTH:,} values, {CLASSES} classes", build)


def cases(device: torch.device) -> Iterator[Lazy]:
    yield Lazy(f"Fit and test, ssnet, resnet18 at 64 px, 3,000 images, {CLASSES} classes", partial(_recipe, device))
    yield head_alone(device, 6000)
