import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ssnet_torch import create_model, fit
from ssnet_torch.data import ImageSet, UnreadableImage, image_loader, open_data, read_image
from ssnet_torch.models.fitting.driver import solve
from ssnet_torch.models.inference import read_for
from tests.photos import BACKBONE, labelled

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 48, 3))
GREY = COLOUR[..., :1]


def png(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    body = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


def tiff(path, values, **options):
    options.setdefault("photometric", "rgb" if values.shape[2] == 3 else "minisblack")
    tifffile.imwrite(
        path, np.moveaxis(values, 2, 0) if options.get("planarconfig") == 2 else values.squeeze(), **options
    )
    return path


def at_depth(pixels, bits):
    return (pixels * (2**bits - 1) / 255).round().astype(np.uint16)


def error(image, pixels):
    return np.abs(image.permute(1, 2, 0).numpy() - pixels).max()


WRITERS = {
    "png": png,
    "tiff": tiff,
    "big-endian": lambda path, values: tiff(path, values, byteorder=">"),
    "compressed": lambda path, values: tiff(path, values, compression="zlib"),
    "signed": lambda path, values: tiff(path, values.astype(np.int32)),
    "float": lambda path, values: tiff(path, values.astype(np.float64)),
    "planes": lambda path, values: tiff(path, values, planarconfig=2 if values.shape[2] == 3 else None),
    "array": lambda _, values: values,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_set_has_one_scale_at_any_depth(tmp_path, writer, pixels):
    for bits in (8, 10, 12, 16):
        items = [WRITERS[writer](tmp_path / f"{i}.tif", at_depth(x, bits)) for i, x in enumerate((pixels // 4, pixels))]
        images = ImageSet.from_paths(items)
        (((dark, bright), _),) = image_loader(images)
        assert images.intensity_range == [0, 2**bits - 1]
        assert error(dark, pixels // 4) == error(bright, pixels) == 0


def test_grey_with_alpha_keeps_its_low_bits(tmp_path):
    path = png(tmp_path / "a.png", np.dstack([at_depth(GREY, 10), np.full_like(GREY, 65535)]))
    assert error(ImageSet.from_paths([path])[0][0], GREY) == 0


@pytest.mark.parametrize(
    ("stray", "rows"), [(1.001, 1), (700, 1), (-9999, 25), (-3.4e38, 25), (65535, 25), (np.nan, 25)]
)
def test_stray_and_missing_values_do_not_move_the_scale(tmp_path, stray, rows):
    values = (GREY / 255).astype(np.float32)
    values[:rows, : 1 if rows == 1 else None] = stray
    path = tiff(tmp_path / "a.tif", values)
    for image in read_image(path), ImageSet.from_paths([path])[0][0]:
        assert error(image[:, rows:], GREY[rows:]) == 0


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("values", [255 - GREY.astype(np.uint8), 4095 - at_depth(GREY, 12), 1 - GREY.astype("f") / 255])
def test_white_may_be_the_lowest_value(tmp_path, values, order):
    path = tiff(tmp_path / "a.tif", values, photometric="miniswhite", byteorder=order)
    assert error(ImageSet.from_paths([path])[0][0], GREY) == 0


def test_a_narrow_band_is_stretched():
    images = ImageSet.from_paths([(29_000 + 4 * GREY).astype(np.uint16)])
    assert error(images[0][0], GREY) <= 1


def test_splits_share_the_scale_and_mixed_scales_are_refused(tmp_path):
    for name in ("train/a/0", "train/a/1", "train/b/0", "train/b/1", "test/a/0"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        png(tmp_path / f"{name}.png", at_depth(GREY // 4 if "test" in name else GREY, 12))
    assert error(open_data(tmp_path)["test"][0][0], GREY // 4) == 0
    assert open_data(ImageFolder(tmp_path / "train"))["train"].intensity_range == [0, 4095]
    png(tmp_path / "train/b/1.png", at_depth(GREY, 16))
    with pytest.raises(ValueError, match=r"not on one scale.*test.a.0\.png.*train.b.1\.png"):
        open_data(tmp_path)
    assert open_data(tmp_path, intensity_range=[0, 50_000])["test"].intensity_range == [0, 50_000]
    assert ImageSet.from_paths([Image.new("L", (4, 4))]).intensity_range is None


@pytest.mark.parametrize(
    ("scale", "values", "message"),
    [
        ([0, 4095], at_depth(GREY // 4, 12), None),
        (None, at_depth(GREY // 4, 16), None),
        (None, at_depth(GREY, 12), "nearly black"),
        ([0, 4095], at_depth(GREY, 16), "the scale is 0 to 4095"),
        ([0, 4095], GREY.astype("f") / 255, "the scale is 0 to 4095"),
    ],
)
def test_a_model_s_scale_wins_over_the_set_s_unless_the_picture_would_be_lost(tmp_path, scale, values, message):
    model = torch.nn.Identity()
    model.intensity_range = scale
    images = read_for(model, ImageSet.from_paths([tiff(tmp_path / "a.tif", values)]))
    if message is None:
        assert error(images[0][0], GREY // 4) == 0
    else:
        with pytest.raises(UnreadableImage, match=rf"a\.tif: .*{message}"):
            images[0]


def test_a_given_scale_outranks_the_model_s_and_admits_dark_frames():
    frames = [at_depth(GREY, 12), (GREY // 16).astype(np.uint16)] * 2
    images = open_data(ImageSet.from_paths(frames, list("aabb")), intensity_range=[0, 4095])["train"]
    model = torch.nn.Identity()
    model.intensity_range = [0, 65535]
    images = read_for(model, images)
    assert error(images[0][0], GREY) == 0
    assert images[1][0].max() == 1


def test_a_model_keeps_the_scale_that_it_was_last_trained_on():
    def deep(bits):
        images, labels = labelled(2)
        return ImageSet.from_paths([at_depth(x.permute(1, 2, 0).long().numpy(), bits) for x in images], labels)

    model = fit(create_model("gap", BACKBONE, 3, pretrained=False, scales=[32]), [labelled(2)])
    solve(model, deep(14), keep_trained_head=True)
    assert model.intensity_range == [0, 16383]
    assert fit(model, image_loader(deep(12))).intensity_range == [0, 4095]
