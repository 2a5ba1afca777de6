"""When a candidate ends, and what its text is. `output` is always the generated tokens alone."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from draftline.decoding.types import FinishReason, Request
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint


class Stops:
    """One request's rules. They keep no state, so samples, beams and drafts can all share them."""

    def __init__(self, request: Request, checkpoint: Checkpoint) -> None:
        self._request = request
        self._decoding = decoding = request.decoding
        self.tokenizer: Any = checkpoint.tokenizer.backend_tokenizer
        self.strings = decoding.stop
        self.eos = frozenset() if decoding.ignore_eos else checkpoint.eos_token_ids
        self.max_tokens = min(decoding.max_tokens, checkpoint.max_length - len(request.prompt_token_ids))
        # A token holds at least a byte, so a new stop string lies within this many tokens of the end.
        self._reach = max((len(stop.encode(errors="replace")) for stop in self.strings), default=0) + 4

    def finish_reason(self, output: Sequence[int]) -> FinishReason | None:
        """Why the candidate ends at its newest token, if it does."""
        if output[-1] in self.eos:
            return "stop"
        if len(output) >= self._decoding.min_tokens and (
            self._ends_with_sequence(output) or self._completes_string(output) or self._meets_condition(output)
        ):
            return "stop"
        return "length" if len(output) >= self.max_tokens else None

    def text(self, output: Sequence[int]) -> str:
        """A finished candidate's text, without its EOS token or stop string."""
        text = self.decode(output[:-1] if output and output[-1] in self.eos else output)
        return text[: self._find_stop(text, output)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def _ends_with_sequence(self, output: Sequence[int]) -> bool:
        return any(
            output[-1] == stop[-1]
            and [*self._request.prompt_token_ids[-len(stop) :], *output[-len(stop) :]][-len(stop) :] == stop
            for stop in self._decoding.stop_token_sequences
        )

    def _completes_string(self, output: Sequence[int]) -> bool:
        if not self.strings:
            return False
        tail = self.decode(output[-self._reach :])
        return any(stop in tail for stop in self.strings) and self._find_stop(self.decode(output), output) is not None

    def _find_stop(self, text: str, output: Sequence[int]) -> int | None:
        """Where the first stop string begins, passing over those that were whole before `min_tokens`."""
        if not self.strings:
            return None
        early = len(self.decode(output[: max(self._decoding.min_tokens - 1, 0)]).rstrip("\ufffd"))
        found = (text.find(stop, max(early - len(stop) + 1, 0)) for stop in self.strings)
        return min((place for place in found if place >= 0), default=None)

    def _meets_condition(self, output: Sequence[int]) -> bool:
        condition = self._request.stop_condition
        try:
            return condition is not None and bool(condition(list(output)))
        except Exception as error:
            raise RowError("callback_error", f"stop_condition raised {error!r}") from error


class TextStream:
    """One candidate's text in pieces that join to `Stops.text`. What may yet become a stop string is held back."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._held = ""
        self._sent = 0

    def push(self, tokens: Sequence[int]) -> str:
        """The text that is safe to show after these new tokens, none of which ended the candidate."""
        text = self._held + "".join(self._decoder.step(self._stops.tokenizer, token) or "" for token in tokens)
        strings = self._stops.strings
        starts = range(max(len(text) - max(map(len, strings), default=0), 0), len(text))
        cut = next((start for start in starts if any(stop.startswith(text[start:]) for stop in strings)), len(text))
        self._held = text[cut:]
        self._sent += cut
        return text[:cut]

    def finish(self, text: str) -> str:
        """The last piece, given the candidate's whole text."""
        return text[self._sent :]
