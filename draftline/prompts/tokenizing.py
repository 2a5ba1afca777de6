"""Text to tokens, reading no more of a huge text than a context could hold."""

from collections.abc import Callable, Iterator
from typing import Any

from draftline.decoding.spelling import Spelling
from draftline.errors import invalid_row

Encode = Callable[[str], list[int]]

_CHARACTERS_PER_TOKEN = 6  # more than prose has, so that one look is usually enough
_FIRST_LOOK_CHARACTERS = 16_384
_CUT_TOKENS = 128  # more than cutting a text can add to its count
_UNMERGEABLE = "\ue000"  # a private-use character, which no vocabulary joins to its neighbours


def encode_text(tokenizer: Any, text: str, *, special: bool = False) -> list[int]:
    """Tokenises a text. `special` adds what the tokenizer puts around a text, such as BOS."""
    return list(tokenizer.encode(valid_unicode(text), add_special_tokens=special, verbose=False))


def valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise invalid_row("the text holds a lone surrogate, which is not valid Unicode") from None
    return text


def encode_within(encode: Encode, text: str, limit: int) -> list[int] | None:
    """The tokens of `text`, or None once its beginning alone is seen to have more than `limit`."""
    if any(len(encode(text[:size])) > limit + _CUT_TOKENS for size in _looks(text, limit)):
        return None
    return encode(text)


def enough_of_end(encode: Encode, text: str, limit: int) -> str:
    """An ending of `text` that holds its last `limit` tokens."""
    endings = (text[-size:] for size in _looks(text, limit))
    return next((ending for ending in endings if len(encode(ending)) > limit + _CUT_TOKENS), text)


def last_tokens(tokenizer: Any, text: str, count: int) -> tuple[str, int]:
    """The ending of `text` that its last `count` tokens spell, and how many tokens that is."""
    text = enough_of_end(lambda part: encode_text(tokenizer, part), text, count)
    spans = tokenizer.backend_tokenizer.encode_batch([valid_unicode(text)], add_special_tokens=False)[0].offsets
    if len(spans) <= count:
        return text, len(spans)
    return text[spans[-count - 1][1] :] if count else "", count


def encode_continuation(tokenizer: Any, text: str) -> list[int]:
    """Tokens that spell `text` after other text. SentencePiece would put a space before a text of its own."""
    tokens = encode_text(tokenizer, text)
    if not tokens or not hasattr(tokenizer, "backend_tokenizer"):
        return tokens
    spelling = Spelling.of(tokenizer)
    if b"".join(spelling[token] for token in tokens) == text.encode():
        return tokens
    lead, joined = encode_text(tokenizer, _UNMERGEABLE), encode_text(tokenizer, _UNMERGEABLE + text)
    return joined[len(lead) :] if lead and joined[: len(lead)] == lead else tokens


def _looks(text: str, limit: int) -> Iterator[int]:
    size = max(_FIRST_LOOK_CHARACTERS, _CHARACTERS_PER_TOKEN * limit)
    while 2 * size < len(text):
        yield size
        size *= 2
