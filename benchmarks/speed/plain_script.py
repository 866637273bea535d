"""What a careful user would write without this library: Pillow, a timm backbone and logistic regression."""

import os
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Dataset

SIDE = 224


class Files(Dataset):
    """With ``draft``, the JPEG decoder shrinks a large photo as it reads it."""

    def __init__(self, paths: list[Path], draft: bool) -> None:
        self.paths, self.draft = paths, draft

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self.paths[index]) as image:
            if self.draft:
                image.draft("RGB", (SIDE, SIDE))
            return torch.from_numpy(np.array(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


def fit_and_predict(
    backbone: str, train: list[Path], labels: list[int], test: list[Path], device: torch.device, draft: bool = False
) -> np.ndarray:
    """The labels of the test files. Workers read ahead, and the images are normalised on the device."""
    network = timm.create_model(backbone, num_classes=0, img_size=SIDE).to(device).eval()
    mean, std = (255 * torch.tensor(network.pretrained_cfg[name], device=device) for name in ("mean", "std"))
    gpu = device.type == "cuda"

    @torch.inference_mode()
    def features(paths: list[Path]) -> np.ndarray:
        workers = min(8, os.cpu_count() or 1)
        loader = DataLoader(Files(paths, draft), 64 if gpu else 8, num_workers=workers, pin_memory=gpu)
        batches = (((batch.to(device, non_blocking=True) - mean) / std).permute(0, 3, 1, 2) for batch in loader)
        return torch.cat([network(batch) for batch in batches]).cpu().numpy()

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features(train), labels)
    return head.predict(features(test))
