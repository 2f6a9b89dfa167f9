"""A comparison of ways to answer, as a table and as a page."""

from typing import Any

from lrs.reports.page import Page, plot_cost, table, tag
from lrs.reports.text import percent, span

INTERVAL = "95% interval"


def arm_rows(comparison: dict[str, Any]) -> list[list[str]]:
    return [["arm", "right %", INTERVAL, "over majority", INTERVAL, "tokens", "% of majority", INTERVAL]] + [
        [
            *(name, percent(arm["accuracy"]), span(arm["accuracy_ci95"])),
            *(percent(arm["over_majority"]["gain"], "+.1f"), span(arm["over_majority"]["ci95"], "+")),
            *(f"{arm['tokens']:.0f}", percent(arm["token_share"], ".0f"), span(arm["token_share_ci95"])),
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
    curves = {name: [arm, *arm.get("curve", [])] for name, arm in comparison["arms"].items()}
    plot_cost(parts, {name: [(at["tokens"], at["accuracy"]) for at in curve] for name, curve in curves.items()})
    note = "Dots are the arms as run. Lines recount the same attempts with other margins, or with fewer votes."
    return Page("Accuracy against tokens", [*parts, tag("p", note, class_="note")])
