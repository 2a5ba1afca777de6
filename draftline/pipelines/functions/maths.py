"""Compares a reply's final answer with a known one, by math-verify, after respelling what that would misread."""

import logging
import re
from decimal import Decimal

from math_verify import parse, verify

_DECIMALS = 6
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_WORD = re.compile(r"[^\W\d_]{3,}")
_RESPELLINGS = [
    (re.compile("\N{MINUS SIGN}"), "-"),
    (re.compile(r"(?<![\w$)}])-\\?[$€£](?=\d)"), "-"),  # -$3
    (re.compile(r"\A(?s:.*)^#### *(\S*\d)\s*\Z", re.MULTILINE), r"\1"),  # GSM8K's last line
    (re.compile(r"(?<![\w.)}])\.(?=\d)"), "0."),  # .5
    (re.compile(r"\banswer(?=\s+(?:is not|isn't|cannot|can't)\b)", re.IGNORECASE), "it"),  # a denial states none
]
_STATEMENT = re.compile(
    r"""
    \b(?P<final>final\s+)?answer [\s*]* (?:is\b|:|=) [\s*:]* (?:(?:about|approximately|therefore|thus),?\s+)?
    (?= [-+(]*[\d$€£\\] | [a-z]\s*= )                     # a value follows at once, and not more prose
    (?P<clause> (?:
        \$\$(?s:.*?)\$\$ | \\\[(?s:.*?)\\\] | \\\(.*?\\\) | \$[^$\n]*\$(?!\d)      # a formula, whole
        | ,?\s+(?:and|or)\s+(?=\$|\\\() | ,\s+(?=\$|\\\()                        # on to a further formula
        | (?! [.,;:!?]\**(?:\s|$) | (?<=[\w$%])\**\s+\( | \s(?:and|as|because|but|not|since|so|which)\b ) .
    )+ )
    """,
    re.IGNORECASE | re.VERBOSE,
)

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off


def answers_match(reply: str, gold: str) -> bool:
    """Runs with math-verify's time limits off, because they turn a slow comparison into false."""
    gold = _respelled(gold).rpartition("####")[2].strip().removesuffix(".")  # GSM8K's answer follows ####
    if not gold:
        raise ValueError("the gold answer is empty")
    decimals = _DECIMALS
    if _NUMBER.fullmatch(gold):
        decimals += max(0, -Decimal(gold).adjusted() - 1)  # or every tiny number would equal 0
        gold = f"{Decimal(gold):f}"  # 1e-05 would be read with Euler's number
    expected = parse(f"\\boxed{{{gold}}}", parsing_timeout=None)
    reply = _respelled(reply)
    found = parse(_stated_answer(reply), parsing_timeout=None) or parse(reply, parsing_timeout=None)
    if _WORD.fullmatch(gold) and not (found and gold.lower() in str(found[-1]).lower()):
        return False  # as products of letters, "eat" would equal "tea"
    return bool(verify(expected, found, float_rounding=decimals, timeout_seconds=None))


def _stated_answer(reply: str) -> str:
    """The last clause that states an answer, a final one if any is. Empty if there is none, or if an answer is boxed.

    math-verify would read on past the clause, and take 12 from "The answer is 10, because 7 + 5 = 12".
    """
    statements = [] if "\\boxed" in reply else list(_STATEMENT.finditer(reply))
    statements = [each for each in statements if each["final"]] or statements
    return f"Answer: {statements[-1]['clause']}" if statements else ""


def _respelled(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text
