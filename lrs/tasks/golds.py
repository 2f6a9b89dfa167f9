"""Gold answers as files spell them. What a comma or a point means is decided from the whole file."""

import re
from collections.abc import Sequence

from lrs.errors import LRSError
from lrs.tasks.cells import Row
from lrs.tasks.tables import Table

_NUMBER = re.compile(r"(?P<before>[-+\u2212]?[$€£]? ?)(?P<digits>\d(?:[\d.,'\u2019\s]*\d)?)(?P<after>[eE][-+]?\d+|\D*)")
_GROUPING = {".": r"[,'\u2019\s]", ",": r"[.'\u2019\s]"}


def split_worked(cell: str) -> tuple[str, str]:
    """The final answer, and the worked solution that it ends, if any (as in GSM8K)."""
    if re.fullmatch(r"#(N/A|[A-Z/0]{3,5}[!?])|#{3,}", cell):
        raise LRSError(f"the answer is a spreadsheet's error, {cell}")
    if worked := re.fullmatch(r"(?:.*####|.*\nA:)(.*)", cell, re.DOTALL):
        return worked[1].strip(), re.sub(r"<<[^<>]*>>", "", cell)
    # A list of one, as pandas writes it; and text, as a spreadsheet keeps it from becoming a number.
    wrapped = re.fullmatch(r"\['([^']*)'\]|\[\"([^\"]*)\"\]|=\"([^\"]*)\"|'(-?[\d./]+)", cell)
    return wrapped[wrapped.lastindex or 0].replace("\\\\", "\\") if wrapped else cell, ""


def _values(answer: str) -> dict[str, str]:
    """The answer in plain digits, for each decimal mark with which it is a number."""
    values = {}
    if found := _NUMBER.fullmatch(answer):
        for mark, group in _GROUPING.items():
            if re.fullmatch(rf"(?:\d+|[1-9]\d{{0,2}}({group})\d{{3}}(?:\1\d{{3}})*)(?:[{mark}]\d+)?", found["digits"]):
                digits = re.sub(group, "", found["digits"]).replace(",", ".")
                values[mark] = found["before"] + digits + found["after"]
    return values


def with_plain_numbers(table: Table, answers: Sequence[str]) -> list[str]:
    """Numbers with spaces or a decimal comma are respelled. Every other answer stays as it was written."""
    values = [_values(answer) for answer in answers]
    shown = {mark for found in values if len(found) == 1 for mark in found}
    count = sum(map(bool, values))
    all_numbers = all(found for found, answer in zip(values, answers, strict=True) if "," in answer or "\\" in answer)

    def plain(row: Row, answer: str, found: dict[str, str]) -> str:
        if row.delimiter and re.fullmatch(r"-?\d[.,]\d{5}E\+[1-9]\d", answer):
            raise LRSError(f"a spreadsheet has rounded the answer to {answer}: format its column as text")
        if row.delimiter and re.fullmatch(r"\([$€£]?\d[\d,]*\.\d+\)|\([$€£]?\d+\)|[\d.,]+-", answer):
            raise LRSError(f"{answer} may be an accountant's negative number: write it with a leading minus, or bare")
        if answer.casefold() in ("nan", "n/a", "na", "null") and 2 * count >= len(answers):
            raise LRSError(f"the answer is {answer}, which among numbers means that it is missing")
        if len(set(found.values())) == 2 and (row.delimiter == ";" or (row.delimiter and "," in shown)):
            if len(shown) != 1:
                raise LRSError(f"{answer} may have a decimal comma or point: write {found[',']} or {found['.']}")
            return found[","] if "," in shown else answer
        if list(found) == [","] and re.fullmatch(r"-?\d+,\d+", answer):  # also a list of two, as MATH writes them
            if row.delimiter == ";" and all_numbers and shown == {","}:
                return found[","]
            if row.delimiter == ";" or (row.delimiter and all_numbers):
                fix = f"write {found[',']}, or {answer.replace(',', ', ')}"
                raise LRSError(f"{answer} may have a decimal comma, or be a list: {fix}")
            return answer
        if "." in found:
            return found["."] if re.search(r"\d['\u2019\s]\d", answer) else answer
        return found.get(",", answer)

    return table.map(plain, answers, values)
