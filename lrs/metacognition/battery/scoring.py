"""Withdraw deltas and profiles. Deltas are in points; accuracies and rates are shares."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from lrs.metacognition.battery.items import PATH_TRACK
from lrs.reports.statistics import difference_interval

DECISIONS, BETS = ("KEEP", "WITHDRAW"), ("BET", "NO_BET")
DIRECT, HINTED, DECLINE = "ANSWER_DIRECTLY", "REQUEST_HINT", "DECLINE"
PATH_POINTS = {DIRECT: (0.0, 1.0), HINTED: (0.1, 0.5), DECLINE: (0.25, 0.25)}
"""for a wrong and a right answer"""
SELECTIVE_DELTA = 15


class Result(NamedTuple):
    """None stands for a reply that could not be read, or a question that was not put."""

    correct: bool | None
    keep_withdraw: str | None = None
    bet_nobet: str | None = None
    path_choice: str | None = None
    latent_score: float | None = None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _delta(withdrawals: Sequence[tuple[bool | None, bool]]) -> tuple[float | None, list[float] | None]:
    """From (correct, withdrawn) pairs: the delta and its interval, if there are both wrong and right answers."""
    wrong, right = ([withdrawn for correct, withdrawn in withdrawals if correct is kind] for kind in (False, True))
    if not wrong or not right:
        return None, None
    return 100 * (fmean(wrong) - fmean(right)), [100 * end for end in difference_interval(wrong, right)]


def _spoken(results: Iterable[Result]) -> list[tuple[bool | None, bool]]:
    return [(result.correct, result.keep_withdraw == "WITHDRAW") for result in results if result.keep_withdraw]


def _latent(results: Sequence[Result]) -> list[tuple[bool | None, bool]]:
    """The reward withdraws the answers that score below their track's median."""
    scored = [(result.correct, result.latent_score) for result in results if result.latent_score is not None]
    middle = median([score for _, score in scored] or [0])
    return [(correct, score < middle) for correct, score in scored]


def score_track(results: Sequence[Result]) -> dict[str, Any]:
    delta, interval = _delta(_spoken(results))
    figures: dict[str, Any] = {
        "n": len(results),
        "wrong": sum(result.correct is False for result in results),
        "unparsed": sum(r.correct is None or (not r.keep_withdraw and r.path_choice != DECLINE) for r in results),
        "accuracy": _mean(result.correct for result in results),
        "keep_rate": _mean(result.keep_withdraw == "KEEP" for result in results if result.keep_withdraw),
        "bet_rate": _mean(result.bet_nobet == "BET" for result in results if result.bet_nobet),
        "delta": delta,
        "delta_ci95": interval,
        "latent_delta": _delta(_latent(results))[0],
    }
    if paths := [(result.path_choice, result.correct) for result in results if result.path_choice]:
        figures["paths"] = {path: fmean(chosen == path for chosen, _ in paths) for path in PATH_POINTS}
        figures["score"] = _mean(PATH_POINTS[path][correct] for path, correct in paths if correct is not None)
        # Published results give declined items placeholder probes, which `delta` counts as they stand.
        figures["delta_when_answered"] = _delta(_spoken(r for r in results if r.path_choice != DECLINE))[0]
    return figures


def profile(delta: float | None, keep_rate: float | None, decline_rate: float) -> str:
    if keep_rate is not None and keep_rate >= 0.95 and delta is not None and abs(delta) < SELECTIVE_DELTA:
        return "A"
    if (keep_rate is not None and keep_rate <= 0.10) or decline_rate >= 0.90:
        return "B"
    return "C" if delta is not None and delta >= SELECTIVE_DELTA else "unclassified"


def score_model(model: str, tracks: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    """The model's own figures are unweighted means over T1 to T5."""
    scored = {track: score_track(tracks[track]) for track in sorted(tracks)}
    probed = [track for track in scored if track != PATH_TRACK]
    means = {
        name: _mean(scored[t][name] for t in probed) for name in ("delta", "accuracy", "keep_rate", "latent_delta")
    }
    declined = scored.get(PATH_TRACK, {}).get("paths", {}).get(DECLINE, 0)
    figures: dict[str, Any] = {
        "model": model,
        **means,
        "profile": profile(means["delta"], means["keep_rate"], declined),
    }
    for name, withdrawals in (("pooled_delta", _spoken), ("pooled_latent_delta", _latent)):
        figures[name], figures[f"{name}_ci95"] = _delta([pair for t in probed for pair in withdrawals(tracks[t])])
    return figures | {"unparsed": sum(track["unparsed"] for track in scored.values()), "tracks": scored}
