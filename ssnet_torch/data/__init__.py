"""Reading images, folders and manifests; splits; the feature cache."""

from ssnet_torch.data.cache import cached_features
from ssnet_torch.data.datasets import ImageSet, collate
from ssnet_torch.data.folders import list_images
from ssnet_torch.data.images import UnreadableImage, as_image, read_image
from ssnet_torch.data.loading import image_loader
from ssnet_torch.data.manifests import read_manifest
from ssnet_torch.data.samples import sample_folder, sample_photo
from ssnet_torch.data.sources import open_data
from ssnet_torch.data.splits import hold_out, k_folds, overlap, split_per_class
from ssnet_torch.data.survey import find_unreadable
from ssnet_torch.data.tables import write_csv

__all__ = [
    "ImageSet",
    "UnreadableImage",
    "as_image",
    "cached_features",
    "collate",
    "find_unreadable",
    "hold_out",
    "image_loader",
    "k_folds",
    "list_images",
    "open_data",
    "overlap",
    "read_image",
    "read_manifest",
    "sample_folder",
    "sample_photo",
    "split_per_class",
    "write_csv",
]
