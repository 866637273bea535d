"""Whole jobs, from files to labels, with the default recipe and random weights."""

import subprocess
import sys
from functools import partial

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from benchmarks.speed import plain_script
from benchmarks.speed.photos import CLASSES, jpegs, new_folder
from benchmarks.timing import Case
from ssnet_torch import save
from ssnet_torch.estimators import ImageClassifier
from ssnet_torch.models.recipes.salient_parts import BACKBONE


def _classifier(device: torch.device) -> ImageClassifier:
    return ImageClassifier(pretrained=False, device=str(device), cache=False)


def _job(device: torch.device, count: int, height: int, width: int, drafts: dict[str, bool]) -> Case:
    """Two thirds of the files are fitted to, and the rest labelled. Building the network is part of the job."""
    (paths, labels), split = jpegs(count, height, width), 2 * count // 3

    def ours(split: int = split, stop: int = count) -> np.ndarray:
        return _classifier(device).fit(paths[:split], labels[:split]).predict(paths[split:stop])

    def plain(draft: bool, split: int = split, stop: int = count) -> np.ndarray:
        return plain_script.fit_and_predict(BACKBONE, paths[:split], labels[:split], paths[split:stop], device, draft)

    def agree(*found: np.ndarray) -> None:
        assert all(np.mean(part == labels[split:]) > 1 / CLASSES for part in found), "no better than chance"

    # A few files are enough to import and start up what each needs.
    ours(2 * CLASSES, 2 * CLASSES + 1)
    plain(True, 2 * CLASSES, 2 * CLASSES + 1)
    work = f"Fit to {split:,} JPEGs of {width} x {height}, and label {count - split:,}"
    others = {name: partial(plain, draft) for name, draft in drafts.items()}
    return Case(work, ours, others, agree, rounds=1, warm_up=False)


def fit_and_predict(device: torch.device, large: bool) -> Case:
    count = (3000 if device.type == "cuda" else 240) if large else 30
    return _job(device, count, 375, 500, {"a plain script": False})


def camera_photos(device: torch.device, large: bool) -> Case:
    count = (300 if device.type == "cuda" else 60) if large else 18
    return _job(device, count, 3000, 4000, {"a plain script": False, "the same with Pillow's `draft`": True})


def first_prediction(device: torch.device, large: bool) -> Case:
    """The alternative only gets as far as having the backbone ready."""
    (paths, labels), folder = jpegs(3 * CLASSES, 375, 500), new_folder()
    save(_classifier(device).fit(paths, labels).model_, folder / "model.ckpt")
    save_file(timm.create_model(BACKBONE).state_dict(), folder / "backbone.safetensors")
    predict = ["predict", "model.ckpt", str(paths[0]), "--accelerator", device.type, "--out"]
    load = f"import timm; timm.create_model({BACKBONE!r}, checkpoint_path='backbone.safetensors').to('{device}')"

    def python(*words: str) -> None:
        subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)

    def ours() -> None:
        python("-m", "ssnet_torch", *predict, str(new_folder() / "labels.csv"))

    others = {"importing timm and loading the backbone": partial(python, "-c", load)}
    return Case("`ssnet predict` of one image, in a new process", ours, others, rounds=2)
