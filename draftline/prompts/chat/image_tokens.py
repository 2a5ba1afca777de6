"""Putting each image's tokens where the chat template has marked its place."""

from collections.abc import Sequence
from functools import cached_property

from draftline.decoding.types import PromptImage
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.images import Image
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.processors import ImageLayout, ImageProcessor, can_see, image_processor, marker_token


class ImageTokens:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Refuses `model.image_options` that cannot work. Without any, nothing is loaded until a row has an image."""
        self._checkpoint = checkpoint
        if checkpoint.model.image_options and not can_see(checkpoint):
            raise RefusedError(f"{checkpoint.model.name} takes no images; remove model.image_options")
        if checkpoint.model.image_options:
            _ = self._processor

    def check_can_see(self) -> None:
        if not can_see(self._checkpoint):
            raise invalid_row(f"the prompt has an image, but {self._checkpoint.model.name} takes only text", "image")

    def expand(self, tokens: list[int], images: Sequence[Image]) -> tuple[list[int], tuple[PromptImage, ...]]:
        """Puts each image's tokens in place of its marker.

        Returns all tokens, and where the images lie. Raises `RowError`.
        """
        try:
            marker, processor = marker_token(self._checkpoint), self._processor
        except RefusedError as error:
            raise RowError.invalid(error) from None
        places = [at for at, token in enumerate(tokens) if token == marker]
        if len(places) != len(images):
            raise invalid_row(
                f"the messages have {len(images)} image(s), but the chat template marks {len(places)}; "
                "give images in a user's turn, and do not write the model's image token as text",
                "image",
            )
        expanded: list[int] = []
        placed, done = [], 0
        for at, image in zip(places, images, strict=True):
            own, grid = processor.layout(image.width, image.height) if processor else ImageLayout([marker])
            expanded += tokens[done:at]
            placed.append(PromptImage(image, len(expanded), len(expanded) + len(own), grid))
            expanded += own
            done = at + 1
        return expanded + tokens[done:], tuple(placed)

    @cached_property
    def _processor(self) -> ImageProcessor | None:
        return image_processor(self._checkpoint)
