"""The one number, letter, formula or text that a response commits to."""

import re
from collections.abc import Callable

from lrs.tasks.answers import MAX_STATEMENT, Statement, statements
from lrs.tasks.mentions import DOUBT, Mention, Reading, affirmed, with_neighbours
from lrs.tasks.numerals import UNSIGNED, as_number, respelled, with_digits, without_fonts

_REFUSAL = re.compile(r"\b(?:cannot|can't|not|unknown|unclear|unsure|undetermined|impossible|none)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])(?<!\b[MD]r)(?<!Mrs)(?<!\b[MS][st])[.!?]\s+(?![Oo]r\b)|\n+(?![Oo]r\b)")
_REASON = r",? (?:because|since|as|which|where)\b"

_PIECE = (
    rf"(?:{UNSIGNED}|\\(?!begin|end)[A-Za-z]+ ?|\{{ ?| ?\}}|[()_]|(?<=\d)[a-z]{{1,3}}\b|sqrt"
    r"|(?<![A-Za-z'])(?!a [a-z])[a-z](?![A-Za-z']))"
)
_SIGN = r"(?: ?[-+*/^=<>≤≥±] ?-?| x |(?<=\d):(?=\d)| (?=\\[A-Za-z]))"
_QUANTITY = re.compile(rf"(?:(?<![\w)}}])-|[<>≤≥±] ?)?{_PIECE}(?:{_SIGN}?{_PIECE})*+")
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\\$|[^$\n])++)\$|\\\((.{1,400}?)\\\)|\\\[(.{1,400}?)\\\]", re.DOTALL
)
# "I" and "A" are also words, unless what follows could not follow the word.
_LETTER = re.compile(
    r"[(\[] ?([A-Ja-j]) ?[)\]]|(?<![\w'\u2019^])(?<!N/)"
    r"(?![AI] (?!(?i:or|and|is|because|since)\b)(?:[a-z]|[A-Z]{2}))"
    r"([A-J])(?![\w'\u2019^]| ?=|\.\w|-\w)"
)


def _first_reading(text: str, read: Callable[[Statement], Reading | None]) -> Reading | None:
    """From the most binding statement that has one. A statement that gives none hides the working before it."""
    for statement in statements(text):
        if reading := read(statement):
            return reading
        if statement.form == "labelled" or (statement.form == "said" and _REFUSAL.search(statement.text)):
            return read(Statement(text[statement.start :][-MAX_STATEMENT:], "prose"))
    return None


def _quantities(text: str) -> list[Mention]:
    """Numbers, and the formulas that they are part of. An equation stands for its last side."""
    mentions = []
    for found in _QUANTITY.finditer(text):
        side = found[0].rpartition("=")[2].rstrip("({_ ").lstrip("_ ")
        for opening, closing in ("()", "{}"):  # those of the sentence around it
            unclosed = side.count(opening) - side.count(closing)
            side = side.removeprefix(opening * unclosed).removesuffix(closing * -unclosed).strip()
        side = re.sub(r"^\(([^()]*)\)$|(?<=\d)/[a-z]$", r"\1", side)
        if re.search(r"\d|\\pi", side):
            mentions.append(Mention(side, found.start(), found.start() + len(found[0].rstrip())))
    return affirmed(text, mentions)


def _number(statement: Statement) -> Reading | None:
    text = respelled(statement.text)
    if statement.form == "enclosed" and not re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|[,;\n]|^[\d. ]+ \d", text):
        return Reading([text.rpartition("=")[2].strip().removesuffix(".")])
    if statement.form != "prose" and not re.search(r"\d", text):
        text = with_digits(text)
    if not (mentions := _quantities(text)):
        return Reading([text]) if statement.form == "enclosed" else None
    if statement.form == "prose":
        return with_neighbours(text, mentions, len(mentions) - 1, is_prose=True)
    # A statement that opens with a number ends with its clause. Any other may work towards its last equation.
    clause = re.compile(rf"{_REASON}|[,;.!] (?!so\b|[Ss]o,? )[A-Za-z]| \((?![^()]*\) ?[-+*/=])").search(
        text, mentions[0].end
    )
    equals = text.rfind("=", 0, clause.start() if clause and mentions[0].start == 0 else len(text))
    index = next((index for index, mention in enumerate(mentions) if mention.end > equals), 0)
    # A correction after it is the last word: "5. No wait, it is 6."
    for correction in re.finditer(r"\b(?:no|wait|actually|sorry|i mean)\b[^\d.]{0,24}", text, re.IGNORECASE):
        if re.search(r"[,.!] \Z", text[: correction.start()]) and re.search(r"(?:,|\bis|'s|mean) ?$", correction[0]):
            index = next((later for later, mention in enumerate(mentions) if mention.end > correction.end()), index)
    reading = with_neighbours(text, mentions, index, is_prose=False)
    if statement.form == "enclosed" and "=" not in text and len(reading.parts) == 1 and mentions[0].start > 0:
        return Reading([mention.text for mention in mentions])  # nothing says which of a box's numbers is meant
    return reading


def _is_restated(first: str, second: str) -> bool:
    """Such as "1/2 or 50%", and "1/3 or 0.33"."""
    ours, theirs = as_number(first), as_number(second)
    if not (ours and theirs):
        return False
    places = len(decimals[1]) if (decimals := re.fullmatch(r"-?\d*\.(\d+)", second)) else None
    is_fraction = "/" in first or "frac" in first
    return ours.equals(theirs) or bool(is_fraction and places and round(ours.value, places) == theirs.value)


def number(text: str) -> Reading | None:
    reading = _first_reading(text, _number)
    if reading and all(_is_restated(reading.parts[0], other) for other in reading.parts[1:]):
        return Reading(reading.parts[:1])
    return reading


def _letter(statement: Statement) -> Reading | None:
    text = respelled(statement.text)
    if re.fullmatch(r"(?:option |choice )?[a-j][.)]?", text, re.IGNORECASE):
        return Reading([text.rstrip(".)")[-1].upper()])
    found = [Mention((match[1] or match[2]).upper(), *match.span()) for match in _LETTER.finditer(text)]
    mentions = affirmed(text, found)
    if statement.form == "prose":
        mentions = _letters_in_prose(text, mentions)
    elif statement.form == "enclosed" and re.search(r"[=^\\]", text) and mentions and mentions[0].start > 0:
        return None  # a symbol in a formula
    if not mentions:
        return None
    # An option's own text may stand between two guesses: "(A) 12 or (B) 13".
    sentence = _SENTENCE_END.split(text[mentions[0].start :])[0]
    doubt = re.compile(rf"\b(?:{DOUBT})\b(?: [a-z]+){{0,2}} \Z", re.IGNORECASE)
    others = [
        m.text for m in mentions if m.start - mentions[0].start < len(sentence) and doubt.search(text, 0, m.start)
    ]
    parts = with_neighbours(text, mentions, 0, is_prose=False).parts
    return Reading(list(dict.fromkeys(parts + others)), bool(others))


def _letters_in_prose(text: str, mentions: list[Mention]) -> list[Mention]:
    """Those of a last sentence that concludes with one; else the only option that the text names."""
    start = max((end.end() for end in _SENTENCE_END.finditer(text)), default=0)
    last = [mention for mention in mentions if mention.start >= start]
    concludes = r"\b(?:(?:option|choice|it) is|it's|so|thus|therefore|choose|pick|go with)\W*(?:option |choice )?\Z"
    if last and re.search(concludes, text[start : last[0].start], re.IGNORECASE):
        return last
    named = [
        mention
        for mention in mentions
        if re.match(r"\([A-J]", text[mention.start : mention.end])
        or (lead := text[max(mention.start - 8, 0) : mention.start]).casefold().endswith(("option ", "choice "))
        or (re.search(r"(?:^|\n)\W*\Z", lead) and re.match(r"[.):]|\W*\Z|,? or ", text[mention.end :]))
    ]
    only = len({mention.text for mention in named}) == 1
    return [mention for mention in mentions if mention.start >= named[-1].start] if only else []


def letter(text: str) -> Reading | None:
    return _first_reading(text, _letter)


def _formula(statement: Statement) -> Reading | None:
    text = statement.text
    spans = [Mention(span[span.lastindex or 0].strip(), *span.span()) for span in _FORMULA.finditer(text)]
    if statement.form == "enclosed" and not (spans and _FORMULA.match(text)):
        return Reading([text.removesuffix(".")])
    if mentions := affirmed(text, spans):
        is_prose = statement.form == "prose"
        return with_neighbours(text, mentions, len(mentions) - 1 if is_prose else 0, is_prose)
    return None if spans else _words(statement)


def formula(text: str) -> Reading | None:
    return _first_reading(text, _formula)


def _words(statement: Statement) -> Reading | None:
    """The statement without the reason or aside that follows it."""
    sentences = _SENTENCE_END.split(without_fonts(statement.text).strip())
    text = sentences[-1] if statement.form == "prose" else sentences[0]
    text = re.sub(r"^not .*?\b(?:it is|it's|but) ", "", text)
    aside = rf"{_REASON}.*|, [a-z]+(?: [^ ,]+){{2,}}\Z|(?<=[a-z]) \([a-z].*\)\Z|(?i:(?<=^yes)|(?<=^no)), (?!no|yes).*"
    if (found := re.search(aside, text)) and not re.search(rf"\b(?:{DOUBT})\b|^, and", found[0], re.IGNORECASE):
        text = text[: found.start()]
    if statement.form == "prose":
        text = re.split(r"\b(?:is|are|was|[Ii]t's) ", text)[-1]
    text = " ".join(text.removesuffix(".").strip("* ").split())
    return Reading([text]) if text else None


def words(text: str) -> Reading | None:
    return _first_reading(text, _words)
