"""Labelled images for Lightning."""

import os
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import v2

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.loading import image_loader
from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import check_counts, hold_out, split_per_class
from ssnet_torch.runtime.modes import seeded
from ssnet_torch.runtime.ranks import rank_and_size


class ImageDataModule(pl.LightningDataModule):
    """Batches of B uint8 ``(3, H, W)`` images, as a list, and their labels. Every image is checked before long work.

    Args:
        root: A folder of class folders; a folder with ``train/``, ``val/`` and ``test/`` of those; or a CSV with the
            columns ``path``, ``labels`` and optionally ``split``. From Python, also a Dataset of ``(image, label)``,
            or a dict of those by split.
        batch_size: Images in a batch, on each device.
        num_workers: Loader processes for each device. By default up to 8 with a GPU, and none without.
        val_fraction: The share of the training images to hold out, if the data has no validation split.
        train_per_class: For data with no splits: train on this many images a class, and test on the rest.
        val_per_class: With ``train_per_class``, validate on this many more.
        test_per_class: With ``train_per_class``, test on at most this many.
        augment: Whether gradient steps see random crops and mirror images.
        min_crop: The smallest share of an image's area that a crop keeps.
        multilabel: Whether an image may have several classes, even if none here has.
        skip_unreadable: Whether to leave out unreadable images with a warning, instead of stopping.
        seed: Decides the splits, the order of the batches and the augmentation.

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
        batch_size: int = 16,
        num_workers: int | None = None,
        val_fraction: float = 0.0,
        train_per_class: int | None = None,
        val_per_class: int = 0,
        test_per_class: int | None = None,
        augment: bool = True,
        min_crop: float = 0.4,
        multilabel: bool = False,
        skip_unreadable: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.root, self.batch_size, self.num_workers, self.seed = root, batch_size, num_workers, seed
        self.val_fraction, self.train_per_class = val_fraction, train_per_class
        self.val_per_class, self.test_per_class = val_per_class, test_per_class
        self.augment, self.min_crop = augment, min_crop
        self.multilabel, self.skip_unreadable = multilabel, skip_unreadable
        self.classes: list[str] | None = None
        self.splits: dict[str, ImageSet] = {}
        self._sampler: _SeededSampler | None = None
        self._resumed_epoch = 0

    def setup(self, stage: str | None = None) -> None:
        """Open and split the data, once."""
        self._resumed_epoch = 0
        if not self.splits:
            self._open(stage)
        if "val" not in self.splits and self.trainer:
            if stage == "validate":
                raise ValueError("There is no validation split: set val_fraction, or add a val/ folder to the data.")
            # Lightning skips validation without this hook, and warns of an empty loader.
            self.val_dataloader = None  # type: ignore[assignment, method-assign]

    def _open(self, stage: str | None) -> None:
        check_counts(self.train_per_class, self.val_per_class, self.test_per_class)
        splits = open_data(
            self.root, training=stage in (None, "fit"), multilabel=self.multilabel, skip_unreadable=self.skip_unreadable
        )
        if self.train_per_class is not None:
            if set(splits) != {"train"}:
                raise ValueError(f"train_per_class is for data with no splits, and this has {', '.join(splits)}.")
            counts = {"val_per_class": self.val_per_class, "test_per_class": self.test_per_class}
            splits = split_per_class(splits["train"], self.train_per_class, seed=self.seed, **counts)  # type: ignore[arg-type]
        if self.val_fraction and "train" in splits and "val" not in splits:
            splits["train"], splits["val"] = hold_out(splits["train"], self.val_fraction, self.seed)
        first = next(iter(splits.values()))
        self.splits, self.classes, self.multilabel = splits, first.classes, first.multilabel

    def use_classes(self, classes: list[str], multilabel: bool) -> None:
        """Match the labels by name to a trained model's classes."""
        if classes != self.classes or multilabel > self.multilabel:
            self.splits = {name: images.with_classes(classes, multilabel) for name, images in self.splits.items()}
            self.classes, self.multilabel = classes, multilabel or self.multilabel

    def state_dict(self) -> dict[str, Any]:
        """The epoch that a resumed run starts with."""
        return {"epoch": self._sampler.epoch + self.trainer.is_last_batch} if self._sampler and self.trainer else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_epoch = state_dict["epoch"]

    def train_dataloader(self) -> DataLoader:
        dataset = _Augmented(self._matched("train"), self.min_crop if self.augment else None)
        rank, size = rank_and_size()
        sampler = self._sampler = _SeededSampler(dataset, size, rank, seed=self.seed)
        # Lightning starts the workers before it tells the sampler the epoch.
        sampler.set_epoch(max(self._resumed_epoch, self.trainer.current_epoch if self.trainer else 0))
        # BatchNorm cannot train on a last batch of one image.
        lone = len(sampler) > 1 and len(sampler) % self.batch_size == 1
        return image_loader(dataset, self.batch_size, self.num_workers, sampler=sampler, drop_last=lone)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self._matched("val"))

    def test_dataloader(self) -> DataLoader:
        return self._loader(self._matched(self.tested_split))

    def predict_dataloader(self) -> DataLoader:
        return self._loader(self.splits[self.tested_split])

    @property
    def tested_split(self) -> str:
        """The test split; without one, the validation split; and for data with no splits, all of it."""
        return next(name for name in ("test", "val", "train") if name in self.splits)

    def _matched(self, split: str) -> ImageSet:
        """A split with the model's classes. No hook of the model's comes before the workers take their copies."""
        if self.trainer and hasattr(self.trainer.lightning_module, "match_labels"):
            self.trainer.lightning_module.match_labels(self)  # type: ignore[operator]
        return self.splits[split]

    def _loader(self, images: ImageSet) -> DataLoader:
        return image_loader(images, self.batch_size, self.num_workers)


class _SeededSampler(DistributedSampler):
    """Gives each index with a seed for its augmentation, so that neither workers nor resuming change it."""

    def __iter__(self) -> Any:
        size = len(self.dataset)  # type: ignore[arg-type]
        return ((index, hash((self.seed, self.epoch * size + index))) for index in super().__iter__())


class _Augmented(Dataset):
    def __init__(self, images: ImageSet, min_crop: float | None) -> None:
        self.images, self.min_crop = images, min_crop

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        with seeded(key[1]):
            image, label = self.images[key[0]]
            if self.min_crop is not None:
                shape = image.shape[2] / image.shape[1]
                box = v2.RandomResizedCrop.get_params(image, [self.min_crop, 1.0], [shape * 3 / 4, shape * 4 / 3])
                image = v2.RandomHorizontalFlip()(v2.functional.crop(image, *box)).contiguous()
        return image, label
