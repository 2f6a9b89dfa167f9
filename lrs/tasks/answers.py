"""Finding the final answer in a response."""

import json
import re
from fractions import Fraction
from typing import Any

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)}}])-\$?)?(?:\\[dt]?frac\{{(?P<over>\d+)\}}\{{(?P<under>\d+)\}}|"
    rf"(?P<whole>{_UNSIGNED})(?P<exponent>[eE][-+]?\d{{1,3}}\b)?(?:/(?P<divisor>\d+)(?!\.\d))?)"
)
_MARKER = re.compile(r"####|\banswer(?:\s+is\b[\s*]{0,4}:?|\**\s?:)|^A:", re.IGNORECASE | re.MULTILINE)
_MATHS = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\\$|[^$\n])++)\$|\\\((.{1,400}?)\\\)|\\\[(.{1,400}?)\\\]", re.DOTALL
)
_LETTER = r"(?:\\text(?:bf)?\{)?[\s*$(\[]{0,6}([A-J])(?![\w'])"
_SYMBOLIC = re.compile(r"\\(?![$%])|[\^_<>+*]|(?<![A-Za-z])(?:pi|sqrt|ln|log|sin|cos|tan|not)(?![A-Za-z])")
MAX_DIGITS = 400


def after_reasoning(response: str) -> str:
    """The text after a thinking model's reasoning; nothing if the reasoning never ends."""
    return response.rpartition("</think>")[2].partition("<think>")[0].replace("\u2212", "-").strip()


def _boxes(text: str) -> list[tuple[int, str]]:
    """Every balanced box with its end, in one pass."""
    opened: list[int | None] = []
    found = []
    for token in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", text):
        if token[0] == "}":
            if opened and (start := opened.pop()) is not None:
                found.append((start, token.start()))
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(None if token[0] == "{" else token.end())
    return [(end, text[start:end].strip()) for start, end in sorted(found)[-1:]]


def last_box(text: str) -> str | None:
    return next((content for _, content in _boxes(text)), None)


def _marked(text: str) -> list[tuple[int, str]]:
    """The line after the last "####", "Answer:" or "answer is", with its position."""
    for marker in reversed(list(_MARKER.finditer(text))[-4:]):
        line = text[marker.end() :].lstrip(" \t\n*:").partition("\n")[0].strip(" *").removesuffix(".").strip("*")
        # In Markdown, "####" also starts a heading.
        if line and not (marker[0] == "####" and re.match(r"[A-Za-z]{3,}[ :]", line)):
            return [(marker.end(), line)]
    return []


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > MAX_DIGITS or not (divisor := int(match["under"] or match["divisor"] or 1)):
        return None
    value = Fraction((match["over"] or match["whole"]).replace(",", "") + (match["exponent"] or "")) / divisor
    return -value if match["sign"] else value


def as_number(text: str) -> Fraction | None:
    """The value of one plain number with any currency sign, percent sign or bracketed unit."""
    bare = re.sub(r"\\?[$%]|\\!|(?<=\s)\([A-Za-z][A-Za-z ./'-]+\)$", "", text.replace("{,}", ",")).strip()
    match = _NUMBER.fullmatch(bare)
    return _value(match) if match else None


def _number_or_formula(text: str, index: int) -> str | None:
    """One of the numbers in prose; or its whole formula, where it is only a part, as in $2\\sqrt{3}$."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[index]
    for span in _MATHS.finditer(text):
        formula = span[span.lastindex or 0].rpartition("=")[2]
        if span.start() <= number.start() < span.end() and re.search(r"\\(?![$%]|text)|\^", formula):
            return formula.strip()
    return number[0]


def _without_words(boxed: str) -> str:
    """The one number in a box such as "6 balloons" or "so 2 + 4 = 6 are left". Anything else stays whole."""
    result = boxed.rpartition("=")[2]
    numbers = [match[0] for match in _NUMBER.finditer(result)]
    is_prose = re.search(r"[A-Za-z]{2}", result) and not _SYMBOLIC.search(result)
    return numbers[0] if is_prose and len(numbers) == 1 else boxed


def maths_answer(text: str, numeric: bool) -> str | None:
    """The last box; else the marked answer; else the last number, or for other golds the last formula."""
    if (boxed := last_box(text)) is not None:
        boxed = re.sub(r"(?<=\d)\.$", "", boxed)
        return _without_words(boxed) if numeric else boxed
    for _, line in _marked(text):
        if not numeric:
            spans = [span[span.lastindex or 0] for span in _MATHS.finditer(line)]
            return ", ".join(spans) or line
        result = line.rpartition("=")[2]
        if re.search(r"\\(?![$%(\[)\]]|text)|\^", result) and not _MATHS.search(line):
            return result.strip()
        if found := _number_or_formula(line, -1) if "=" in line and "$" in line else _number_or_formula(result, 0):
            return found
    if numeric:
        return _number_or_formula(text[-4000:], -1)
    spans = [span[span.lastindex or 0] for span in _MATHS.finditer(text[-4000:])]
    return spans[-1] if spans else text.rpartition("\n")[2].removesuffix(".") or None


def as_letter(text: str) -> str | None:
    """The option that a gold answer such as `B`, `(B)` or `(B) 12` names."""
    match = re.fullmatch(r"(?:\\text\{)?\(?([A-J])\)?\}?|\(([A-J])\) .*", text.strip(), re.DOTALL)
    return match and (match[1] or match[2])


def choice_answer(text: str) -> str | None:
    """The letter in the later of the last box and the marked answer; else a last bracketed letter."""
    for _, stated in sorted(_boxes(text) + _marked(text), reverse=True):
        stated = re.sub(r"^(?:option|choice)\s+", "", stated, flags=re.IGNORECASE)
        if re.match(rf"{_LETTER}[\s*)\]}}$]*(?:=|(?:,|or|and)\s*\(?[A-J]\b)", stated):
            continue  # a formula, or more than one guess
        if match := re.match(_LETTER, stated.upper() if len(stated.strip("()")) == 1 else stated):
            return match[1]
    bracketed = re.findall(r"\(([A-J])\)|^\W*([A-J])(?:[.):].*)?\W*\Z", text, re.MULTILINE)
    return "".join(bracketed[-1]) if len({"".join(found) for found in bracketed}) == 1 else None


def final_maths(text: str) -> str | None:
    """`maths_answer` with no gold to say whether it is a number. Equal numbers are spelled alike."""
    in_words = [line for _, line in _marked(text.rpartition("\n")[2]) if not re.search(r"\d", line)]
    found = (not in_words and maths_answer(text, numeric=True)) or maths_answer(text, numeric=False)
    if not found or (value := as_number(found)) is None:
        return " ".join(found.split()) if found else None
    is_decimal = 10**9 % value.denominator == 0 and abs(value) < 10**6
    return str(float(value)) if value.denominator > 1 and is_decimal else str(value)


def json_object(response: str) -> dict[str, Any] | None:
    """The JSON object after any reasoning, with or without a code fence around it."""
    text = after_reasoning(response)
    try:
        return json.loads(text[text.index("{") : text.rindex("}") + 1], strict=False)
    except ValueError, RecursionError:
        return None


def exact_answer(text: str) -> str:
    return max(_boxes(text) + _marked(text), default=(0, text))[1]
