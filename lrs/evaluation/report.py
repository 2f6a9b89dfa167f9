"""An evaluation's figures as a table and as a page."""

from collections.abc import Sequence
from typing import Any

from lrs.reports.page import Markup, Page, plot, table, tag


def span(interval: Sequence[float], sign: str = "") -> str:
    return f"{100 * interval[0]:{sign}.1f} to {100 * interval[1]:{sign}.1f}"


def _gain_cells(figures: dict[str, Any]) -> list[str]:
    if "gain" not in figures:
        return [""] * 5
    gain = [f"{100 * figures['gain']:+.1f}", span(figures["ci95"], "+"), f"{figures['p']:.2g}"]
    return [*gain, str(figures["fixed"]), str(figures["broken"])]


GAIN_HEADER = ["gain", "95% interval", "p", "fixed", "broken"]


def arm_rows(result: dict[str, Any]) -> list[list[str]]:
    sizes = list(result["arms"]["base"].get("pass_at_k", {}))[1:]
    header = ["arm", "right %", "95% interval", *GAIN_HEADER, "tokens", "cut off", "looped", "time-outs"]
    header += ["in scope %", "steered %"]
    return [[*header, *(f"pass@{k}" for k in sizes)]] + [
        [
            name,
            f"{100 * arm['accuracy']:.1f}",
            span(arm["accuracy_ci95"]),
            *_gain_cells(arm),
            f"{arm['tokens']:.0f}",
            str(arm["truncated"]),
            str(arm["looped"]),
            str(arm["timeouts"]),
            f"{100 * arm['in_scope_share']:.0f}" if "in_scope_share" in arm else "",
            f"{100 * arm['steered_share']:.0f}",
            *(f"{100 * arm['pass_at_k'][k]:.1f}" for k in sizes),
        ]
        for name, arm in result["arms"].items()
    ]


def headline(result: dict[str, Any]) -> str:
    said = []
    if "arms" in result:
        left_out, sampling = result["left_out"], result["sampling"]
        decoding = f"temperature {sampling['temperature']}" if sampling["temperature"] else "greedy"
        said.append(
            f"{result['n']} problems, {decoding}, at most {sampling['max_tokens']} tokens. Left out: "
            f"{left_out['seen']} seen in training or tuning, {left_out['repeated']} repeated."
        )
    if found := result.get("unrelated"):
        said.append(f"Of {found['n']} unrelated requests, {found['changed']} changed ({found['in_scope']} in scope).")
    return " ".join(said)


def report(result: dict[str, Any]) -> Page:
    parts = [tag("p", f"{result['model']} with bundle {result['bundle']}. {headline(result)}")]
    if "arms" in result:
        parts += _comparison(result)
    if changes := result.get("unrelated", {}).get("changes"):
        parts.append(tag("h2", "Unrelated requests that changed"))
        parts += [tag("p", change["request"], class_="text") for change in changes]
    return Page("Steering evaluation", parts)


def _comparison(result: dict[str, Any]) -> list[Markup]:
    arms, parts = result["arms"], [table(arm_rows(result))]
    others = {name: arm for name, arm in reversed(arms.items()) if "gain" in arm}
    with plot(parts, "Each arm's gain over base", 5.4, 1.3 + 0.35 * len(others)) as axes:
        for name, arm in others.items():
            axes.plot([100 * end for end in arm["ci95"]], [name, name], color="C0")
            axes.plot(100 * arm["gain"], name, "o", color="C0")
        axes.axvline(0, color="grey", linewidth=1)
        axes.set(xlabel="gain over base in points, with its 95% interval", ymargin=0.25)
    with plot(parts, "Each arm's accuracy against its tokens", 5.4, 3) as axes:
        for name, arm in arms.items():
            axes.plot(arm["tokens"], 100 * arm["accuracy"], "o", label=name)
        axes.set(xlabel="tokens an answer", ylabel="right %", xlim=(0, None))
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    for key, title in (
        ("both_finished", "Gain where neither arm was cut off"),
        ("steered_lead", "Steered over each arm"),
    ):
        if rows := [[name, *_gain_cells(arm[key])] for name, arm in arms.items() if key in arm]:
            parts += [tag("h2", title), table([["arm", *GAIN_HEADER], *rows])]
    note = "p is an exact two-sided paired test, not adjusted for the number of arms. A cut-off answer is not right."
    return [*parts, tag("p", note, class_="note")]
