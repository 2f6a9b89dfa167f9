"""The ways of spelling one number, in plain text and LaTeX."""

import re
import unicodedata
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 400
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = "|".join(SCALES)
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())} | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_WORD = rf"(?:{'|'.join(_WORDS)})\b"
_IN_WORDS = re.compile(
    rf"(?<!the )(?<!this )(?<!no )\b{_WORD}(?:[ -](?:{_WORD}|(?:{_SCALE})\b(?: and(?= {_WORD}))?))*+"
    r"(?![ -](?:of|and a|point|hal(?:f|ves)|thirds?|quarters?|\w{3,5}ths?(?<!month)(?<!months))\b)",
    re.IGNORECASE,
)

_DIGITS = (
    r"(?P<spaced>\d{1,3}(?:[ '\u2019_]\d{3})+(?![\d-])(?:[.,]\d+)?)"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?:"
    r"(?:(?P<whole>\d+)(?: and | |(?=\\)))?(?:\\frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}|(?P<over>\d+)/(?P<under>\d+))"
    rf"|(?:{_DIGITS})(?:[eE](?P<e>[-+]?\d{{1,3}})| ?[*x] ?10 ?\^ ?[{{(]?(?P<power>[-+]?\d{{1,3}})[}})]?)?"
    rf")(?!\d)(?P<scales>(?: ?(?i:{_SCALE})s?\b)*)(?P<percent> ?%)?"
)
UNSIGNED = re.sub(r"\?P<\w+>", "?:", _NUMBER.pattern.removeprefix("(?P<sign>[-+]?)"))
"""the pattern of a number, for use inside others"""

_UNIT = r"(?:[kcm]?[mgl]|[hs]|lbs?|oz|ft|in|yd|mi|mph|min|sec|hrs?|st|nd|rd|th|(?!sqrt)[a-z]{4,})"
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\b[Nn]egative (?=\d)|(?:^|(?<= is ))minus (?=\d)", "-"),
        (r"([$€£]\d[\d.,]*)[kK]\b(?!\$)", r"\1 thousand"),
        (r"([$€£]\d[\d.,]*)M\b(?!\$)", r"\1 million"),
        (r"([$€£]\d[\d.,]*)(?:B|bn)\b(?!\$)", r"\1 billion"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)\{,\}(?=\d{1,2}(?![\d{]))", "."),
        (r"\{,\}", ","),
        (r"\\!|\\(?:left|right|displaystyle|boxed|euro|pounds)(?![a-z])|\\?[$€£¥₹]|\\[()\[\]]|`", ""),
        (r"\^\{?\\circ\}?|\\degree|°", " "),
        (r"\\[,;: ]|\\q?quad|~|[^\S\n]", " "),
        (r" +", " "),
        (r"\\%|(?<=\d) ?per ?cent\b", "%"),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\*\*|__", ""),
        (r"\\(?:times|cdot)(?![a-z])|[\u00d7·⋅]", "*"),
        (r"\\div(?![a-z])|[÷\u2044]", "/"),
        (r"\\approx|≈", "="),
        (r"[\u2212\u2013]", "-"),
        (r" ?π", r"\\pi "),
        (r"√\(?(\d+)\)?", r"\\sqrt{\1}"),
        (r"(?<=\d) ?pi\b", r"\\pi "),
        (r"(?<=\d) squared\b", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        (r"(?<=\d) and a half\b", " 1/2"),
        (rf"(?<=\d) ?({_UNIT}(?:/[a-z]+)?)\b(?: ?\^\{{?-?[123]\}}?)?", r" \1"),
    )
]


class Number(NamedTuple):
    value: Fraction
    is_percent: bool = False

    def equals(self, gold: Number) -> bool:
        """A percent sign on one side alone may be a unit (25) or a hundredth (0.25)."""
        pairs = [(self.value, gold.value)]
        if self.is_percent != gold.is_percent:
            pairs.append((self.value / 100, gold.value) if self.is_percent else (self.value, gold.value / 100))
        # Six decimals, as in math-verify, but never a large share of a small answer.
        return any(abs(ours - theirs) <= min(Fraction(1, 10**6), abs(theirs) / 10**4) for ours, theirs in pairs)

    def spelled(self) -> str:
        """One spelling for each value: digits if they end, else a fraction."""
        if 10**30 % self.value.denominator:
            return str(self.value)
        return format(Context(prec=4 * MAX_DIGITS).divide(Decimal(self.value.numerator), self.value.denominator), "f")


def without_fonts(text: str) -> str:
    """`\\text{...}` and its kin give way to their content."""
    for _ in range(2):  # such as \textbf{\text{A}}
        text = re.sub(
            r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it|sf)|mbox|operatorname) ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 ", text
        )
    return re.sub(r"(?<=[A-Za-z])\\[ ,;](?=[A-Za-z])", " ", text)


def respelled(text: str) -> str:
    """Without markup or currency signs, and with one spelling for each sign."""
    text = re.sub(r"[⁰¹²³⁴-⁹⁻⁺]+", lambda found: f"^{{{found[0].translate(_RAISED)}}}", without_fonts(text))
    text = unicodedata.normalize("NFKC", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip()


def with_digits(text: str) -> str:
    """Numbers in words, such as "twenty-one", become digits."""

    def digits(found: re.Match[str]) -> str:
        total = group = 0
        for word in re.findall(r"\w+", found[0].casefold())[:30]:
            group = group * SCALES.get(word, 1) + _WORDS.get(word, 0)
            if SCALES.get(word, 0) > 100:
                total, group = total + group, 0
        return str(total + group)

    return _IN_WORDS.sub(digits, text)


def as_number(text: str) -> Number | None:
    """The value of a text that is one number, with any currency sign and unit."""
    if len(text) > MAX_DIGITS:
        return None
    bare = respelled(text)
    found = _NUMBER.match(bare)
    # A lone letter is a variable unless it is a usual unit; "3 p.m." and "44 BC" are more than their numbers.
    unit = r"(?: (?!(?i:or|and|to|[ap]m|bce?|ad)\b)(?:[A-Za-z/]{2,}|[mgslhCFKLN])\b){0,3}(?: \([A-Za-z][^()\d]+\))?\.?"
    if not found or not re.fullmatch(unit, bare[found.end() :]):
        return None
    if found["spaced"] or found["digits"]:
        digits = re.sub(r"[^\d.]", "", found["digits"] or found["spaced"].replace(",", "."))
        value = Fraction(digits) * Fraction(10) ** int(found["e"] or found["power"] or 0)
    elif under := int(found["bottom"] or found["under"]):
        value = Fraction(int(found["top"] or found["over"]), under)
        if found["whole"] and not 0 < value < 1:
            return None
        value += int(found["whole"] or 0)
    else:
        return None
    for scale in re.findall(_SCALE, found["scales"].casefold()):
        value *= SCALES[scale]
    return Number(-value if found["sign"] == "-" else value, bool(found["percent"]))
