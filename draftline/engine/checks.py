"""What the native engine and vLLM ask of a row's decoding settings."""

from weakref import WeakKeyDictionary

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import Grammars, grammar_of
from draftline.decoding.matcher import Matcher
from draftline.decoding.thinking import Markers
from draftline.decoding.types import Request
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


def check_decoding(decoding: DecodingConfig, checkpoint: Checkpoint) -> None:
    """Raises `RefusedError` for settings that this model cannot honour.

    It needs no weights, but a new grammar may take seconds.
    """
    decoding.check_limits()
    if decoding.logit_bias and max(decoding.logit_bias) >= checkpoint.vocab_size:
        raise RefusedError(f"logit_bias names a token id outside 0 to {checkpoint.vocab_size - 1}", "logit_bias")
    budgeted = decoding.max_thinking_tokens is not None and decoding.strategy != "score"
    if budgeted and not Markers.find(checkpoint.tokenizer):
        message = "max_thinking_tokens needs a tokenizer with thinking markers, such as <think>; this one has none"
        raise RefusedError(message, "max_thinking_tokens")
    grammar_of(decoding)


def numerical_error() -> RowError:
    return RowError("numerical_error", "the model's logits are not numbers; try model.dtype: float32")


class RequestChecker:
    """An engine's checks and grammars. The slow part can be done ahead, on another thread."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.grammars = Grammars(checkpoint)
        self._checkpoint = checkpoint
        self._prepared: WeakKeyDictionary[Request, Matcher | None] = WeakKeyDictionary()

    def prepare(self, request: Request) -> None:
        """Settings that cannot be used fail that row alone, with a `RowError`."""
        try:
            check_decoding(request.decoding, self._checkpoint)
            self._prepared[request] = self.grammars.start(request)
        except RefusedError as error:
            raise RowError.invalid(error) from None

    def matcher(self, request: Request) -> Matcher | None:
        """Where the request's output begins, if it has a grammar or a budget. Prepares it, if that is still to do."""
        if request not in self._prepared:
            self.prepare(request)
        return self._prepared.pop(request)
