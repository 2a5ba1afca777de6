"""Keeping a control token that a user's text spells out from becoming the real one.

A rendered prompt no longer shows who wrote what. So quoted tokens go through the template as placeholders, the
template's own tokens get secret names, and a copy of the tokenizer that knows only those names encodes the whole.
"""

import itertools
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from draftline.prompts.tokenizing import valid_unicode


class ControlTokens:
    def __init__(self, tokenizer: Any, names: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._names = sorted(set(names))
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._secret = f"q{secrets.token_hex(8)}"  # ASCII, so that a template's JSON escaping leaves it alone
        self._spelled = re.compile(_any_of(self._names) if self._names else "(?!)")
        self._placeholder = re.compile(rf"{self._secret}x(\d+)x")

    def hide(self, value: Any) -> Any:
        """Returns `value` with a placeholder for each control token in its text."""
        if isinstance(value, str):
            return self._spelled.sub(lambda match: f"{self._secret}x{self._numbers[match[0]]}x", value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def any_hidden(self, rendered: str) -> bool:
        return self._secret in rendered

    def encode(self, rendered: str) -> list[int]:
        """The template's control tokens as themselves, and the hidden ones as ordinary text."""
        text = self._spelled.sub(lambda match: self._secret_name(match[0]), valid_unicode(rendered))
        text = self._placeholder.sub(lambda match: self._names[int(match[1])], text)
        return list(self._renamed.encode_batch([text], add_special_tokens=False)[0].ids)

    def _secret_name(self, name: str) -> str:
        return f"<{self._secret}{self._numbers[name]}>" if name in self._numbers else name

    @cached_property
    def _renamed(self) -> Tokenizer:
        """A copy of the tokenizer whose control tokens have secret names.

        They are renamed in the model's vocabulary too, so that ids stay and no merge can rebuild a control token.
        """
        rename = self._secret_name
        spec = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for added in spec["added_tokens"]:
            added["content"] = rename(added["content"])
        model = spec["model"]
        if isinstance(model["vocab"], list):  # Unigram: pieces with their scores
            model["vocab"] = [[rename(piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {rename(piece): token for piece, token in model["vocab"].items()}
        if model.get("unk_token"):
            model["unk_token"] = rename(model["unk_token"])
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if self._numbers.keys().isdisjoint([*pair, "".join(pair)])
            ]
        return Tokenizer.from_str(json.dumps(spec | {"post_processor": None, "truncation": None, "padding": None}))


def _any_of(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. It is a trie, since a vocabulary may have hundreds."""
    groups = itertools.groupby(filter(None, words), key=lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    if len(branches) == 1 and "" not in words:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}" if branches else ""
