"""When a candidate ends, and what its text is. `output` is always the generated tokens alone."""

import codecs
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from draftline.decoding.spelling import Spelling
from draftline.decoding.types import FinishReason, Request
from draftline.errors import RowError

if TYPE_CHECKING:
    from draftline.models.checkpoint import Checkpoint

# No decoded text holds a surrogate, so one can stand for a special token while stop strings are looked for.
_MARKS = range(0xD800, 0xE000)
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Stops:
    """One request's rules. They keep no state, so samples, beams and drafts can all share them.

    The special tokens in `keep` stay in the text, whatever `skip_special_tokens` says.
    """

    def __init__(self, request: Request, checkpoint: "Checkpoint", keep: Collection[int] = ()) -> None:
        self._request = request
        self._decoding = decoding = request.decoding
        self._spelling = spelling = Spelling.of(checkpoint.tokenizer)
        self.eos = frozenset() if decoding.ignore_eos else checkpoint.eos_token_ids
        self.max_tokens = min(decoding.max_tokens, checkpoint.max_length - len(request.prompt_token_ids))
        # A token holds at least a byte, so a new stop string lies within this many tokens of the end.
        self._reach = max((len(stop.encode(errors="replace")) for stop in decoding.stop), default=0) + 4

        self._hidden = hidden = spelling.special if decoding.skip_special_tokens else {}
        stops = "\0".join(decoding.stop)
        marked = [token for token, name in hidden.items() if token in keep or name in stops] if keep or stops else []
        self._marks = dict(zip(marked, map(chr, _MARKS), strict=False))
        self._unmarked = {ord(mark): hidden[token] if token in keep else "" for token, mark in self._marks.items()}
        self.strings = list(dict.fromkeys([*decoding.stop, *map(self._with_marks, decoding.stop)]))

        scores_prompt = decoding.strategy == "score" and not request.continuations
        before = request.prompt_token_ids[:1] if scores_prompt else request.prompt_token_ids
        self._opens_text = spelling.drops_first_space and all(token in hidden for token in before)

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
        text = self._marked_text(output[:-1] if output and output[-1] in self.eos else output)
        return self.unmark(text[: self._find_stop(text, output)])

    def decode(self, output: Sequence[int]) -> str:
        """What `output` adds to the prompt's text."""
        return self.unmark(self._marked_text(output))

    def detokenizer(self, *, from_start: bool = True) -> "Detokenizer":
        return Detokenizer(self._spelling, self._hidden, self._marks, drop_space=from_start and self._opens_text)

    def unmark(self, text: str) -> str:
        return text.translate(self._unmarked) if self._unmarked else text

    def _with_marks(self, stop: str) -> str:
        for token, mark in self._marks.items():
            stop = stop.replace(self._hidden[token], mark)
        return stop

    def _marked_text(self, output: Sequence[int]) -> str:
        return self.detokenizer().feed(output, final=True)

    def _ends_with_sequence(self, output: Sequence[int]) -> bool:
        return any(
            output[-1] == stop[-1]
            and [*self._request.prompt_token_ids[-len(stop) :], *output[-len(stop) :]][-len(stop) :] == stop
            for stop in self._decoding.stop_token_sequences
        )

    def _completes_string(self, output: Sequence[int]) -> bool:
        if not self.strings:
            return False
        tail = self.detokenizer(from_start=False).feed(output[-self._reach :], final=True)
        return any(stop in tail for stop in self.strings) and (
            self._find_stop(self._marked_text(output), output) is not None
        )

    def _find_stop(self, text: str, output: Sequence[int]) -> int | None:
        """Where the first stop string begins, passing over those that were whole before `min_tokens`."""
        if not self.strings:
            return None
        early = len(self.detokenizer().feed(output[: max(self._decoding.min_tokens - 1, 0)]))
        found = (text.find(stop, max(early - len(stop) + 1, 0)) for stop in self.strings)
        return min((place for place in found if place >= 0), default=None)

    def _meets_condition(self, output: Sequence[int]) -> bool:
        condition = self._request.stop_condition
        try:
            return condition is not None and bool(condition(list(output)))
        except Exception as error:
            raise RowError("callback_error", f"stop_condition raised {error!r}") from error


class Detokenizer:
    """Tokens to text, the same however they are split between calls. A hidden token gives its mark, or nothing."""

    def __init__(self, spelling: Spelling, hidden: Collection[int], marks: dict[int, str], *, drop_space: bool) -> None:
        self._spelling, self._hidden, self._marks, self._drop_space = spelling, hidden, marks, drop_space
        self._utf8 = _Utf8Decoder("replace")

    def feed(self, tokens: Sequence[int], *, final: bool = False) -> str:
        """Returns the text that `tokens` add. Unless `final`, a character that lacks its last bytes waits for them."""
        pieces, pending = [], bytearray()
        for token in tokens:
            if token not in self._hidden:
                pending += self._spelling[token]
                if self._drop_space and pending:
                    pending, self._drop_space = pending.removeprefix(b" "), False
            elif token in self._marks:
                pieces += [self._utf8.decode(pending), self._marks[token]]
                pending.clear()
        return "".join([*pieces, self._utf8.decode(pending, final)])


class TextStream:
    """One candidate's text in pieces that join to `Stops.text`. What may yet become a stop string is held back."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._detokenizer = stops.detokenizer()
        self._held = ""
        self._sent = 0

    def push(self, tokens: Sequence[int]) -> str:
        """The text that is safe to show after these new tokens, none of which ended the candidate."""
        text = self._held + self._detokenizer.feed(tokens)
        strings = self._stops.strings
        starts = range(max(len(text) - max(map(len, strings), default=0), 0), len(text))
        cut = next((start for start in starts if any(stop.startswith(text[start:]) for stop in strings)), len(text))
        self._held, safe = text[cut:], self._stops.unmark(text[:cut])
        self._sent += len(safe)
        return safe

    def finish(self, text: str) -> str:
        """The last piece, given the candidate's whole text."""
        return text[self._sent :]
