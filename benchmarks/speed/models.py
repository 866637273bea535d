"""Models on images that are in memory already, beside the simpler ones that they replace."""

from collections.abc import Callable
from functools import partial

import numpy as np
import timm
import torch
from torch import Tensor, nn

import ssnet_torch
from benchmarks.speed.photos import CLASSES, new_folder, photos
from benchmarks.timing import Case
from ssnet_torch import create_model, fit, replace_head
from ssnet_torch.models.heads.layers import LinearHead
from ssnet_torch.models.heads.solve import solve_head


def _fitted(device: torch.device, *arguments: str, **settings: object) -> nn.Module:
    """Without labels, so that no part of the descriptor is dropped."""
    model = create_model(*arguments, pretrained=False, **settings).to(device)
    return fit(model, [photos(4, 224, 224)], progress=False)


def _inference(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    return partial(torch.inference_mode()(model), images)


def _batch(device: torch.device, large: bool) -> Tensor:
    return photos((64 if device.type == "cuda" else 16) if large else 1, 224, 224).to(device)


def _finite(*results: Tensor) -> None:
    assert all(result.isfinite().all() for result in results)


def default_beside_probe(device: torch.device, large: bool) -> Case:
    images = _batch(device, large)
    ours, probe = (_inference(_fitted(device, recipe), images) for recipe in ("salient", "probe"))
    return Case(f"`salient` with all its parts, B={len(images)}", ours, {"`probe`": probe}, _finite, rounds=5)


def ssnet_beside_averages(device: torch.device, large: bool) -> Case:
    images = _batch(device, large)
    ours, gap = (
        _inference(_fitted(device, name, "resnet18", scales=[224]), images) for name in ("ssnet", "gap_matched")
    )
    return Case(f"`ssnet` on resnet18 at 224, B={len(images)}", ours, {"`gap_matched`": gap}, _finite, rounds=5)


def training_step(device: torch.device, large: bool) -> Case:
    gpu = device.type == "cuda"
    x = torch.randn(128 if gpu else 8, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)

    def step(model: nn.Module) -> Tensor:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
            logits = model(x)
        logits.float().logsumexp(1).mean().backward()
        return logits.detach()

    stock = timm.create_model("resnet50", num_classes=10).to(device, memory_format=torch.channels_last)
    work = f"Training step of resnet50 with `SecondOrderPool`, B={len(x)}{', bfloat16' * gpu}"
    ours = partial(step, replace_head(stock, "second_order"))
    return Case(work, ours, {"the stock model": partial(step, stock)}, _finite, rounds=7)


def _head(device: torch.device, count: int, classes: int) -> Case:
    """Descriptors of the default's parts, whose variances fall as a power law and whose classes overlap."""
    widths, labels = list(create_model(pretrained=False).last_stage.kept_widths.values()), torch.arange(count) % classes
    spread = torch.cat([torch.arange(1, width + 1) ** -0.5 for width in widths])
    centres, descriptors = spread * torch.randn(classes, len(spread)), torch.randn(count, len(spread))
    for rows, own in zip(descriptors.split(256), labels.split(256), strict=True):
        rows.add_(centres[own]).mul_(spread)

    def ours() -> float:
        solved = solve_head(LinearHead(len(spread), classes).to(device), descriptors, labels, parts=widths)
        return float((solved.logits.argmax(1) == solved.labels).float().mean())

    def agree(accuracy: float, _: Tensor) -> None:
        assert accuracy > 10 / classes, "the head has learnt nothing"

    images = _batch(device, True)
    others = {"the backbone on as many images": _inference(_fitted(device, "probe"), images)}
    next(iter(others.values()))()
    work = f"Solve the default's head for {count:,} images of {classes:,} classes"
    return Case(work, ours, others, agree, rounds=1, warm_up=False, repeats=count / len(images))


def head_of_many_images(device: torch.device, large: bool) -> Case:
    return _head(device, 6000 if large else 600, 100)


def head_of_many_classes(device: torch.device, large: bool) -> Case:
    return _head(device, 6000, 1000)


def exported(device: torch.device, large: bool) -> Case:
    """Both run on the CPU, whatever the device, since that is what the plain onnxruntime package has."""
    import onnxruntime

    model, path = create_model(num_classes=CLASSES, pretrained=False), new_folder() / "model.onnx"
    fit(model, [(photos(3 * CLASSES, 224, 224), torch.arange(3 * CLASSES) % CLASSES)], progress=False)
    ssnet_torch.export(model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin after a call would take the cores from torch's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    images = photos(8 if large else 1, 375, 500)
    inputs = {"images": images.permute(0, 2, 3, 1).contiguous().numpy()}
    return Case(
        f"The exported default in ONNX Runtime on the CPU, {len(images)} x 500 x 375",
        lambda: session.run(None, inputs)[0],
        {"the same model in torch": _inference(model, images)},
        lambda ours, logits: np.testing.assert_allclose(ours, logits.softmax(1), atol=0.02),
    )
