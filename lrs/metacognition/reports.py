"""A diagnosis and a comparison of arms, each as a table and as a page."""

from collections.abc import Sequence
from typing import Any

from lrs.evaluation.report import span
from lrs.reports.page import Page, plot, table, tag


def _with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"


def signal_rows(diagnosis: dict[str, Any]) -> list[list[str]]:
    rows = [["signal", "n", "AUROC (95%)", "ECE (95%)", "verdict", "above chance"]]
    for name, found in diagnosis["signals"].items():
        cells = [
            _with_interval(found[k], found[f"{k}_ci95"]) if "ece" in found else "undefined" for k in ("auroc", "ece")
        ]
        rows.append(
            [name.replace("_", " "), str(found["n"]), *cells, found["verdict"], "yes" if found["usable"] else "no"]
        )
    return rows


def diagnosis_summary(diagnosis: dict[str, Any]) -> str:
    rule = diagnosis["rule"]
    reads = f"reads {', '.join(rule['signals'])} ({rule['classifier']}, {rule['calibration']})"
    return (
        f"{diagnosis['n']} anchors, {diagnosis['accuracy']:.0%} right, {diagnosis['unparsed']} unreadable replies. "
        f"Spoken confidence: {diagnosis['verdict']}. The rule {reads if rule['signals'] else 'reads no signal'}."
    )


def diagnosis_page(diagnosis: dict[str, Any]) -> Page:
    parts = [tag("p", diagnosis_summary(diagnosis)), table(signal_rows(diagnosis))]
    with plot(parts, "Each signal's claimed chance against the share that was right", 7, 4.2) as axes:
        axes.plot([0, 1], [0, 1], color="grey", linewidth=1)
        for name, found in diagnosis["signals"].items():
            if "reliability" in found:
                claimed, right, counts = zip(*found["reliability"], strict=True)
                (line,) = axes.plot(claimed, right, linewidth=1, label=name.replace("_", " "))
                axes.scatter(claimed, right, [300 * count / found["n"] for count in counts], color=line.get_color())
        axes.set(xlabel="claimed chance (a dot's area is its share of the anchors)", ylabel="share right")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    note = "The rule's row is a nested estimate: its signals and classifier were chosen again without each fold."
    return Page("Metacognitive diagnosis", [*parts, tag("p", note, class_="note")])


def arm_rows(comparison: dict[str, Any]) -> list[list[str]]:
    header = [
        "arm",
        "right %",
        "95% interval",
        "over majority",
        "95% interval",
        "tokens",
        "% of majority",
        "95% interval",
    ]
    return [header] + [
        [
            name,
            f"{100 * arm['accuracy']:.1f}",
            span(arm["accuracy_ci95"]),
            f"{100 * arm['over_majority']['gain']:+.1f}",
            span(arm["over_majority"]["ci95"], "+"),
            f"{arm['tokens']:.0f}",
            f"{100 * arm['token_share']:.0f}",
            span(arm["token_share_ci95"]),
        ]
        for name, arm in comparison["arms"].items()
    ]


def comparison_summary(comparison: dict[str, Any]) -> str:
    lead = comparison["arms"]["latent"]["over_confidence"]
    return (
        f"{comparison['n']} problems, {'steered' if comparison['steered'] else 'unsteered'}; "
        f"{sum(comparison['left_out'].values())} left out as seen or repeated. Latent over confidence at equal tokens: "
        f"{100 * lead['gain']:+.1f} points ({span(lead['ci95'], '+')}), p = {lead['p']:.2g}."
    )


def comparison_page(comparison: dict[str, Any]) -> Page:
    parts = [tag("p", f"{comparison['model']}. {comparison_summary(comparison)}"), table(arm_rows(comparison))]
    with plot(parts, "Each arm's accuracy against its tokens", 7, 4.2) as axes:
        for name, arm in comparison["arms"].items():
            (dot,) = axes.plot(arm["tokens"], 100 * arm["accuracy"], "o", label=name)
            curve = arm.get("curve", [])
            axes.plot(
                [p["tokens"] for p in curve], [100 * p["accuracy"] for p in curve], color=dot.get_color(), alpha=0.5
            )
        axes.set(xlabel="generated tokens a problem", ylabel="right %", xlim=(0, None))
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    note = "Dots are the arms as run. Lines replay the same attempts with other margins, or with fewer votes."
    return Page("Accuracy against tokens", [*parts, tag("p", note, class_="note")])
