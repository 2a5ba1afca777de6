"""Turning a row's prompt into a request: the one way that jobs, `LLM` and Serve share."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from draftline.configs import DecodingConfig
from draftline.decoding.types import Conversation, Request
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


class PromptEncoder:
    """Needs the tokenizer and the config, but no weights.

    `chat` says whether plain text is wrapped as a user message; a message list always gets the chat template.
    """

    def __init__(
        self, checkpoint: Checkpoint, *, chat: bool | str = False, system: str | None = None, truncate: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.max_length = checkpoint.max_length
        self._has_template = bool(self.tokenizer.chat_template)
        self._chat = self._has_template if chat == "auto" else bool(chat)
        self._system = system
        self._truncate = truncate
        if self._chat and not self._has_template:
            raise RefusedError(f"{checkpoint.model.name} has no chat template; set input.chat: false")
        if system is not None and not self._chat:
            raise RefusedError("input.system needs the chat template; without one, put the text in input.template")

    def request(self, row_id: str, prompt: Any, decoding: DecodingConfig, continuation: Any = None) -> Request:
        """Raises `RowError` with `invalid_row` or `prompt_too_long`. `continuation` is for scoring only."""
        tokens = self.encode(prompt)
        if decoding.strategy != "score":
            return Request(row_id, self._fit(tokens, room=1), decoding, conversation=self._conversation(prompt))
        if continuation is None:
            if len(tokens) < 2:
                raise _invalid("scoring a prompt by itself needs at least two tokens")
            return Request(row_id, self._fit(tokens, room=0), decoding)
        continuations = self._encode_continuations(continuation)
        return Request(row_id, self._fit(tokens, room=max(map(len, continuations))), decoding, continuations)

    def encode(self, prompt: Any) -> list[int]:
        prompt = _plain(prompt)
        if prompt is None or (isinstance(prompt, str | list) and not prompt):
            raise _invalid("the prompt is null" if prompt is None else "the prompt is empty")
        if isinstance(prompt, str) and not self._chat:
            tokens = self._tokenize(prompt, special=True)
            bos = self.tokenizer.bos_token_id
            doubled = tokens[:2] == [bos, bos] and tokens != self._tokenize(prompt, special=False)
            tokens = tokens[1:] if doubled else tokens
        elif isinstance(prompt, str):
            tokens = self._encode_messages([{"role": "user", "content": prompt}])
        elif isinstance(prompt, list) and isinstance(prompt[0], Mapping):
            tokens = self._encode_messages(prompt)
        elif is_token_list(prompt):
            tokens = [int(token) for token in prompt]
        else:
            raise _invalid("the prompt must be text, a list of chat messages or a list of token ids")
        return self._checked(tokens, "prompt")

    def _conversation(self, prompt: Any) -> Conversation | None:
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and self._chat else _plain(prompt)
        return Conversation(self._messages(prompt)) if isinstance(prompt[0], Mapping) else None

    def _messages(self, given: list[Any]) -> list[dict[str, Any]]:
        if not self._has_template:
            raise _invalid(f"the prompt is a list of messages, but {self.checkpoint.model.name} has no chat template")
        messages = [_clean_message(number, message) for number, message in enumerate(given, 1)]
        if not any(message["content"] for message in messages):
            raise _invalid("every message is empty")
        if self._system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system})
        return messages

    def _encode_messages(self, given: list[Any]) -> list[int]:
        messages = self._messages(given)
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise _invalid(f"the chat template refused the messages: {error}") from None
        return self._tokenize(text, special=False)  # the template has placed any BOS

    def _encode_continuations(self, given: Any) -> list[list[int]]:
        given = _plain(given)
        several = isinstance(given, list) and given and not is_token_list(given)
        encoded = []
        for continuation in map(_plain, given if several else [given]):
            if isinstance(continuation, str):
                tokens = self._tokenize(continuation, special=False)
            elif is_token_list(continuation):
                tokens = [int(token) for token in continuation]
            else:
                raise _invalid("a continuation must be text or a list of token ids")
            encoded.append(self._checked(tokens, "continuation"))
        return encoded

    def _tokenize(self, text: str, *, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _invalid("the text holds a lone surrogate, which is not valid Unicode") from None
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _checked(self, tokens: list[int], what: str) -> list[int]:
        if not tokens:
            raise _invalid(f"the {what} is empty")
        if min(tokens) < 0 or max(tokens) >= self.checkpoint.vocab_size:
            raise _invalid(f"the {what} holds a token id outside 0 to {self.checkpoint.vocab_size - 1}")
        return tokens

    def _fit(self, tokens: list[int], *, room: int) -> list[int]:
        """Check or cut the prompt so that `room` more tokens fit the context."""
        allowed = self.max_length - room
        if len(tokens) <= allowed:
            return tokens
        if not self._truncate or allowed < 1:
            raise RowError(
                "prompt_too_long",
                f"the prompt has {len(tokens)} tokens, but only {max(allowed, 0)} fit a context of {self.max_length}",
            )
        bos = tokens[:1] if tokens[0] == self.tokenizer.bos_token_id and allowed > 1 else []
        return bos + tokens[len(tokens) - allowed + len(bos) :]


def _clean_message(number: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _invalid(f"message {number} has no role")
    cleaned = {key: value for key, value in message.items() if value is not None}
    content = _plain(cleaned.get("content", "" if cleaned.get("tool_calls") else None))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise _invalid(f"message {number} has a content part that is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise _invalid(f"message {number} has no text content")
    return {**cleaned, "content": content}


def _plain(value: Any) -> Any:
    """Arrays, tensors and tuples as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | list) else value


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Integral) and not isinstance(item, bool) for item in value)


def _invalid(message: str) -> RowError:
    return RowError("invalid_row", message)
