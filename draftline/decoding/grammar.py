"""Structured output: `json_schema`, `regex` and `choices` as llguidance grammars, which begin after any reasoning."""

import json
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLTokenizer

from draftline.configs import DecodingConfig
from draftline.configs.limits import check_limit
from draftline.decoding.grammar_trial import find_problem
from draftline.decoding.matcher import Matcher, Phase
from draftline.decoding.schemas import make_enforceable
from draftline.decoding.thinking import Markers, Thinking, rules_before_answer
from draftline.decoding.types import Request
from draftline.errors import RefusedError, shortened

if TYPE_CHECKING:
    from draftline.models.checkpoint import Checkpoint

# Unbounded whitespace lets a model loop until max_tokens. It is confined to the separators, because older
# llguidance lets a `whitespace_pattern` repeat. These also override a schema's own `x-guidance`.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": r",[\x20\x0A]{0,16}",
    "key_separator": ": ?",
    "lenient": False,
}
# llguidance's advice names options that our users cannot set.
_OWN_ADVICE = {
    "coerce_one_of": "the branches of a oneOf may overlap; use anyOf, or tag each and name the tag in a discriminator",
    "initial_lexer_fuel": "it is too complex; simplify it",
}


def grammar_of(decoding: DecodingConfig) -> str | None:
    """The constraint in llguidance's form, known to be safe to compile. Raises `RefusedError` for a bad one."""
    match field := decoding.constraint_field:
        case None:
            return None
        case "json_schema":
            return _checked(field, _schema_text(decoding.json_schema))
        case "choices":
            alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in decoding.choices or ())
            return _checked(field, f"start: CHOICE\nCHOICE: {alternatives}")
        case _:
            return _checked(field, decoding.regex if field == "regex" else decoding.tool_grammar)


def json_rule(schema: dict[str, Any], field: str = "tools") -> str:
    """Translates `schema` to the body of a Lark rule, which is tried with its whole grammar. Raises `RefusedError`."""
    try:
        check_limit("json_schema", schema)
        return _rule(_translated("json_schema", _schema_text(schema)))
    except ValueError as error:
        raise _refusal(field, str(error)) from None


def constraint_rule(decoding: DecodingConfig) -> str | None:
    """The constraint as the body of a Lark rule, or None if there is none. Raises `RefusedError`."""
    grammar = grammar_of(decoding)
    return grammar and _rule(grammar)


class Grammars:
    """Compiles each grammar once for a model's vocabulary. Any thread may use it."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint = checkpoint
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def start(self, request: Request) -> Matcher | None:
        """Where the request's output begins, if it has a grammar or a budget. Raises `RefusedError`."""
        decoding = request.decoding
        phase, thinking = self._opening(request)
        if (source := grammar_of(decoding)) is None:
            return Matcher(None, None, phase, thinking, decoding.max_thinking_tokens) if thinking else None
        grammar = self._compiled(self._after_reasoning(request) or source).deep_copy()
        if grammar.is_error():
            raise _refusal(decoding.constraint_field, grammar.get_error().partition("<state>")[0])
        return Matcher(grammar, decoding.constraint_field, phase, thinking, decoding.max_thinking_tokens)

    def lark_for(self, request: Request) -> str | None:
        """What `start`'s matcher enforces as one Lark grammar, for an engine that applies llguidance by itself.

        None if reasoning plays no part, so that `grammar_of` says it all. Unlike the matcher, it allows one block of
        reasoning, which EOS cannot end.
        """
        _, thinking = self._opening(request)
        if thinking is None:
            return self._after_reasoning(request)
        markers, budget = thinking.markers, request.decoding.max_thinking_tokens
        eos = sorted(self._checkpoint.eos_token_ids)
        rest = f"<[{markers.close}]>"
        if budget != 0:
            repeat = "*" if budget is None or budget >= self._checkpoint.max_length else f"{{0,{budget}}}"
            rest = f"{_token_set('^', markers.close, *eos)}{repeat} {rest}"
        if (answer := constraint_rule(request.decoding)) is None:
            answer = f"{_token_set('^', markers.open, *eos)}*"
        else:
            rest += f" {_token_set('', *sorted(markers.line_breaks))}?" if markers.line_breaks else ""
        reasoning = rest if thinking.inside else f"(<[{markers.open}]> {rest})?"
        return f"start: {reasoning} answer\nanswer: {answer}\n"

    def _after_reasoning(self, request: Request) -> str | None:
        """One grammar for the reasoning and the answer, where no single token ends the reasoning."""
        if (source := grammar_of(request.decoding)) is None:
            return None
        checkpoint, is_call = self._checkpoint, request.decoding.tool_grammar is not None
        prompt = request.prompt_token_ids
        rules = rules_before_answer(checkpoint.tokenizer, prompt, checkpoint.eos_token_ids, is_call=is_call)
        return rules and f"{rules}\nanswer: {_rule(source)}\n"

    def _opening(self, request: Request) -> tuple[Phase, Thinking | None]:
        decoding = request.decoding
        follows = decoding.constrained or (decoding.max_thinking_tokens is not None and decoding.strategy != "score")
        if not follows or not (markers := Markers.find(self._checkpoint.tokenizer)):
            return Phase.ANSWER, None
        last = markers.last_in_turn(request.prompt_token_ids)
        if last == markers.open or not decoding.constrained:
            return Phase.FREE, Thinking(markers, inside=last == markers.open)
        return (Phase.ANSWER, None) if last == markers.close else (Phase.START, Thinking(markers, inside=False))

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit its work
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        checkpoint = self._checkpoint
        try:
            return LLTokenizer(
                checkpoint.tokenizer.backend_tokenizer.to_str(),
                n_vocab=max(checkpoint.vocab_size, len(checkpoint.tokenizer)),
                eos_token=sorted(checkpoint.eos_token_ids),
            )
        except ValueError as error:
            raise RefusedError(f"structured output does not support this model's tokenizer: {error}") from None


def _schema_text(schema: Any) -> str:
    try:
        return json.dumps(schema, default=str)
    except (TypeError, ValueError) as error:  # a key that JSON has no form for
        raise _refusal("json_schema", str(error)) from None


def _checked(field: str, source: Any) -> str:
    grammar, problem = _tried(field, source)
    if problem:
        raise _refusal(field, problem)
    return grammar


@lru_cache(maxsize=256)
def _tried(field: str, source: str) -> tuple[str, str]:
    """The grammar and its problem, so that a refusal is cached too."""
    try:
        grammar = _translated(field, source)
    except ValueError as error:
        return "", str(error)
    # A tool grammar names token ids, which only the model's own vocabulary has.
    return grammar, find_problem(grammar, run=field != "tool_choice")


def _translated(field: str, source: str) -> str:
    if field == "json_schema":
        make_enforceable(schema := json.loads(source))
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_JSON_OPTIONS)
    return LLMatcher.grammar_from_regex(source) if field == "regex" else LLMatcher.grammar_from_lark(source)


def _rule(grammar: str) -> str:
    """A whole grammar as the body of a Lark rule."""
    if grammar.startswith("{"):
        (inner,) = json.loads(grammar)["grammars"]
        if not inner.get("lark_grammar"):
            return f"%json {json.dumps(inner['json_schema'])}"
        grammar = inner["lark_grammar"]
    return f"%lark {{\n{grammar}\n}}"


def _token_set(negation: str, *tokens: int) -> str:
    return f"<[{negation}{','.join(map(str, tokens))}]>"


def _refusal(field: str | None, problem: str) -> RefusedError:
    problem = next((advice for option, advice in _OWN_ADVICE.items() if option in problem), problem)
    words = (shortened(word, 60) for word in problem.split())  # it quotes the whole source before the cause
    return RefusedError(f"{field} cannot be used: {shortened(' '.join(words), 300)}", field)
