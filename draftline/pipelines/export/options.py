"""What `export` and `publish` are asked to write."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftline.errors import RefusedError, shortened
from draftline.pipelines.functions import DEFAULT_TIMEOUT_S

CONVERSATIONS = ("messages", "preference")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# The formats that each flag applies to, where that is not all of them.
_FORMATS_OF = {
    "by": ("preference",),
    "reply": CONVERSATIONS,
    "replies": CONVERSATIONS,
    "prompt": CONVERSATIONS,
    "unique": (*CONVERSATIONS, "table"),
    "column": ("jsonl", *CONVERSATIONS, "table"),
}


@dataclass(frozen=True)
class ExportOptions:
    """Each field is the flag of that name. `where`, `by`, `prompt` and the values of `column` are SQL."""

    format: str | None = None
    step: str | None = None
    where: str | None = None
    column: Mapping[str, str] = field(default_factory=dict)
    reply: str | None = None
    replies: str | None = None
    prompt: str | None = None
    by: str | None = None
    unique: bool = False
    functions: Sequence[str] = ()
    timeout_s: float = DEFAULT_TIMEOUT_S
    """From `--set functions.timeout_s`."""

    def check(self) -> None:
        """Refuses flags that do not go with the format."""
        for flag, formats in _FORMATS_OF.items():
            if getattr(self, flag) and self.format not in formats:
                raise RefusedError(f"--{flag} needs --format {' or '.join(formats)}", f"--{flag}")
        if self.format == "preference" and not self.by:
            raise RefusedError(
                "--format preference needs --by, the SQL value that ranks a prompt's replies, such as a judge's "
                "column; --by score ranks them by the writer's own likelihood, which says little about quality",
                "--by",
            )
        if self.format == "table" and not self.column:
            raise RefusedError("--format table needs a --column, such as --column answer=content", "--column")


def named_values(flag: str, given: Sequence[str], example: str) -> dict[str, str]:
    """Parses a repeated flag's `NAME=VALUE`s."""
    values: dict[str, str] = {}
    for each in given:
        name, _, value = (piece.strip() for piece in each.partition("="))
        if not (_NAME.fullmatch(name) and value):
            raise RefusedError(f"{flag} {shortened(each, 80)!r} needs a plain name and a value, as in {example}", flag)
        if name.lower() in map(str.lower, values):
            raise RefusedError(f"{flag} names {name} twice", flag)
        values[name] = value
    return values
