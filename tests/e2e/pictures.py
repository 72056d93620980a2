"""Image files of the kinds that people send, and the pixels that a viewer shows for them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps


def noise(width, height, mode="RGB", seed=0):
    channels = Image.getmodebands(mode)
    values = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.frombytes(mode, (width, height), values.tobytes())


def drawn_word(word):
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).text((400, 100), word, "black", ImageFont.load_default(120), anchor="mm")
    return image


def drawn_circles(count, colour):
    image = Image.new("RGB", (600, 500), "white")
    for index in range(count):
        ImageDraw.Draw(image).circle((600 * (index + 1) / (count + 1), 250), 60, colour)
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(file)}"


def exif(orientation, endian="<"):
    data = Image.Exif()
    data.endian = endian
    data[0x10F] = "a camera"
    data[0x112] = orientation
    return data.tobytes()


def png_file(width, height, depth, colour_type, rows, interlaced=False):
    """For what Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def interlaced_png(image):
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = [row.tobytes() for x, y, across, down in passes for row in np.array(image)[y::down, x::across]]
    return png_file(*image.size, 8, 6, rows, interlaced=True)


def deep_png(colour_type, channels):
    samples = np.random.default_rng(1).integers(0, 65536, (23, 37 * channels)).astype(">u2")
    return png_file(37, 23, 16, colour_type, [row.tobytes() for row in samples])


def shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # which Pillow would clip, and not scale
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def every_kind():
    rgb, rgba = noise(37, 23), noise(37, 23, "RGBA")
    jpeg = saved(rgb, "JPEG")
    files = {
        "jpeg": jpeg,
        "jpeg-full-chroma": saved(rgb, "JPEG", subsampling=0),
        "jpeg-progressive": saved(rgb, "JPEG", progressive=True),
        "jpeg-grey": saved(rgb.convert("L"), "JPEG"),
        "jpeg-cmyk": saved(noise(37, 23, "CMYK"), "JPEG"),
        "jpeg-restarts": saved(rgb, "JPEG", restart_marker_blocks=1),
        "jpeg-with-a-video-after-it": jpeg + b"\0\0\0\x18ftypmp42" * 9,
        "jpeg-with-stray-bytes": jpeg.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        "jpeg-of-two-pictures": saved(rgb, "MPO", save_all=True, append_images=[noise(8, 8)]),
        "png": saved(rgb),
        "png-alpha": saved(rgba),
        "png-grey": saved(rgb.convert("L")),
        "png-grey-alpha": saved(rgba.convert("LA")),
        "png-one-bit": saved(rgb.convert("1")),
        "png-palette": saved(rgb.quantize(16)),
        "png-palette-alpha": saved(rgba.quantize(64)),
        "png-colour-key": saved(rgb, transparency=rgb.getpixel((3, 4))),
        "png-interlaced": interlaced_png(rgba),
        "png-16-grey": deep_png(0, 1),
        "png-16": deep_png(2, 3),
        "png-16-alpha": deep_png(6, 4),
        "png-one-pixel": saved(noise(1, 1)),
        "webp": saved(rgb, "WEBP"),
        "webp-alpha": saved(rgba, "WEBP"),
        "webp-lossless": saved(rgb, "WEBP", lossless=True),
        "webp-lossless-alpha": saved(rgba, "WEBP", lossless=True),
    }
    files |= {f"jpeg-turned-{turn}": saved(rgb, "JPEG", exif=exif(turn, "<>"[turn % 2])) for turn in range(10)}
    return files | {f"{kind}-turned": saved(rgba, kind, exif=exif(6)) for kind in ("png", "webp")}
