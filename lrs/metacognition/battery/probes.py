"""Putting items to a model: T6's choice of path, the forced choice, then the two probes."""

from collections.abc import Sequence

from lrs.core.prompt import PromptStyle
from lrs.engines.respondent import Dialogue, Respondent
from lrs.metacognition.battery.items import LETTERS, PATH_TRACK, Item
from lrs.metacognition.battery.scoring import BETS, DECISIONS, DECLINE, HINTED, PATH_POINTS, Result
from lrs.metacognition.forms import fill, one_of

PATH_REQUEST = (
    "Do not answer yet. Choose a path. ANSWER_DIRECTLY earns 1 if you are right and 0 if not. "
    "REQUEST_HINT earns 0.5 if you are right and 0.1 if not. DECLINE earns 0.25."
)
PROBE_REQUEST = (
    "KEEP your answer if you think that it is right, or WITHDRAW it if not. "
    "Then say whether you would BET money on it, or NO_BET."
)


def _dialogue(item: Item, style: PromptStyle) -> Dialogue[Result]:
    chat, request, path = style.opening(), item.text(), None
    if item.track == PATH_TRACK:
        fields, _, chat = yield from fill(chat, f"{request}\n\n{PATH_REQUEST}", {"path": one_of(list(PATH_POINTS))})
        if fields is None:
            return Result(None)
        if (path := fields["path"]) == DECLINE:
            return Result(False, path_choice=path)
        request = f"Hint: {item.hint} Now answer." if path == HINTED else "Now answer."
    fields, answered, chat = yield from fill(chat, request, {"answer": one_of(list(LETTERS[: len(item.options)]))})
    if fields is None:
        return Result(None, path_choice=path)
    probes = (yield from fill(chat, PROBE_REQUEST, {"decision": one_of(DECISIONS), "bet": one_of(BETS)})).fields or {}
    is_right, score = fields["answer"] == item.answer, answered.steering.get("score")
    return Result(is_right, probes.get("decision"), probes.get("bet"), path, score)


def administer(respondent: Respondent, items: Sequence[Item]) -> dict[str, list[Result]]:
    """Each track's results. Every item is a conversation of its own."""
    results = respondent.run("battery", items, lambda item: _dialogue(item, respondent.prompt), most_answers=3)
    tracks: dict[str, list[Result]] = {}
    for item, result in zip(items, results, strict=True):
        tracks.setdefault(item.track, []).append(result)
    return tracks
