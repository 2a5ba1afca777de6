"""How a model takes an image: the tokens that stand for it in a prompt, and the pixels that its tower reads.

The tokens follow from an image's size alone, so a prompt is encoded without weights and without resizing anything.
"""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from draftline.errors import RefusedError, RowError, invalid_row, shortened
from draftline.images import Image
from draftline.models.checkpoint import Checkpoint

_TRIAL_SIZE = 96, 64
# These choose the form of a processor's result, or of its input, and so are not the user's to set.
_RESERVED_OPTIONS = {
    *("return_tensors", "return_row_col_info", "data_format", "input_data_format", "device", "disable_grouping"),
    *("do_pad", "pad_size", "do_center_crop", "crop_size", "image_seq_length"),
}


class ImageLayout(NamedTuple):
    tokens: list[int]
    """What takes the place of the chat template's marker."""
    grid: tuple[int, int] = (0, 0)
    """Rows and columns: of tiles for Idefics3, and of tokens for Qwen3.5."""


def can_see(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config.get("vision_config"))


def marker_token(checkpoint: Checkpoint) -> int:
    """The one token that the chat template writes for each image."""
    config = checkpoint.config
    # Gemma 3's template writes the token that begins an image. The others write that of its patches.
    for key in ("boi_token_index", "image_token_id", "image_token_index"):
        if isinstance(config.get(key), int):
            return int(config[key])
    raise RefusedError(f"the config of {checkpoint.model.name} names no image token, so it cannot be given images")


class ImageProcessor(ABC):
    """transformers' image processor for one family, under `model.image_options`. Making one may refuse them."""

    class_name: str
    """Always Pillow's variant. transformers would switch to torchvision where it is installed, with other pixels."""
    tower_prefix: str
    """How the names of the tower's tensors begin."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers

        self._checkpoint, self._marker = checkpoint, marker_token(checkpoint)
        kind, options = getattr(transformers, self.class_name), checkpoint.model.image_options
        known = sorted(kind.valid_kwargs.__annotations__.keys() - _RESERVED_OPTIONS)
        for key in options.keys() - known:
            raise RefusedError(f"model.image_options has no key {key!r} for this model; it takes {', '.join(known)}")
        try:
            self._processor = kind.from_pretrained(checkpoint.folder, **options)
        except OSError:
            raise RefusedError(
                f"{checkpoint.model.name} cannot take images: it has no preprocessor_config.json"
            ) from None
        except Exception as error:  # transformers' validators share no base class
            raise _bad_options(error) from None
        if options:
            self._try_options()

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """The tokens and grid for an image of this size. Raises `RowError` for a shape that the model cannot take."""

    @abstractmethod
    def _tower_inputs(self, picture: Any) -> tuple[Any, tuple[int, int]]:
        """The pixel values, and the grid that they form."""

    def tower_inputs(self, image: Image) -> tuple[Any, tuple[int, int]]:
        """The pixel values as a tensor, and the layout's grid."""
        return self._checked_inputs(image.pixels())

    def _checked_inputs(self, picture: Any) -> tuple[Any, tuple[int, int]]:
        pixels, grid = self._tower_inputs(picture)
        if grid != (expected := self.layout(*picture.size).grid):
            raise RowError("engine_error", f"the image processor made a grid of {grid}, but the prompt has {expected}")
        return pixels, grid

    def _try_options(self) -> None:
        import PIL.Image

        try:
            self._checked_inputs(PIL.Image.new("RGB", _TRIAL_SIZE))
        except Exception as error:
            raise _bad_options(error) from None


class Idefics3Processor(ImageProcessor):
    """An image becomes square tiles, row by row, and then one more tile that shows the whole."""

    class_name = "Idefics3ImageProcessorPil"
    tower_prefix = "model.vision_model."

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokens = lru_cache(maxsize=128)(self._spell)
        super().__init__(checkpoint)

    def layout(self, width: int, height: int) -> ImageLayout:
        grid = self._tiles(width, height) if self._processor.do_image_splitting else (1, 1)
        grid = (0, 0) if grid == (1, 1) else grid  # a single tile is the whole
        return ImageLayout(self._tokens(*grid), grid)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """The longer side is rounded up to whole tiles, and then the shorter one, in proportion."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        size, side = self._processor.size, self._processor.max_image_size["longest_edge"]
        if self._processor.do_resize and size.get("longest_edge"):
            height, width = get_resize_output_image_size(np.empty((0, height, width)), size["longest_edge"])
        elif self._processor.do_resize:
            height, width = size["height"], size["width"]
        longer, ratio = math.ceil(max(width, height) / side), width / height
        if width >= height:
            return math.ceil(int(longer * side / ratio) / side), longer
        return longer, math.ceil(int(longer * side * ratio) / side)

    def _spell(self, rows: int, columns: int) -> list[int]:
        tokenizer, config = self._checkpoint.tokenizer, self._checkpoint.config
        patches = self._processor.max_image_size["longest_edge"] // config["vision_config"].get("patch_size", 32)
        tile = tokenizer.convert_ids_to_tokens(self._marker) * (patches // config.get("scale_factor", 2)) ** 2
        around, text = "<fake_token_around_image>", ""
        for row in range(1, rows + 1):
            text += "".join(f"{around}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        text += ("\n" if rows else "") + f"{around}<global-img>{tile}{around}"
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _tower_inputs(self, picture: Any) -> tuple[Any, tuple[int, int]]:
        """[tiles, 3, side, side]."""
        made = self._processor([[picture]], return_tensors="pt", return_row_col_info=True, do_pad=False)
        return made["pixel_values"][0], (made["rows"][0][0], made["cols"][0][0])


class QwenProcessor(ImageProcessor):
    """An image keeps its shape, and has a token for each square of merged patches."""

    class_name = "Qwen2VLImageProcessorPil"
    tower_prefix = "model.visual."

    def layout(self, width: int, height: int) -> ImageLayout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size, side = self._processor.size, self._processor.patch_size * self._processor.merge_size
        if self._processor.do_resize:
            try:
                height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
            except ValueError as error:
                raise invalid_row(f"the model cannot take an image of this shape: {error}", "image") from None
        if height % side or width % side:
            raise invalid_row(f"without resizing, an image's sides must be multiples of {side} pixels", "image")
        rows, columns = height // side, width // side
        return ImageLayout([self._marker] * (rows * columns), (rows, columns))

    def _tower_inputs(self, picture: Any) -> tuple[Any, tuple[int, int]]:
        """[patches, the values of one]."""
        made = self._processor([picture], return_tensors="pt")
        _, rows, columns = (made["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return made["pixel_values"], (rows, columns)


PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3Processor,
    "qwen3_5": QwenProcessor,
    "qwen3_5_moe": QwenProcessor,
}
"""By `model_type`: the families whose images the native engine can read."""


def image_processor(checkpoint: Checkpoint) -> ImageProcessor | None:
    """Makes the processor for a family that the native engine reads.

    For any other it returns None, and vLLM puts the image's tokens in the marker's place itself.
    """
    kind = PROCESSORS.get(checkpoint.config.get("model_type", "")) if can_see(checkpoint) else None
    return kind(checkpoint) if kind else None


def _bad_options(error: Exception) -> RefusedError:
    return RefusedError(f"the image processor cannot work with model.image_options: {shortened(error, 200)}")
