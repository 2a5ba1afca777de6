"""Which steps are shown a source row's images, and reading the images of a part's prompts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from draftline.configs import Settings
from draftline.errors import RefusedError, RowError
from draftline.prompts.columns import image_columns
from draftline.prompts.image_sources import IMAGE_MARKER, ImageReader, has_images
from draftline.prompts.rows import Row

_READING_THREADS = 4  # Pillow and downloads both let other threads run


def shown_columns(
    settings: Settings, columns: Sequence[str], *, can_see: bool, follows_reply: bool, has_history: bool
) -> list[str]:
    """Those of the input's `columns` whose images go into a step's prompts. Refuses a model that would miss them.

    A step that follows a reply may be about that reply alone. So unless its template asks for the images, it gets
    them only if its model can see and its conversation does not hold them already.
    """
    template = settings.input.template
    if follows_reply and template is not None and IMAGE_MARKER not in template and (has_history or not can_see):
        return []
    if (found := image_columns(settings.input, columns)) and not can_see:
        raise RefusedError(
            f"{settings.model.name} takes only text, so it would not be shown the column {found[0]!r}; use a model "
            "that sees, or set input.image_column: null (or image_column: null on the step) to run without it",
            "image_column",
        )
    return found


def read_images(rows: Sequence[Row], readers: Sequence[ImageReader]) -> None:
    """Replaces the paths, URLs and bytes in each row's prompt with checked images, or gives the row its error."""

    def read(row: Row, reader: ImageReader) -> None:
        try:
            row.prompt = reader.read_all(row.prompt)
        except RowError as error:
            row.prompt, row.error = None, error

    if pairs := [
        (row, reader) for row, reader in zip(rows, readers, strict=True) if not row.error and has_images(row.prompt)
    ]:
        with ThreadPoolExecutor(_READING_THREADS) as threads:
            list(threads.map(read, *zip(*pairs, strict=True)))
