import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from ssnet_torch.data import UnreadableImage, as_image, find_unreadable, list_images, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(2, 0, 1)
RAMP = np.arange(256).reshape(16, 16)


def saved(image, path, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation, suffix):
    # How the EXIF standard says each orientation stores an upright picture.
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [PIXELS.swapaxes(0, 1), np.rot90(PIXELS), PIXELS[::-1, ::-1].swapaxes(0, 1), np.rot90(PIXELS, -1)]
    exif = Image.Exif()
    exif[274] = orientation
    path = saved(Image.fromarray(stored[orientation - 1]), tmp_path / f"a.{suffix}", exif=exif)
    assert torch.equal(read_image(path), EXPECTED)
    with Image.open(path) as image:
        assert torch.equal(as_image(image), EXPECTED)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP * 257).astype(">u2")),
        ("a.pgm", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP / 255).astype(np.float32)),
        ("a.tif", (RAMP * 1000).astype(np.int32)),
        ("a.bmp", RAMP.astype(np.uint8)),
    ],
)
def test_grey_of_any_depth(tmp_path, name, values):
    assert (read_image(saved(Image.fromarray(values), tmp_path / name)).numpy() == RAMP).all()


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("LAB", "a.tif"), ("P", "a.gif")])
def test_colour_modes(tmp_path, mode, name):
    path = saved(Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode), tmp_path / name)
    assert (read_image(path)[:, 4, 4] - torch.tensor([204, 51, 102])).abs().max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_is_visible(tmp_path, mode, ink):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (2, 2, 6, 6))
    result = read_image(saved(image.convert(mode), tmp_path / "a.png"))
    assert (result[:, 4, 4] == ink).all() and (result[:, 0, 0] == 255 - ink).all()


@pytest.mark.parametrize(
    ("size", "name", "shape"),
    [((8000, 6000), "a.jpg", (1536, 2048)), ((1, 1), "a.jpg", (1, 1)), ((10_000, 2), "a.png", (1, 2048))],
)
def test_extreme_sizes(tmp_path, size, name, shape):
    result = read_image(saved(Image.new("L", size, 128), tmp_path / name))
    assert result.shape == (3, *shape) and (result == 128).all()


def test_unreadable_files_are_named_with_the_cause(tmp_path):
    good = [saved(Image.fromarray(PIXELS), tmp_path / f"good.{suffix}") for suffix in ("jpg", "png")]
    jpeg, png = (path.read_bytes() for path in good)
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    files = {
        "half.jpg": (jpeg[: len(jpeg) // 2], "truncated"),
        "half.png": (png[: len(png) // 2], "truncated"),
        "empty.jpg": (b"", "empty"),
        "page.jpg": (b"<html>Not found</html>", "not in an image format"),
        "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not in an image format"),
        "huge.png": (png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], "178,956,970 pixels"),
        "missing.jpg": (None, "No such file"),
    }
    for name, (data, cause) in files.items():
        if data is not None:
            (tmp_path / name).write_bytes(data)
        with pytest.raises(UnreadableImage, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)
    found = find_unreadable(good + [tmp_path / name for name in files])
    assert [path.name for path in found] == list(files)
    assert all(files[path.name][1] in cause for path, cause in found.items())


@pytest.mark.parametrize(
    "image",
    [
        PIXELS,
        PIXELS[..., ::-1].copy()[..., ::-1],
        PIXELS.astype(np.int64),
        PIXELS / 255,
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full((48, 64), 255, np.uint8)]),
        np.dstack([PIXELS / 255, np.ones((48, 64))]),
        Image.fromarray(PIXELS),
        EXPECTED,
        EXPECTED / 255,
        torch.from_numpy(PIXELS),
    ],
)
def test_images_in_memory(image):
    result = as_image(image)
    torch.testing.assert_close(result / 255 if result.dtype == torch.uint8 else result, EXPECTED / 255)


@pytest.mark.parametrize("grey", [PIXELS[..., 0], PIXELS[..., :1], EXPECTED[0], EXPECTED[:1]])
def test_grey_in_memory(grey):
    assert torch.equal(as_image(grey), EXPECTED[:1].expand(3, -1, -1))


@pytest.mark.parametrize("image", [None, np.zeros((9, 9, 9)), torch.zeros(1, 3, 9, 9), np.zeros((0, 9)), RAMP * 2])
def test_what_is_not_an_image_is_refused(image):
    with pytest.raises(ValueError, match=r"Expected|0 to 255"):
        as_image(image)


def test_real_formats(real_data):
    folder = real_data / "formats"
    assert find_unreadable(list_images(folder)) == {}
    pairs = [("exif/Landscape_1.jpg", f"exif/Landscape_{i}.jpg") for i in range(2, 9)]
    pairs += [("pillow/hopper.png", f"pillow/hopper{end}") for end in (".Lab.tif", ".bmp", "_orientation_6.webp")]
    pairs += [("pillow/pil_sample_rgb.jpg", "pillow/pil_sample_cmyk.jpg")]
    for a, b in pairs:
        assert (read_image(folder / a, 128).float() - read_image(folder / b, 128)).abs().mean() < 10, b


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0", b"Exif\0\0MM\0*\xff\xff\xff\xff"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_leaves_the_picture(tmp_path, suffix, exif):
    clean = read_image(saved(Image.fromarray(PIXELS), tmp_path / f"a.{suffix}"))
    path = saved(Image.fromarray(PIXELS), tmp_path / f"b.{suffix}", exif=exif)
    assert torch.equal(read_image(path), clean) and find_unreadable([path]) == {}


def test_a_png_with_a_large_profile_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    path = saved(Image.fromarray(PIXELS[::-1, ::-1]), tmp_path / "a.png", icc_profile=bytes(1_500_000), exif=exif)
    assert torch.equal(read_image(path), EXPECTED)


@pytest.mark.parametrize("extra", ["unassalpha", "unspecified"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("band", [PIXELS[..., 0].T.reshape(48, 64), np.zeros((48, 64), np.uint8)])
def test_a_fourth_band_that_is_not_alpha_leaves_the_colours(tmp_path, extra, scale, band):
    values = np.dstack([PIXELS, band]) * scale
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[extra])
    assert torch.equal(read_image(tmp_path / "a.tif"), EXPECTED) and torch.equal(as_image(values), EXPECTED)


def test_a_tiff_s_true_alpha_counts_and_unnamed_bands_are_refused(tmp_path):
    image = Image.new("RGBA", (8, 8))
    image.paste((0, 0, 0, 255), (2, 2, 6, 6))
    assert read_image(saved(image, tmp_path / "a.tif"))[0, [0, 4], [0, 4]].tolist() == [255, 0]
    tifffile.imwrite(tmp_path / "c.tif", np.full((8, 8, 4), (0, 0, 0, 100), np.uint8), extrasamples=["assocalpha"])
    assert (read_image(tmp_path / "c.tif") == 155).all()
    tifffile.imwrite(tmp_path / "b.tif", np.ones((5, 8, 8), np.uint16), photometric="minisblack", planarconfig=2)
    with pytest.raises(UnreadableImage, match="5 bands"):
        read_image(tmp_path / "b.tif")


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_quick_check_of_a_jpeg_agrees_with_decoding_it(tmp_path, progressive):
    clean = saved(Image.fromarray(PIXELS), tmp_path / "a.jpg", progressive=progressive).read_bytes()
    rng, paths, refused = np.random.default_rng(0), [], []
    for start in range(2, len(clean), 23):
        paths.append(tmp_path / f"{start}.jpg")
        paths[-1].write_bytes(clean[:start] + b"\xff"[: start % 2] + rng.bytes(2) + clean[start + 2 + start % 2 :])
        try:
            read_image(paths[-1])
        except UnreadableImage:
            refused.append(paths[-1])
    assert 0 < len(refused) < len(paths) and list(find_unreadable(paths)) == refused
