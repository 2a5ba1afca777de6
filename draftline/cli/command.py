"""A command that refuses a flag given twice. Otherwise the last value would win, and the first would be lost."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from draftline.errors import RefusedError


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(given).items():
            if count > 1 and not parameter.multiple:
                raise RefusedError(f"{parameter.opts[0]} is given more than once, and takes one value")
        return super().parse_args(ctx, args)
