"""What each token spells, for logprobs and `echo`."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any


class Vocabulary:
    """Wraps a transformers tokenizer, whose own `decode` loses a token that holds only part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, bytes] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int) -> bytes:
        if token not in self._spellings:
            self._spellings[token] = self._spell(token)
        return self._spellings[token]

    def name_of(self, token: int) -> str:
        """The token's text, or OpenAI's `bytes:\\xe2\\x82` form for one that is not text by itself."""
        spelling = self.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _spell(self, token: int) -> bytes:
        piece: str = self._tokenizer.backend_tokenizer.id_to_token(token) or ""  # a model may pad its vocabulary
        if token in self._added:
            return piece.encode()
        if self._byte_of_char:
            return b"".join(self._byte_of_char.get(char, char.encode()) for char in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _added(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _byte_of_char(self) -> dict[str, bytes]:
        """A byte-level tokenizer's alphabet. Empty for the SentencePiece kind."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        if "ByteLevel" not in repr(self._tokenizer.backend_tokenizer.decoder):
            return {}
        return {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}
