"""Decoding an image: what a viewer would show, or a clear error."""

import io

import numpy as np
import PIL.Image
import pytest

from draftline import images
from draftline.errors import RowError
from draftline.images import Image, decode, plain_file
from tests.tiny_vision import file_of, picture

RED, WHITE = (200, 0, 0), (255, 255, 255)


def turned(format):
    """Stored on its side, with the tag that says to turn it clockwise."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    stored = picture(0, 64, 32).transpose(PIL.Image.Transpose.ROTATE_90)
    return file_of(stored, format, exif=exif, quality=100, lossless=True, subsampling=0)


def half_clear(mode):
    """The left pixel is opaque, and the right one is transparent black."""
    if mode == "P":
        image = PIL.Image.frombytes("P", (2, 1), bytes([0, 1]))
        image.putpalette([*RED, 0, 0, 0])
        return file_of(image, transparency=1)
    if mode == "RGB":
        return file_of(PIL.Image.frombytes("RGB", (2, 1), bytes([*RED, 0, 0, 0])), transparency=(0, 0, 0))
    return file_of(
        PIL.Image.frombytes(mode, (2, 1), bytes([*RED, 255, 0, 0, 0, 0] if mode == "RGBA" else [9, 255, 0, 0]))
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_an_image_is_turned_upright(format):
    image = Image.of(turned(format))
    assert (image.width, image.height) == (64, 32)
    assert np.abs(np.asarray(image.pixels(), int) - np.asarray(picture(0, 64, 32))).max() < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_is_laid_on_white(mode):
    shown = decode(half_clear(mode))
    assert [shown.getpixel((x, 0)) for x in (0, 1)] == [(9, 9, 9) if mode == "LA" else RED, WHITE]


def test_sixteen_bits_keep_their_shades():
    data = file_of(PIL.Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)))
    assert np.asarray(decode(data))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize(
    "data",
    [turned("JPEG"), half_clear("P"), file_of(picture(0), "BMP"), file_of(picture(0).convert("CMYK"), "JPEG")],
    ids=range(4),
)
def test_the_plain_file_shows_a_simple_reader_the_same_pixels(data):
    assert PIL.Image.open(io.BytesIO(plain_file(data)[1])).convert("RGB").tobytes() == decode(data).tobytes()


def test_a_file_that_is_plain_already_keeps_its_bytes():
    data = file_of(picture(0), "JPEG")
    assert plain_file(data) == ("jpeg", data)


def test_a_pil_image_is_shown_as_its_file_is():
    for data in (turned("JPEG"), half_clear("RGBA")):
        assert Image.from_pil(PIL.Image.open(io.BytesIO(data))).pixels().tobytes() == decode(data).tobytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a file of a format"),
        (file_of(picture(0), "EPS"), "not a file of a format"),
        (file_of(picture(0, 300, 300), "JPEG")[:-500], "damaged"),
        (file_of(picture(0, 300, 300))[:-200], "damaged"),
        (file_of(picture(0), "TIFF", save_all=True, append_images=[picture(1)]), "several frames or pages"),
        (file_of(PIL.Image.new("F", (4, 4)), "TIFF"), "32-bit"),
    ],
    ids=range(6),
)
def test_a_bad_image_says_what_is_wrong(data, cause):
    with pytest.raises(RowError, match=cause):
        Image.of(data)


def test_limits_are_checked_before_decoding(monkeypatch):
    header = file_of(PIL.Image.new("1", (8001, 8000)))[:100]  # decoding would find it damaged
    with pytest.raises(RowError, match="64,000,000 pixels"):
        Image.of(header)
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 50)
    with pytest.raises(RowError, match="MiB"):
        Image.of(header)
