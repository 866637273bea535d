"""A disk cache of backbone maps, so that repeats and sweeps do not run the backbone again."""

import collections
import contextlib
import contextvars
import functools
import hashlib
import os
import shutil
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.extractor import LayerFeatures
from ssnet_torch.nn.backbones.readers import Reading
from ssnet_torch.runtime.files import atomic_path
from ssnet_torch.runtime.modes import evaluating
from ssnet_torch.runtime.ranks import rank_and_size

_SUFFIX = ".ssnet-maps"
_KEEP_FREE = 5e9

# Each thread sees the caches that it opened. An extractor is wrapped while any thread has one for it.
_OPEN: contextvars.ContextVar[dict[LayerFeatures, "_MapCache"]] = contextvars.ContextVar("caches")
_USERS: collections.Counter[LayerFeatures] = collections.Counter()
_LOCK = threading.Lock()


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
            On a GPU only a named folder is used, since the backbone is quicker there than a disk.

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
        for extractor in model.modules():
            # A GPU computes the maps sooner than a disk gives them.
            if (
                isinstance(extractor, LayerFeatures)
                and folder
                and not (folder is True and extractor.backbone.mean.is_cuda)
            ):
                place = default_folder() if folder is True else Path(folder)
                stack.enter_context(_wrapped(extractor, _MapCache(place, extractor.backbone)))
        yield


@contextlib.contextmanager
def _wrapped(extractor: LayerFeatures, cache: "_MapCache") -> Iterator[None]:
    token = _OPEN.set(_OPEN.get({}) | {extractor: cache})
    with _LOCK:
        _USERS[extractor] += 1
        extractor.run = functools.partial(_run, extractor)  # type: ignore[method-assign]
    try:
        yield
    finally:
        _OPEN.reset(token)
        with _LOCK:
            _USERS[extractor] -= 1
            if not _USERS[extractor]:
                del _USERS[extractor], extractor.run


def _run(extractor: LayerFeatures, x: Tensor) -> Reading:
    cache, run = _OPEN.get({}).get(extractor), functools.partial(type(extractor).run, extractor)
    if cache is None or extractor.backbone.training or torch.is_grad_enabled() or not len(x):
        return run(x)
    paths = cache.paths_of(x)
    entries = [cache.read(path) for path in paths]
    if missing := [index for index, entry in enumerate(entries) if not entry.keys() >= set(cache.names)]:
        maps, tokens, attention = run(x[missing])
        computed = [part.cpu() for part in (*maps, *tokens, attention) if part is not None]
        for row, index in enumerate(missing):
            entries[index] |= {name: part[row] for name, part in zip(cache.names, computed, strict=True)}
            cache.write(paths[index], entries[index])
    parts, count = (
        [torch.stack([e[name] for e in entries]).to(x.device) for name in cache.names],
        len(extractor.backbone.layers),
    )
    attention = parts.pop() if extractor.backbone.attention else None
    return Reading(parts[:count], parts[count:], attention)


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
        probe = torch.randn(
            1,
            backbone.in_channels,
            backbone.usual_size,
            backbone.usual_size,
            generator=torch.Generator().manual_seed(0),
        )
        with evaluating(backbone):
            tensors += backbone(probe.to(backbone.mean))
    return _digest(str(backbone.net), *tensors)


class _MapCache:
    """A file for each input of a network, which holds the layers that any recipe has asked for."""

    def __init__(self, folder: Path, backbone: Backbone) -> None:
        self.folder, self.fingerprint = folder, _fingerprint(backbone)
        grid = backbone.grid or ""
        self.names = [f"maps {layer} {grid}" for layer in backbone.layers]
        self.names += [f"token {layer}" for layer in backbone.layers if backbone.has_token]
        self.names += [f"attention {grid}"] * backbone.attention
        self.room = 0.0
        with contextlib.suppress(OSError):
            self.room = self._make_room(float(os.environ.get("SSNET_CACHE_GB", 20)) * 1e9) / rank_and_size()[1]

    def paths_of(self, x: Tensor) -> list[Path]:
        device = x.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        names = [_digest(f"{self.fingerprint}{device}{precision}", image) for image in x.cpu()]
        return [self.folder / name[:2] / (name + _SUFFIX) for name in names]

    def read(self, path: Path) -> dict[str, Tensor]:
        try:
            content = path.read_bytes()
        except OSError:
            return {}
        if len(content) <= 4 or content[:4] != _checksum(content[4:]):
            return {}
        with contextlib.suppress(OSError):  # It may be another user's.
            os.utime(path)
        return load(content[4:])

    def write(self, path: Path, entry: dict[str, Tensor]) -> None:
        # A full cache keeps what it has. Evicting during a pass would drop each entry just before it is needed again.
        if self.room > 0:
            content = save({name: part.contiguous() for name, part in entry.items()})
            self.room -= len(content)
            if self.room >= 0:
                with contextlib.suppress(OSError), atomic_path(path, durable=False) as partial:
                    partial.write_bytes(_checksum(content) + content)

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


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
