"""What each token spells.

A tokenizer's own `decode` is for whole texts. Given only an output, SentencePiece drops its first space, and loses a
whole run of byte tokens if the last character is cut. Joining the tokens' bytes does neither.
"""

import re
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_OF_TOKENIZER: "WeakKeyDictionary[Any, Spelling]" = WeakKeyDictionary()


class Spelling(dict[int, bytes]):
    """A token's bytes in the middle of a text, by its id. Filled as it is read."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        self.special: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}

    @classmethod
    def of(cls, tokenizer: Any) -> "Spelling":
        """The one that all users of a transformers tokenizer share."""
        if tokenizer not in _OF_TOKENIZER:
            _OF_TOKENIZER[tokenizer] = cls(tokenizer.backend_tokenizer)
        return _OF_TOKENIZER[tokenizer]

    def __missing__(self, token: int) -> bytes:
        self[token] = self._spell(token)
        return self[token]

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether a space that opens a text is the tokenizer's own, and no part of the text."""
        return not self._byte_of_char and self._decode(["▁a"]) == "a"

    def _spell(self, token: int) -> bytes:
        piece: str = self._backend.id_to_token(token) or ""  # a model may pad its vocabulary
        if not piece or token in self.special:
            return piece.encode()
        if self._byte_of_char:
            if token in self.added:
                return piece.encode()
            return b"".join(self._byte_of_char.get(char) or char.encode() for char in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._decode(["a", piece]).removeprefix("a").encode()

    def _decode(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)

    @cached_property
    def _byte_of_char(self) -> dict[str, bytes]:
        """A byte-level tokenizer's alphabet. Empty for the SentencePiece kind."""
        if "ByteLevel" not in repr(self._backend.decoder):
            return {}
        # Printable bytes stand for themselves, and the others follow U+00FF in order.
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = sorted(set(range(0x100)) - set(printable))
        codes = {byte: byte for byte in printable} | {byte: 0x100 + rank for rank, byte in enumerate(others)}
        return {chr(code): bytes([byte]) for byte, code in codes.items()}
