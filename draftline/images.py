"""An image in a prompt. Every backend sees the pixels that this module decodes."""

import base64
import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from draftline.errors import RowError, invalid_row, shortened

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
FORMATS = {"JPEG": "jpeg", "PNG": "png", "WEBP": "webp", "GIF": "gif", "BMP": "bmp", "TIFF": "tiff"}
"""Pillow's name for each format that is read, and its file extension. Some others, such as EPS, start a program."""
STORE_FOLDER = "_images"
_ORIENTATION = 0x0112  # the EXIF tag


@dataclass(frozen=True)
class Image:
    """An image file that has been found sound. It holds no pixels, so that a row which waits takes little memory."""

    name: str
    """The SHA-256 of the file's bytes, and the extension of its format."""
    width: int
    height: int
    """Both after any rotation."""
    read: Callable[[], bytes] = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> "Image":
        """Makes an image from a file's bytes. Raises `RowError` unless all of the file can be decoded."""
        return cls(file_name(data), *decode(data).size, lambda: data)

    @classmethod
    def from_pil(cls, picture: "PIL.Image.Image") -> "Image":
        _check_size(picture)
        try:
            return cls.of(_as_png(_as_shown(picture)))
        except (OSError, ValueError, SyntaxError) as error:  # Pillow decodes a file only when its pixels are used
            raise _damaged(error) from None

    def __str__(self) -> str:
        """Where a job stores it, below its output folder. Messages that are written as JSON name it so."""
        return f"{STORE_FOLDER}/{self.name}"

    def pixels(self) -> "PIL.Image.Image":
        return decode(self.read())

    def data_url(self) -> str:
        return as_data_url(*plain_file(self.read()))


def file_name(data: bytes) -> str:
    """The name of an image's file, from its bytes alone. Raises `RowError` for a header that is not acceptable."""
    return f"{hashlib.sha256(data).hexdigest()}.{_extension(_open(data))}"


def decode(data: bytes) -> "PIL.Image.Image":
    """The picture as a viewer shows it, in RGB: upright, with transparency on white. Raises `RowError`."""
    picture = _open(data)
    try:
        return _as_shown(picture)
    except Exception as error:  # Pillow's decoders raise many types, SyntaxError among them
        raise _damaged(error) from None


def plain_file(data: bytes) -> tuple[str, bytes]:
    """An extension and a file from which any program reads the pixels of `decode`. Most files need no change."""
    picture = _open(data)
    is_opaque = picture.mode in ("RGB", "L") and not picture.has_transparency_data
    if is_opaque and _extension(picture) in ("jpeg", "png", "webp") and picture.getexif().get(_ORIENTATION, 1) == 1:
        return _extension(picture), data
    return "png", _as_png(decode(data))


def as_data_url(extension: str, data: bytes) -> str:
    return f"data:image/{extension};base64,{base64.b64encode(data).decode()}"


def thumbnail(data: bytes, side: int) -> str:
    """The data URL of a small copy."""
    picture, file = decode(data), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(file, "JPEG", quality=85)
    return as_data_url("jpeg", file.getvalue())


def check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise invalid_row(f"the image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB; make it smaller", "image")


def _open(data: bytes) -> "PIL.Image.Image":
    """Reads only the header, and checks the format and the limits."""
    import PIL.Image

    check_bytes(len(data))
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=list(FORMATS))
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except PIL.UnidentifiedImageError:
        raise invalid_row(f"the image is not a file of a format that is read ({', '.join(FORMATS)})", "image") from None
    except Exception as error:
        raise _damaged(error) from None
    _check_size(picture)
    return picture


def _as_shown(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    # The other pictures in a camera's JPEG (which Pillow calls MPO) are previews and depth maps.
    if picture.format != "MPO" and getattr(picture, "is_animated", False):
        raise invalid_row("the image has several frames or pages; give each as an image of its own", "image")
    if picture.mode in ("I", "F"):
        raise invalid_row("the image has 32-bit values, whose range is not known; save it with 8 or 16 bits", "image")
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # `convert` would turn every value above 255 white
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()  # so that nothing applies its metadata a second time
    return picture


def _as_png(picture: "PIL.Image.Image") -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _extension(picture: "PIL.Image.Image") -> str:
    return FORMATS["JPEG" if picture.format == "MPO" else str(picture.format)]


def _check_size(picture: "PIL.Image.Image") -> None:
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels()


def _too_many_pixels() -> RowError:
    return invalid_row(f"the image is over the limit of {MAX_IMAGE_PIXELS:,} pixels; make it smaller", "image")


def _damaged(error: Exception) -> RowError:
    return (
        error
        if isinstance(error, RowError)
        else invalid_row(f"the image is damaged ({shortened(error, 120)})", "image")
    )
