"""Decoding gives the bytes that Pillow gives, and resizing those of torchvision."""

import io
import random
import struct
import subprocess

import numpy as np
import pytest
from pictures import every_kind, exif, noise, png_file, saved, shown
from PIL import Image

FILES = every_kind()
FILTERS = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]


class RefusedError(Exception):
    pass


@pytest.fixture
def pixels(binary, tmp_path):
    program = binary.with_name("image_pixels")
    if not program.is_file():
        pytest.skip(f"{program} does not exist; build with -DSLUICE_TESTS=ON")

    def decode(file, *resizing):
        (tmp_path / "image").write_bytes(file)
        result = subprocess.run([program, tmp_path / "image", *map(str, resizing)], capture_output=True, check=False)
        if result.returncode == 1:
            raise RefusedError(result.stderr.decode())
        assert (result.returncode, result.stderr) == (0, b"")
        return np.array(Image.open(io.BytesIO(result.stdout)))

    return decode


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_a_viewer_shows(pixels, name):
    np.testing.assert_array_equal(pixels(FILES[name]), shown(FILES[name]))


def test_every_value_is_laid_over_white_at_every_opacity(pixels):
    value, alpha = np.indices((256, 256), np.uint8)
    file = saved(Image.fromarray(np.dstack([value, alpha])))
    np.testing.assert_array_equal(pixels(file), shown(file))


def test_harmless_damage_loses_nothing(pixels):
    np.testing.assert_array_equal(pixels(FILES["jpeg"][:-2]), shown(FILES["jpeg"]))
    np.testing.assert_array_equal(pixels(saved(noise(37, 23), "JPEG", exif=exif(6)[:20])), shown(FILES["jpeg"]))


@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "jpeg-restarts", "png", "webp", "webp-lossless"])
def test_a_file_that_is_cut_short_is_refused(pixels, name):
    for size in range(12, len(FILES[name]) - 4, len(FILES[name]) // 11):
        with pytest.raises(RefusedError, match=f"(?i)the image is a {name.split('-')[0]} that cannot be read"):
            pixels(FILES[name][:size])


def with_size(jpeg, width, height):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def with_last_scan_repeated(jpeg):
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * 200 + jpeg[-2:]


REFUSALS = {
    "is empty": b"",
    "unknown format": b"Just some text",
    "is a GIF file": saved(noise(8, 8), "GIF"),
    "is a BMP file": saved(noise(8, 8), "BMP"),
    "is a TIFF file": saved(noise(8, 8), "TIFF"),
    "animated WebP": saved(noise(8, 8), "WEBP", save_all=True, append_images=[noise(8, 8, seed=1)]),
    "8193 x 8192 pixels": png_file(8193, 8192, 8, 2, []),
    "1 x 2000000000 pixels": png_file(1, 2_000_000_000, 8, 2, []),
    "65000 x 60000 pixels": with_size(FILES["jpeg"], 65000, 60000),
    "JPEG that cannot be read": with_size(FILES["jpeg"], 8192, 8192),
    "PNG that cannot be read": FILES["png"][:100] + b"damage" + FILES["png"][106:],
    "more than 100 scans": with_last_scan_repeated(saved(Image.new("L", (8, 8)), "JPEG", progressive=True)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(pixels, cause):
    with pytest.raises(RefusedError, match=cause):
        pixels(REFUSALS[cause])


def resizings():
    draw = random.Random(0).randint
    sizes = [[(draw(1, 150), draw(1, 150)) for _ in range(2)] for _ in range(8)]
    sizes += [[(64, 48), (64, 20)], [(64, 48), (128, 48)], [(9, 9), (9, 9)], [(3, 700), (8, 50)], [(900, 70), (3, 33)]]
    for before, after in sizes:
        for number, kind in enumerate(FILTERS):
            yield noise(*before), after, number, kind


def test_resizing_matches_torchvision(pixels):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    for image, size, number, kind in resizings():
        expected = functional.resize(functional.pil_to_tensor(image), size[::-1], kind).permute(1, 2, 0)
        np.testing.assert_array_equal(pixels(saved(image), *size, number), expected.numpy())
