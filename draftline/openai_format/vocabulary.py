"""What each token spells, for logprobs and `echo`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from draftline.decoding.spelling import Spelling


class Vocabulary:
    """Wraps a transformers tokenizer, whose own `decode` loses a token that holds only part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int) -> bytes:
        return self._spelling[token]

    def name_of(self, token: int) -> str:
        """The token's text, or OpenAI's `bytes:\\xe2\\x82` form for one that is not text by itself."""
        spelling = self.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling.of(self._tokenizer)
