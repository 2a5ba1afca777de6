"""A stand-in for each family's tokenizer: a small chat template that writes the family's published markers."""

from functools import cache

from draftline.configs import DecodingConfig
from draftline.decoding.stops import Stops
from draftline.decoding.types import Candidate, Result
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import CLOCK, TIDE, describe, make_tokenizer, spelled, user


def template(call="", *, around=("", ""), between="", think=None, asks="", opens=""):
    """`call` writes the function `f` of the call `c`. `asks` follows the tools, and `opens` ends the prompt."""
    reasoning = (
        think and f"{{% if m.reasoning_content %}}{think[0]}{{{{ m.reasoning_content }}}}{think[1]}{{% endif %}}"
    )
    calls = call and (
        "{% if m.tool_calls %}" + around[0] + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}" + between + "{% endif %}" + call + "{% endfor %}" + around[1] + "{% endif %}"
    )
    return (
        "{% if tools %}<|im_start|>{{ tools | tojson }}" + asks + "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}:" + (reasoning or "") + "{{ m.content }}" + calls
        + "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:" + opens + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")  # fmt: skip


def each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


THINK = ("<think>", "</think>")
AS_JSON = "{{ f | tojson }}"
VALUE = "{{ value if value is string else value | tojson }}"
NINE = "{% if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('an id has nine characters') }}{% endif %}"
MISTRAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SHIPPED = {
    "start_anchor": "<|im_start|>assistant:",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|speak|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|use\|>(?P<name>\w+)\n",
            "close_pattern": r"\n<\|used\|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}
# The arguments of `make_tokenizer`. `special` markers are left out of a reply's text, and `markers` are not.
FAMILIES = {
    "qwen3": {},
    "qwen3.5": {
        "template": template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            think=THINK,
            opens="{% if opens_thinking %}<think>\n{% endif %}",
        )
    },
    "granite3.1": {"template": template(asks="Use <|tool_call|>."), "special": ["<|tool_call|>"], "markers": []},
    "granite3.3": {"template": template(asks="<|tool_call|> <think></think> <response></response>"), "markers": []},
    "granite4": {"template": template(f"<tool_call>\n{AS_JSON}\n</tool_call>", between="\n")},
    "llama3": {
        "template": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', asks="ipython"),
        "special": ["<|python_tag|>"],
        "markers": [],
    },
    "gemma4": {
        "template": template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + each_argument("{{ key }}:{{ value | tojson | replace('\"', '<|\"|>') }}{{ '' if loop.last else ',' }}")
            + "}<tool_call|>",
            think=("<|channel>thought\n", "<channel|>"),
        ),
        "special": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        "markers": [],
    },
    "gpt-oss": {
        "template": HARMONY,
        "special": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
        "markers": [],
    },
    "mistral-nemo": {
        "template": template(NINE + "{{ dict(f, id=c.id) | tojson }}", around=("[TOOL_CALLS][", "]"), between=", "),
        "special": MISTRAL[:1],
        "markers": [],
    },
    "mistral-small": {
        "template": template(NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        "special": MISTRAL[:3],
        "markers": [],
    },
    "ministral": {
        "template": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", think=MISTRAL[3:]),
        "special": MISTRAL,
        "markers": [],
    },
    "glm": {
        "template": template(
            "\n<tool_call>{{ f.name }}\n"
            + each_argument("<arg_key>{{ key }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
            + "</tool_call>",
            think=THINK,
        ),
        "special": ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    },
    "nemotron": {
        "template": template(
            AS_JSON,
            around=("<TOOLCALL>[", "]</TOOLCALL>"),
            between=", ",
            opens="{% if opens_thinking %}<think>\n{% else %}<think></think>{% endif %}",
        ),
        "markers": [],
    },
    "seed-oss": {
        "template": template(
            "\n<seed:tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ key }}>{{ value }}</parameter>\n")
            + "</function>\n</seed:tool_call>",
            think=("<seed:think>", "</seed:think>"),
        ),
        "markers": [*THINK, "<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>"],
    },
    "minimax-m1": {
        "template": template(AS_JSON + "\n", around=("<tool_calls>\n", "</tool_calls>"), asks="ai_setting="),
        "markers": [],
    },
    "minimax-m2": {
        "template": template(
            '<invoke name="{{ f.name }}">\n'
            + each_argument('<parameter name="{{ key }}">' + VALUE + "</parameter>\n")
            + "</invoke>\n",
            around=("<minimax:tool_call>\n", "</minimax:tool_call>"),
            think=THINK,
        ),
        "markers": [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
    },
    "shipped": {
        "template": template(
            "<|use|>{{ f.name }}" + each_argument("\n{{ key }}: {{ value }}") + "\n<|used|>",
            think=("<|muse|>", "<|speak|>"),
        ),
        "special": ["<|muse|>", "<|speak|>", "<|use|>", "<|used|>"],
        "response_template": SHIPPED,
    },
}
UNKNOWN = {
    "plain": {"template": template(), "markers": []},
    "strange calls": {"template": template("<run>{{ f.name }}({{ f.arguments }})</run>", think=THINK)},
    "misleading calls": {"template": template("<tool_call>{{ f.name }}({{ f.arguments }})</tool_call>")},
    "strange reasoning": {"template": template(think=("<ponder>", "</ponder>")), "markers": []},
}


@cache
def checkpoint_of(name, kind="byte_level"):
    return describe(make_tokenizer(kind, **(FAMILIES | UNKNOWN)[name]), 2048)


@cache
def family(name, kind="byte_level"):
    checkpoint = checkpoint_of(name, kind)
    return checkpoint, PromptEncoder(checkpoint), ReplyParser(checkpoint)


def parse(name, kind, said, *, reason="stop", messages=None, decoding=None, **options):
    """The parts of a reply, which must be the same when it is streamed a token at a time, and when parsed again."""
    checkpoint, encoder, parser = family(name, kind)
    options = ChatOptions(**{"tools": [TIDE, CLOCK] if name in FAMILIES else None} | options)
    request = encoder.request("0", messages or [user("Is <think> a tag?")], decoding or DecodingConfig(), None, options)
    tokens = spelled(checkpoint.tokenizer, said) + [checkpoint.tokenizer.eos_token_id] * (reason == "stop")
    text = Stops(request, checkpoint).text(tokens)
    stale = {"reasoning": "old", "content": "old", "tool_calls": [{"name": "old", "arguments": "{}"}]}
    stored = Candidate("0", 0, text, tokens, [], None, 0, 0, reason, request.prompt_token_ids, **stale)
    result = parser.finish(request, Result("0", [stored]))
    [candidate] = result.candidates
    assert (candidate.text, result.prompt_options) == (text, request.prompt_options)
    if stream := parser.stream(request):
        pieces = [stream.push([token]) for token in tokens[:-1]] + [stream.push(tokens[-1:], reason)]
        assert "".join(piece.reasoning for piece in pieces) == (candidate.reasoning or "")
        assert "".join(piece.content for piece in pieces) == candidate.content
        assert [call for piece in pieces for call in piece.tool_calls] == (candidate.tool_calls or [])
    return candidate.reasoning, candidate.content, candidate.tool_calls
