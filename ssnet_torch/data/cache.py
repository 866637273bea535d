"""A disk cache of backbone maps, so that repeats and sweeps do not run the backbone again."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ssnet_torch.functional.features.images import Images
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.modes import evaluating

_SUFFIX = ".ssnet-maps"
_KEEP_FREE = 5e9


def default_folder() -> Path:
    """``$SSNET_CACHE``, or else ``ssnet_torch`` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SSNET_CACHE") or Path(home, "ssnet_torch"))


@contextlib.contextmanager
def cached_features(model: nn.Module, folder: str | os.PathLike[str] | bool = True) -> Iterator[None]:
    """Within this block, a recipe's backbone keeps its maps on disk whenever it runs in eval mode without gradients.

    An entry is named by the backbone's weights and the image's pixels and scale, so a changed image, weight or setting
    never meets a stale one. The cache holds ``$SSNET_CACHE_GB`` gigabytes, 20 by default.

    Args:
        model: A recipe's model, or a module with its stages; any other runs as usual. The backbone's weights must not
            change inside the block.
        folder: Where to keep the maps; True for :func:`default_folder`, and False for no cache.

    Example:
        >>> import tempfile
        >>> from ssnet_torch import create_model
        >>> model, folder = create_model("gap", "resnet18", pretrained=False, scales=[32]), Path(tempfile.mkdtemp())
        >>> images = torch.rand(2, 3, 40, 60)
        >>> with torch.no_grad(), cached_features(model, folder):
        ...     model(images).equal(model(images))  # The backbone runs once.
        True
    """
    with contextlib.ExitStack() as stack:
        for backbone in model.modules():
            if isinstance(backbone, Backbone) and folder is not False:
                stack.callback(setattr, backbone, "cache", backbone.cache)
                cache = _MapCache(default_folder() if folder is True else Path(folder), _fingerprint(backbone))
                backbone.cache = cache
                for stage in (part for part in model.modules() if backbone in part.children()):
                    stack.enter_context(stage.register_forward_pre_hook(cache.forget_images))
        yield


def _digest(text: str, *tensors: Tensor) -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _fingerprint(backbone: Backbone) -> str:
    tensors = list(backbone.state_dict().values())
    if backbone.family == "own":
        # What its forward does is known only by running it.
        probe = torch.randn(1, 3, backbone.usual_size, backbone.usual_size, generator=torch.Generator().manual_seed(0))
        with evaluating(backbone):
            tensors += backbone(probe.to(backbone.mean))
    return _digest(f"{backbone}{backbone.layers}{backbone.grid}", *tensors)


class _MapCache:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self.room = 0.0
        self.forget_images()
        with contextlib.suppress(OSError):
            self.room = self._make_room(float(os.environ.get("SSNET_CACHE_GB", 20)) * 1e9)

    def forget_images(self, *_: object) -> None:
        """Their hashes serve all the scales of one forward pass. By the next, the same tensor may hold other pixels."""
        self.images: Images | None = None

    def __call__(
        self, compute: Callable[[Images], list[Tensor]], images: Images, size: tuple[int, int]
    ) -> list[Tensor]:
        if len(images) == 0:
            return compute(images)
        device = images[0].device
        precision = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        if images is not self.images:
            self.images, self.hashes = images, [_digest("", image) for image in images]
        names = [_digest(f"{self.fingerprint}{device.type}{precision}{size}{pixels}") for pixels in self.hashes]
        paths = [self.folder / name[:2] / (name + _SUFFIX) for name in names]
        found = [self._read(path, device) for path in paths]
        missing = [index for index, maps in enumerate(found) if not maps]
        computed = compute([images[index] for index in missing]) if missing else []
        for row, index in enumerate(missing):
            found[index] = [maps[row] for maps in computed]
            self._write(paths[index], found[index])
        return [torch.stack(maps) for maps in zip(*found, strict=True)]

    def _read(self, path: Path, device: torch.device) -> list[Tensor]:
        try:
            stored = load_file(path)
        except (OSError, SafetensorError):
            return []
        with contextlib.suppress(OSError):  # It may be another user's.
            os.utime(path)
        return [stored[str(layer)].to(device) for layer in range(len(stored))]

    def _write(self, path: Path, maps: list[Tensor]) -> None:
        # A full cache keeps what it has. Evicting during a pass would drop each entry just before it is needed again.
        self.room -= sum(map_.nbytes for map_ in maps)
        if self.room >= 0:
            with contextlib.suppress(OSError), atomic_path(path, durable=False) as partial:
                # save_file would make it readable by its owner alone.
                partial.write_bytes(save({str(layer): map_.contiguous().cpu() for layer, map_ in enumerate(maps)}))

    def _make_room(self, limit: float) -> float:
        """Drop the entries used longest ago until a fifth of the limit is free, and return the bytes left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self.folder.glob(f"??/*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):  # Another run may be evicting too.
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= 0.8 * limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return min(limit - used, shutil.disk_usage(self.folder).free - _KEEP_FREE)
