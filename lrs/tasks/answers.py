"""Where a response states its final answer."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from lrs.tasks.numerals import respelled
from lrs.tasks.reasoning import final_part

MAX_STATEMENT = 4000
"""characters; with `MAX_STATEMENTS`, it keeps the time linear in a response's length"""
MAX_STATEMENTS = 12

_MARKER = re.compile(
    r"(?P<labelled>####|\banswer\**\"?\s?[:=\uff1a]|^A:|^[#* ]{0,8}(?:final )?answer\**$)|\banswer\s+is\b[\s*]{0,4}:?",
    re.IGNORECASE | re.MULTILINE,
)
_LINE = re.compile(
    r"(?:[\s:]|\*(?!$))*+(\$\$[^$]+\$\$|\\\[(?s:.+?)\\\]"
    r"|(?:[-•] .*\n)+[-•] .*|.*(?:\n+[Oo]r\b.*|\n-?\d[\d.]*$)*)",  # a list of bullets or numbers is one statement
    re.MULTILINE,
)
# What may stand between the boxes of one answer: "and y is", ", y =", "or". A correction or a next step may not.
_JOINED = re.compile(
    r"(?!.*\b(?:so|then|thus|hence|therefore|finally|rather|actually|no|not|wait|answer|total)\b)"
    r"(?:(?: ?\w+){0,2},? ?\(?\b(?:and|or)\b(?: [\w']+){0,4}|[,;]|[,;]? ?\w{1,3}(?= ?=| is))(?: ?[=:]| is)?",
    re.IGNORECASE,
)
_OTHER_GUESS = re.compile(r"[\s$*]{0,4}[,.]? ?\(?[Oo]r (?:[a-z]+ )?[$(]?(?:-?\d|[A-J]\b).{0,40}")
_EARLIER_GUESS = re.compile(r"(?:(?<![\w.^/])\d[\d.]*|\b[A-J])[$)]?,? or \$?\Z")


class Statement(NamedTuple):
    text: str
    form: Literal["enclosed", "labelled", "said", "prose"]
    """in a box or tag; after "Answer:" or "####"; after "the answer is"; the end of a response with none of these"""
    start: int = 0


class _Enclosure(NamedTuple):
    start: int
    end: int
    inside: slice


def after_reasoning(response: str) -> str:
    """The text after a thinking model's reasoning; nothing if the reasoning never ends."""
    return final_part(response) or ""


def json_object(response: str) -> dict[str, Any] | None:
    """The JSON object after any reasoning, with or without a code fence around it."""
    text = after_reasoning(response)
    try:
        return json.loads(text[text.index("{") : text.rindex("}") + 1], strict=False)
    except ValueError, RecursionError:
        return None


def _boxes(text: str) -> list[_Enclosure]:
    """The balanced boxes that hold no other, in one pass."""
    opened: list[re.Match[str]] = []
    found: list[_Enclosure] = []
    for token in re.finditer(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (first := opened.pop())["box"]:
            inside = slice(first.end(), token.start())
            if (not found or found[-1].end <= first.start()) and text[inside].strip():
                found.append(_Enclosure(first.start(), token.end(), inside))
    return found


def _tags(text: str) -> list[_Enclosure]:
    tags = re.finditer(r"<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)", text, re.DOTALL | re.IGNORECASE)
    return [_Enclosure(*tag.span(), slice(*tag.span(1))) for tag in tags]


def last_box(text: str) -> str | None:
    """With the boxes that are joined to it, as in "x is [2] and y is [3]"."""
    boxes = _boxes(text)
    return _joined(text, boxes).text if boxes else None


def _joined(text: str, enclosures: list[_Enclosure]) -> Statement:
    *earlier, first = enclosures[-MAX_STATEMENTS:]
    end, parts = first.end, [text[first.inside].strip()]
    joined = parts[0]
    for other in reversed(earlier):
        gap = text[other.end : first.start]
        if len(gap) > 80 or not _JOINED.fullmatch(gap := " ".join(respelled(gap).split())):
            break
        first, part = other, text[other.inside].strip()
        if part not in parts:
            parts.append(part)
            joined = part + (" or " if re.search(r"\bor\b", gap) else ", ") + joined
    if re.fullmatch(r"[\w.-]+", joined):  # beside a formula, "or 0.33" is its value rather than a second guess
        before = _EARLIER_GUESS.search(text, max(first.start - 40, 0), first.start)
        after = _OTHER_GUESS.match(text, end)
        joined = (before[0] if before else "") + joined + (after[0] if after else "")
    return Statement(joined[:MAX_STATEMENT], "enclosed", first.start)


def _marked(text: str) -> Iterator[Statement]:
    """The lines after "####", "Answer:" and "answer is", from the last."""
    for marker in reversed(list(_MARKER.finditer(text))[-MAX_STATEMENTS:]):
        found = _LINE.match(text, marker.end(), marker.end() + MAX_STATEMENT)
        assert found
        line = found[1].strip().removesuffix(".").strip("* ")
        # In Markdown, "####" also starts a heading.
        is_heading = marker[0] == "####" and re.match(r"[A-Za-z]{3}|\d\. [A-Z]", line) and found.end() < len(text)
        if line and not is_heading:
            yield Statement(line, "labelled" if marker["labelled"] else "said", found.start(1))


def statements(text: str) -> list[Statement]:
    """The places that may hold the final answer, the most binding first."""
    if tags := _tags(text):
        tag = _joined(text, tags)
        return [inner._replace(start=tag.start) for inner in statements(tag.text) if inner.form != "prose"] + [tag]
    marked, prose = list(_marked(text)), Statement(text[-MAX_STATEMENT:], "prose")
    if not (boxes := _boxes(text)):
        return [*marked, prose]
    box = _joined(text, boxes)
    # After a box, only a bare number or letter is a new answer: "this answer is right in all 3 cases" is a remark.
    is_bare = re.compile(r"-?\d[\d,./]*|\(?[A-J]\)?(?:[.):] .*)?|\([A-J]\) .*").fullmatch
    later = [line for line in marked if line.start > boxes[-1].end and is_bare(respelled(line.text))]
    return [*later, box, *(line for line in marked if line not in later), prose]
