"""Which of a statement's candidate answers it stands by.

Denied mentions ("not 5") do not count, and those that are joined ("6 or 7") stay together, so that several guesses
never equal one answer.
"""

import re
from typing import NamedTuple

_DENIED = re.compile(
    r"(?:(?:\bnot|cannot|n['\u2019]t|\bnever|\bneither|\bnor)(?: be| equal(?: to)?)?|\binstead of|≠|!="
    r"|\b(?:rather|more|less|fewer|greater) than) (?:option |choice )?\Z",
    re.IGNORECASE,
)
_REJECTED = re.compile(r" (?:is|was|would be) (?:wrong|incorrect|false|not (?:right|correct|it|the answer))")
DOUBT = r"(?:and/)?or|vs|versus|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be"
_GAP = re.compile(
    rf"(?P<unit>(?: [a-z]+){{0,2}}?)[\s,;.?)]*(?:\(?(?:(?:but|though|although) )?(?:it )?(?P<doubt>{DOUBT})\b"
    r"(?: [a-z']+){0,4}|(?P<and>and|to|&))?(?:[\s,(/|]|(?<=\n)[-*•])*(?:\b[A-Z] ?= ?)?",
    re.IGNORECASE,
)
_COMPOUND = re.compile(r" (?:hours?|minutes?|dollars?|feet|foot) (?:and )?\d+ (?:minute|second|cent|inch)")


class Mention(NamedTuple):
    text: str
    start: int
    end: int


class Reading(NamedTuple):
    parts: list[str]
    is_guess: bool = False
    """whether the parts are alternatives"""

    def __str__(self) -> str:
        return (" or " if self.is_guess else ", ").join(self.parts)


def affirmed(text: str, mentions: list[Mention]) -> list[Mention]:
    return [
        mention
        for mention in mentions
        if "=" in text[mention.start : mention.end]
        or not (_DENIED.search(text, max(mention.start - 30, 0), mention.start) or _REJECTED.match(text, mention.end))
    ]


def with_neighbours(text: str, mentions: list[Mention], index: int, is_prose: bool) -> Reading:
    """The picked mention, and the run of others that is listed with it."""

    def link(left: int) -> re.Match[str] | None:
        first, second = mentions[left : left + 2]
        gap = _GAP.fullmatch(text, first.end, second.start) if second.start - first.end < 60 else None
        if not gap or _COMPOUND.match(text, first.end):
            return gap
        if gap[0] == " " and re.match(r"-[a-z]| (?:st|nd|rd|th)\b", text[second.end :]):
            return None  # "2 8-packs"
        if gap["unit"] and not text.startswith(gap["unit"], second.end):
            # With another unit it is the same amount again, or another thing: "2 hours or 120 minutes".
            return gap if gap["doubt"] and not re.match(r" [a-z]", text[second.end :]) else None
        # Without "or", a full stop parts two sentences. In prose, so does a line's end, and "to" ends a change.
        parted = r"[.?]|\n|[a-z] /|\bto\b|^[ (]+$|[a-z] $(?<!and )" if is_prose else r"\.|^[a-z ]*\($|[a-z] /"
        # Nor is a calculation an item of a list: "of the 50, 50 - 35 = 15 are left", or "4 g = 4".
        is_working = re.match(
            r"[^=]*\d[^=]*=" if gap[0].strip() and not is_prose else r"[^=]*=", text[second.start : second.end]
        )
        return gap if gap["doubt"] or not (is_working or re.search(parted, gap[0])) else None

    first = last = index
    gaps = []
    while first > 0 and (gap := link(first - 1)):
        first -= 1
        gaps.append(gap)
    while last < len(mentions) - 1 and (gap := link(last)):
        last += 1
        gaps.append(gap)
    if is_prose and len(gaps) == 1 and not (gaps[0]["doubt"] or gaps[0]["and"]):
        first = last = index  # "On day 3, 12 are left"
    parts = list(dict.fromkeys(mention.text for mention in mentions[first : last + 1]))
    return Reading(parts, any(gap["doubt"] for gap in gaps))
