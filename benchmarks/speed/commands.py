"""Every command, on JPEG files and with an empty feature cache.

Commands are called in this process, so their times hold reading the checkpoint and writing the results, but not
starting Python and importing the libraries. The rows named "in a new process" show what that adds.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.synthetic import photos
from benchmarks.timing import Case, Lazy
from ssnet_torch import create_model, fit, load, save
from ssnet_torch.cli import main
from ssnet_torch.data import list_images, read_image

MODEL = "--backbone resnet18 --no-pretrained --set scales=[96]"
FIT = "--model.backbone resnet18 --model.pretrained false --model.settings.scales [96]"
LINES = {
    "fit": "--data.root {data} --model.recipe {recipe} --out {new} --trainer.accelerator {device} " + FIT,
    "test": "--data.root {data} --ckpt_path {checkpoint} --trainer.accelerator {device}",
    "predict": "{checkpoint} {data} --out {new}.csv --accelerator {device}",
    "extract": "{checkpoint} {data} --out {new}.npz --accelerator {device}",
    "evaluate": "{data} --recipes {recipe} --folds 2 --device {device} " + MODEL,
    "choose": "{data} --recipe {recipe} --try alpha=[0.5,1.0] --device {device} " + MODEL,
    "index": "{data} --checkpoint {checkpoint} --out {new} --device {device}",
    "search": "{index} {data} --device {device}",
    "explain": "{checkpoint} {data}/0/0.jpg --out {new}.png",
    "demo": "--out {new} " + MODEL,
}
# These two take no set of images, and need the superpixels that gap lacks.
ALONE = {"explain", "demo"}


class _Workspace:
    """A folder of inputs, each made when it is first needed."""

    def __init__(self, folder: str, device: torch.device) -> None:
        self.folder, self.device = Path(folder), device
        self.data, self.checkpoint, self.index = cache(self._data), cache(self._checkpoint), cache(self._index)

    def new(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), "out")

    def _data(self, count: int, width: int, height: int) -> Path:
        root = self.new()
        for index in range(count):
            path = root / str(index % 2) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos(1, height, width)[0].permute(1, 2, 0).numpy()).save(path, quality=90)
        return root

    def _checkpoint(self, recipe: str, scales: tuple[int, ...] | None = (96,)) -> Path:
        model, path = create_model(recipe, "resnet18", 2, False, scales=scales), self.new().with_suffix(".ckpt")
        save(fit(model, [(photos(6, 96, 96), torch.arange(6) % 2)], progress=False), path)
        return path

    def _index(self, recipe: str, size: tuple[int, int, int]) -> Path:
        return self.run("index", self.values("index", recipe, size))

    def values(self, command: str, recipe: str, size: tuple[int, int, int]) -> dict[str, object]:
        """What fills in a command's line."""
        index = self.index(recipe, size) if command == "search" else None
        return {"recipe": recipe, "data": self.data(*size), "checkpoint": self.checkpoint(recipe), "index": index}

    def run(self, command: str, values: dict[str, object], process: bool = False) -> Path:
        """Run a command, and return the stem of what it wrote."""
        new = self.new()
        words = [word.format(new=new, device=self.device.type, **values) for word in LINES[command].split()]
        with mock.patch.dict(os.environ, SSNET_CACHE=f"{new}-cache"):
            (_in_a_new_process if process else _quietly)(command, *words)
        return new


def _quietly(*words: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        status = main(words)
    assert status == 0, output.getvalue()


def _in_a_new_process(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "ssnet_torch", *words], check=True, stdout=subprocess.DEVNULL)


def _beside_gap(space: _Workspace, command: str, size: tuple[int, int, int], name: str) -> Case:
    recipes = ["ssnet"] if command in ALONE else ["ssnet", "gap"]
    ours, *gap = (partial(space.run, command, space.values(command, recipe, size)) for recipe in recipes)
    others, note = ({"with gap": gap[0]}, "what it replaces") if gap else ({}, "nothing like it")
    # That both end with status 0 is all that they have in common.
    return Case(name, ours, others, lambda *_: None, note, rounds=0, goal=0)


def _extract(space: _Workspace, recipe: str, size: tuple[int, int, int], name: str) -> Case:
    values = {"data": space.data(*size), "checkpoint": space.checkpoint(recipe, None)}
    model = load(values["checkpoint"]).to(space.device)
    images = [read_image(path).to(space.device) for path in list_images([values["data"]])]

    @torch.no_grad()
    def in_memory() -> torch.Tensor:
        return torch.cat([model.describe(images[start : start + 16]) for start in range(0, len(images), 16)])

    def agree(stem: Path, theirs: torch.Tensor) -> None:
        np.testing.assert_allclose(np.load(f"{stem}.npz")["descriptors"], theirs.cpu(), atol=1e-4)

    ours, note = partial(space.run, "extract", values), "ours also loads the model, but starts no process"
    return Case(
        name, ours, {"on tensors in memory": in_memory}, agree, note, rounds=3, goal=0.9 if images[0].is_cpu else 0.7
    )


def cases(device: torch.device) -> Iterator[Lazy]:
    many = 32 if device.type == "cuda" else 1
    small, large = (10, 131, 97), (48 * many, 500, 375)
    with tempfile.TemporaryDirectory() as folder:
        space = _Workspace(folder, device)
        for recipe, count in ("ssnet", 32), ("ssnet", 160), ("gap", 96), ("gap", 480):
            count *= many
            name = f"ssnet extract, {recipe}, resnet18, {count:,} JPEGs of 500 x 375"
            yield Lazy(name, partial(_extract, space, recipe, (count, 500, 375)))
        for command in LINES:
            for size in [large] if command in ALONE else [small, large]:
                files = "" if command in ALONE else ", {:,} JPEGs of {} x {}".format(*size)
                yield Lazy(f"ssnet {command}, resnet18 at 96 px{files}", partial(_beside_gap, space, command, size))

        fresh = partial(Case, note="start-up", rounds=0, warm_up=False, memory=False)
        for words in ["--help"], ["extract", "--help"], ["fit", "--help"]:
            name = f"ssnet {' '.join(words)}, in a new process"
            yield Lazy(name, partial(fresh, ours=partial(_in_a_new_process, *words)))

        def extract(run: Callable, name: str) -> Case:
            return fresh(name, partial(run, "extract", space.values("extract", "ssnet", small), True))

        name = "ssnet extract, resnet18 at 96 px, {} JPEGs of {} x {}, in a new process".format(*small)
        yield Lazy(name, partial(extract, space.run))
        uncompiled = mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(space.new()))(space.run)
        yield Lazy(f"{name} that compiles its kernels", partial(extract, uncompiled))
