"""What both backends ask of a row's decoding settings."""

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import Grammars, Matcher, grammar_of
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


def check_decoding(decoding: DecodingConfig, checkpoint: Checkpoint) -> None:
    """Needs no weights. Raises `RefusedError`."""
    if max(decoding.logit_bias, default=0) >= checkpoint.vocab_size:
        raise RefusedError(f"logit_bias names a token id outside 0 to {checkpoint.vocab_size - 1}")
    grammar_of(decoding)


def checked_matcher(decoding: DecodingConfig, checkpoint: Checkpoint, grammars: Grammars) -> Matcher | None:
    """The start of a row's grammar, if it has one. Settings that cannot be used fail that row alone."""
    try:
        check_decoding(decoding, checkpoint)
        return grammars.start(decoding)
    except RefusedError as error:
        raise RowError("invalid_row", str(error)) from None
