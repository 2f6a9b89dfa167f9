"""Comparing the committed answer with the gold, by the gold's type: choice, number, expression or text."""

import re
import unicodedata
from typing import NamedTuple

from lrs.errors import LRSError
from lrs.tasks import reading
from lrs.tasks.answers import statements
from lrs.tasks.numerals import as_number, respelled, without_fonts
from lrs.tasks.symbolic import verifier

_FUNCTION = r"(?:and|or|pi|sqrt|ln|log|exp|sin|cos|tan|inf)\b"
# Dates, times and codes look like sums, ratios and products, but their order matters.
_CODE = re.compile(r"\d+([-/.])\d+\1\d+|\d\d?(?::[0-5]\d)+|\d+(?: \d+)+|[A-Za-z\d -]*[A-Z]-?\d[A-Za-z\d -]*")


class Match(NamedTuple):
    is_equal: bool | None
    """None for a time-out"""
    extracted: str | None


def as_letter(text: str) -> str | None:
    """The option that a gold answer such as `B`, `(B)` or `(B) 12` names."""
    match = re.fullmatch(r"\(?([A-J])[).]?|\(([A-J])\) .*", without_fonts(text).strip(), re.DOTALL)
    return match and (match[1] or match[2])


def plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .*$")


def _loose(text: str) -> str:
    """Also without fonts, quotation marks, a leading "the", and the spaces around punctuation."""
    text = unicodedata.normalize("NFC", text).replace("\u2019", "'")
    bare = plain(without_fonts(text)).strip("\"'`\u201c\u201d!.").removeprefix("the ")
    return re.sub(r" ?([^\w ]) ?", r"\1", bare or text)


def is_text(answer: str) -> bool:
    bare = without_fonts(answer).strip()
    if _CODE.fullmatch(bare) or not re.search(r"\w", bare):
        return True
    has_word = re.search(rf"(?<![\w\\])(?!{_FUNCTION})[^\W\d]{{2}}|[ap]\.m\b", bare)
    if re.search(r"[\\^=]|[\w)] ?[+*/<>] ?[\w(]", bare):
        return False
    return bool(has_word) or not re.search(r"[\d-]", bare)


def _symbolic(gold: str, found: str) -> Match:
    return Match(found == gold or verifier.equal(gold.strip("$"), found.strip("$")), found)


def by_choice(text: str, gold: str) -> Match:
    letter = as_letter(gold if len(gold) > 3 else gold.upper())
    if letter is None:
        raise LRSError(f"the choice grader needs gold letters from A to J; got {gold!r:.40}")
    found = stated_letter(text)
    return Match(found == letter, found)


def stated_letter(text: str) -> str | None:
    found = reading.letter(text)
    return found.parts[0] if found and len(found.parts) == 1 else None


def by_value(text: str, gold: str) -> Match:
    if text == gold:
        return Match(bool(text), text)
    if gold_number := as_number(gold):
        if not (found := reading.number(text)) or len(found.parts) > 1:
            return Match(False, found and str(found))
        if number := as_number(str(found)):
            return Match(number.equals(gold_number), str(found))
        return Match(False, str(found)) if is_text(str(found)) else _symbolic(gold_number.spelled(), str(found))
    # The gold may itself hold a full stop or an aside, so the whole statement is tried first.
    if _loose(whole := stated_text(text)) == _loose(gold) and (is_text(gold) or whole == gold):
        return Match(True, whole)
    if not (found := (reading.words if is_text(gold) else reading.formula)(text)):
        return Match(False, None)
    if is_text(gold) or (is_text(str(found)) and not re.search(r"\d", str(found))):
        return Match(_loose(str(found)) == _loose(gold), str(found))
    if (number := as_number(str(found))) and not number.is_percent and not re.search(r"[,/\\]", str(found)):
        return _symbolic(gold, number.spelled())  # math-verify takes the e of 1e-9 for Euler's number
    return _symbolic(*(side if side.isascii() else respelled(side) for side in (gold, str(found))))


def stated_text(text: str) -> str:
    return statements(text)[0].text


def by_exact_text(text: str, gold: str) -> Match:
    first = statements(text)[0]
    found = text if first.form == "prose" else first.text
    return Match(plain(found) == plain(gold), found)


def by_type(text: str, gold: str) -> Match:
    return (by_choice if as_letter(gold) else by_value)(text, gold)
