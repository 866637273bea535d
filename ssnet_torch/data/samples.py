"""A small data set that needs no download: tiles of the photos that scikit-image ships."""

import atexit
import functools
import itertools
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from skimage import data
from torch import Tensor

from ssnet_torch.data.images import as_image

PHOTOS = ("astronaut", "brick", "cat", "coffee", "grass", "gravel", "immunohistochemistry", "rocket")
_ROWS, _COLUMNS = 3, 4


def sample_photo(name: str) -> Tensor:
    """A whole photo, as ``(3, H, W)`` uint8. Its name is that of a class in :func:`sample_folder`.

    Example:
        >>> sample_photo("coffee").shape
        torch.Size([3, 400, 600])
    """
    if name not in PHOTOS:
        raise ValueError(f"There is no sample photo {name!r}: choose one of {', '.join(PHOTOS)}.")
    return as_image(getattr(data, name)())


@functools.cache
def sample_folder() -> Path:
    """A temporary folder with a class for each of eight photos, cut into 12 tiles that do not overlap.

    Example:
        >>> from ssnet_torch.data import open_data
        >>> open_data(sample_folder())
        {'train': ImageSet(96 images, 8 classes)}
    """
    root = Path(tempfile.mkdtemp(prefix="ssnet-samples-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name in PHOTOS:
        (root / name).mkdir()
        tiles = (row.tensor_split(_COLUMNS, dim=2) for row in sample_photo(name).tensor_split(_ROWS, dim=1))
        for number, tile in enumerate(itertools.chain(*tiles)):
            Image.fromarray(tile.permute(1, 2, 0).numpy()).save(root / name / f"{number:02}.png", compress_level=1)
    return root
