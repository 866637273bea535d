"""Labelled images for Lightning."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import image_loader
from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import check_counts, hold_out, split_per_class
from ssnet_torch.models.inference import read_for
from ssnet_torch.models.registry import plain_settings
from ssnet_torch.runtime.devices import to_device
from ssnet_torch.runtime.ranks import on_first_rank, rank_and_size
from ssnet_torch.training.augmentation import Augmentation, SeededSampler, WithSeeds, crop_and_mirror, is_random
from ssnet_torch.training.settings import run_seed

_BATCH_SIZE = 16
# The options that draw splits at random, at the values with which they draw none.
UNSPLIT = {"val_fraction": 0.0, "train_per_class": None, "val_per_class": 0, "test_per_class": None}


class ImageDataModule(pl.LightningDataModule):
    """Batches of B uint8 ``(3, H, W)`` images, as a list, and their labels. Every image is checked before long work.

    Args:
        root: A folder of class folders; a folder with ``train/``, ``val/`` and ``test/`` of those; or a CSV with the
            columns ``path``, ``labels`` and optionally ``split``. From Python, also a Dataset of ``(image, label)``,
            or a dict of those by split.
        batch_size: Images in a batch, on each device. By default 16, and more to solve the head on a GPU.
        num_workers: Loader processes for each device. By default there are none, and threads read the files.
        val_fraction: The share of the training images to hold out, if the data has no validation split.
        train_per_class: For data with no splits: train on this many images a class, and test on the rest.
        val_per_class: With ``train_per_class``, validate on this many more.
        test_per_class: With ``train_per_class``, test on at most this many.
        augment: Whether gradient steps see random crops and mirror images.
        min_crop: The smallest share of an image's area that a crop keeps.
        multilabel: Whether an image may have several classes, even if none here has.
        skip_unreadable: Whether to leave out unreadable images with a warning, instead of stopping.
        seed: Decides the splits, the order of the batches and the augmentation. By default the run's seed.
        transform: Replaces those crops and mirror images. It gets each uint8 ``(3, H, W)`` image of a gradient step,
            never a held-out one, and must not normalise it.
        mixup: MixUp's alpha, or 0 for none.
        cutmix: CutMix's alpha, or 0 for none. With both, each batch gets one of them.
        intensity_range: The values of black and white in images of more than 8 bits. By default they are found.

    Example:
        >>> from ssnet_torch.data import sample_folder
        >>> data = ImageDataModule(sample_folder(), val_fraction=0.25)
        >>> data.setup()
        >>> data.splits
        {'train': ImageSet(72 images, 8 classes), 'val': ImageSet(24 images, 8 classes)}
    """

    def __init__(
        self,
        root: str | os.PathLike | Dataset | dict[str, Any],
        batch_size: int | None = None,
        num_workers: int | None = None,
        val_fraction: float = 0.0,
        train_per_class: int | None = None,
        val_per_class: int = 0,
        test_per_class: int | None = None,
        augment: bool = True,
        min_crop: float = 0.4,
        multilabel: bool = False,
        skip_unreadable: bool = False,
        seed: int | None = None,
        transform: nn.Module | Callable | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        intensity_range: list[float] | None = None,
    ) -> None:
        super().__init__()
        if min(mixup, cutmix) < 0 or not 0 < min_crop <= 1 or (batch_size is not None and batch_size < 1):
            raise ValueError("batch_size must be 1 or more, mixup and cutmix 0 or more, and min_crop in (0, 1].")
        self.root, self.batch_size, self.num_workers, self.seed = root, batch_size, num_workers, seed
        self.val_fraction, self.train_per_class = val_fraction, train_per_class
        self.val_per_class, self.test_per_class = val_per_class, test_per_class
        self.augment, self.min_crop, self.transform = augment, min_crop, transform
        self.mixup, self.cutmix, self.intensity_range = mixup, cutmix, intensity_range
        self.multilabel, self.skip_unreadable = multilabel, skip_unreadable
        self.classes: list[str] | None = None
        self.splits: dict[str, ImageSet] = {}
        self.may_draw, self.follows_record = True, False
        self._opened: dict[str, ImageSet] = {}
        self._restored: dict[str, Any] = {}
        self._sampler: SeededSampler | None = None

    def setup(self, stage: str | None = None) -> None:
        """Open and split the data, once."""
        self._restored = {key: value for key, value in self._restored.items() if key not in ("epoch", "batches")}
        check_counts(self.train_per_class, self.val_per_class, self.test_per_class)
        options = {name: getattr(self, name) for name in ("multilabel", "skip_unreadable", "intensity_range")}

        def opened() -> dict[str, ImageSet]:
            return self._opened or open_data(self.root, training=stage in (None, "fit"), **options)

        # Opening reads every file, so one rank does it for all. A Dataset may be too large to send.
        shared = self.trainer is not None and isinstance(self.root, str | os.PathLike)
        self._opened = on_first_rank(opened) if shared else opened()
        if not self.splits:
            self._split()
        if "val" not in self.splits and self.trainer:
            if stage == "validate":
                raise ValueError("There is no validation split: set val_fraction, or add a val/ folder to the data.")
            # Lightning skips validation without this hook, and warns of an empty loader.
            self.val_dataloader = None  # type: ignore[assignment, method-assign]

    def _split(self) -> None:
        recorded = self._recorded_splits()
        splits = recorded or (self._drawn_splits() if self.may_draw else dict(self._opened))
        if varying := [name for name, images in splits.items() if name != "train" and is_random(images)]:
            raise ValueError(
                f"The Dataset changes its images at random, so the {varying[0]} images would be augmented too: "
                "take the augmentation out of it, and give that to ImageDataModule as transform."
            )
        first = next(iter(splits.values()))
        self.splits, self.classes, self.multilabel = splits, first.classes, first.multilabel
        self.follows_record = bool(recorded)

    def _drawn_splits(self) -> dict[str, ImageSet]:
        splits, seed = dict(self._opened), run_seed(self.seed)
        if self.train_per_class is not None:
            if set(splits) != {"train"}:
                raise ValueError(f"train_per_class is for data with no splits, and this has {', '.join(splits)}.")
            counts = {"val_per_class": self.val_per_class, "test_per_class": self.test_per_class}
            splits = split_per_class(splits["train"], self.train_per_class, seed=seed, **counts)  # type: ignore[arg-type]
        if self.val_fraction and "train" in splits and "val" not in splits:
            splits["train"], splits["val"] = hold_out(splits["train"], self.val_fraction, seed)
        return splits

    def _recorded_splits(self) -> dict[str, ImageSet] | None:
        """The splits that a checkpoint's run drew, if it had the same options and most of its images are here."""
        drawn = {name: digests for name, digests in self._restored.get("drawn", {}).items() if name not in self._opened}
        if not drawn or self._restored["options"] != self._split_options or "train" not in self._opened:
            return None
        images, drawn = self._opened["train"], {"train": self.trained_on} | drawn
        splits = {name: _with_digests(images, digests) for name, digests in drawn.items()}
        here = all(splits.values()) and 2 * sum(map(len, splits.values())) > sum(map(len, drawn.values()))
        return self._opened | splits if here else None

    @property
    def _split_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in UNSPLIT}

    @property
    def trained_on(self) -> Tensor | None:
        """The digests of the images that the restored checkpoint's model was fitted to, if it recorded them."""
        return self._restored.get("trained_on")

    def use_classes(self, classes: list[str], multilabel: bool) -> None:
        """Match the labels by name to a trained model's classes."""
        if classes != self.classes or multilabel > self.multilabel:
            self.splits = {name: images.with_classes(classes, multilabel) for name, images in self.splits.items()}
            self.classes, self.multilabel = classes, multilabel or self.multilabel

    def read_for(self, model: nn.Module) -> None:
        """From now on, read the images at the size that a model needs."""
        self.splits = {name: read_for(model, images) for name, images in self.splits.items()}

    def state_dict(self) -> dict[str, Any]:
        """The run's split, as digests of the images, and the epoch and batch that a resumed run starts with."""
        if "train" not in self.splits:
            return {}
        state = {
            "trained_on": self.splits["train"].digests(),
            "drawn": {name: images.digests() for name, images in self.splits.items() if name not in self._opened},
            "options": plain_settings(self._split_options),
        }
        if self._sampler and self.trainer:
            loop: Any = self.trainer.fit_loop
            epoch, ended = self._sampler.epoch, self.trainer.is_last_batch
            within = not ended and loop.epoch_progress.current.processed == epoch
            state |= {"epoch": epoch + ended, "batches": loop.epoch_loop.batch_progress.current.processed * within}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict
        if self._opened and self._recorded_splits():
            self._split()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return to_device(batch, device)

    def train_dataloader(self) -> DataLoader:
        images, transform = self.splits["train"], self.transform
        if transform is not None:
            images = dataclasses.replace(images, needed_side=None)
        elif self.augment:
            transform = functools.partial(crop_and_mirror, min_crop=self.min_crop)
            side = images.needed_side and math.ceil(images.needed_side / math.sqrt(self.min_crop))
            images = dataclasses.replace(images, needed_side=side)
        alphas = {v2.MixUp: self.mixup, v2.CutMix: self.cutmix}
        mixers = [mixer(alpha=alpha, num_classes=len(images.classes)) for mixer, alpha in alphas.items() if alpha]
        dataset, (rank, size) = WithSeeds(images), rank_and_size()
        sampler = self._sampler = SeededSampler(dataset, size, rank, seed=run_seed(self.seed))
        # Lightning starts the workers before it restores its loops, and before it tells the sampler the epoch.
        epoch = self._restored.get("epoch", 0)
        sampler.set_epoch(max(epoch, self.trainer.current_epoch if self.trainer else 0))
        batch_size = self.batch_size or _BATCH_SIZE
        sampler.done = {epoch: self._restored.get("batches", 0) * batch_size}
        # BatchNorm cannot train on a last batch of one image.
        lone = len(sampler) > 1 and len(sampler) % batch_size == 1
        options = {"sampler": sampler, "drop_last": lone, "collate_fn": Augmentation(transform, mixers)}
        return image_loader(dataset, batch_size, self.num_workers, **options)

    def val_dataloader(self) -> DataLoader:
        return image_loader(self.splits["val"], self.batch_size, self.num_workers)

    def test_dataloader(self) -> DataLoader:
        return image_loader(self.splits[self.tested_split], self.batch_size, self.num_workers)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    @property
    def tested_split(self) -> str:
        """The test split; without one, the validation split; and for data with no splits, all of it."""
        return next(name for name in ("test", "val", "train") if name in self.splits)


def _with_digests(images: ImageSet, digests: Tensor) -> ImageSet:
    """The images that have these digests. Of copies, only as many as are listed."""
    left, rows = collections.Counter(digests.tolist()), []
    for row, digest in enumerate(images.digests().tolist()):
        if left[digest]:
            left[digest] -= 1
            rows.append(row)
    return images.subset(rows)
