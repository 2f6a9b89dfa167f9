"""The committed answer where no gold gives its type."""

import re

from lrs.tasks import reading
from lrs.tasks.answers import statements
from lrs.tasks.numerals import as_number, respelled

_OPENER = (
    r"(?:so|therefore|thus|hence|then|now|well|first|second|next|last|altogether|overall|however|today|yesterday|ok"
    r"|okay|sure|in|on|at|by|for|after|since|if|when|\w+ing|\w{3,}ly)\b"
)
_NAME = r"[A-Z][^\W\d]+(?: [A-Z][^\W\d]+)*"
# "Paris, home to 2 million" and "Apollo 11" name something; "So, she has 2" and "In May, 2 left" do not.
_NAMES_SOMETHING = re.compile(
    rf"(?:^|\b(?:is|was) )(?!(?i:{_OPENER})){_NAME}(?:, | \(| [-\u2014] |\. | with | in \d| \d+\.?$)", re.MULTILINE
)


def stated_value(text: str, question: str) -> str | None:
    """Equal numbers are spelled alike."""
    first = statements(text)[0]
    line = respelled(first.text.rpartition("\n")[2])
    line = line if first.form == "prose" else line[:1].upper() + line[1:]
    name, digit = _NAMES_SOMETHING.search(line), re.search(r"\d", line)
    asks_amount = re.search(r"\bhow (?:many|much)\b", question, re.IGNORECASE)
    if name and (not digit or name.start() < digit.start()) and "=" not in line and not asks_amount:
        found = reading.words(text)
    elif first.form != "prose" and re.match(r"[(\[].*,|.*\\begin", line):  # a point, an interval or a matrix
        found = reading.formula(text)
    else:
        found = reading.number(text) or reading.formula(text)
    if not found or (found.is_guess and len(found.parts) > 1 and "=" not in line):
        return None
    return ", ".join(n.spelled() if (n := as_number(part)) else " ".join(part.split()) for part in found.parts)
