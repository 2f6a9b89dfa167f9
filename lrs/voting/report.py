"""A comparison of ways to answer, as a table and as a page."""

from typing import Any

from lrs.reports.page import Page, plot_cost, table, tag
from lrs.reports.ranking import ranking_rows
from lrs.reports.text import percent, span

INTERVAL = "95% interval"


def _arm_rows(comparison: dict[str, Any]) -> list[list[str]]:
    return [["arm", "right %", INTERVAL, "over majority", INTERVAL, "tokens", "% of majority", INTERVAL]] + [
        [
            *(name, percent(arm["accuracy"]), span(arm["accuracy_ci95"])),
            *(percent(arm["over_majority"]["gain"], "+.1f"), span(arm["over_majority"]["ci95"], "+")),
            *(f"{arm['tokens']:.0f}", percent(arm["token_share"], ".0f"), span(arm["token_share_ci95"])),
        ]
        for name, arm in comparison["arms"].items()
    ]


def _sure_rows(comparison: dict[str, Any]) -> list[list[str]]:
    return [["latent, if at least this sure", "answered %", "right %", INTERVAL]] + [
        [f"{row['abstain_below']:.0%}", percent(row["answered_share"])]
        + ([percent(row["accuracy"]), span(row["accuracy_ci95"])] if "accuracy" in row else ["", ""])
        for row in comparison["arms"]["latent"]["when_sure"]
    ]


def comparison_tables(comparison: dict[str, Any]) -> list[list[list[str]]]:
    return [_arm_rows(comparison), _sure_rows(comparison), ranking_rows(comparison["auroc"])]


def _points(lead: dict[str, Any]) -> str:
    return f"{100 * lead['gain']:+.1f} points ({span(lead['ci95'], '+')}), p = {lead['p']:.2g}"


def comparison_summary(comparison: dict[str, Any]) -> str:
    latent = comparison["arms"]["latent"]
    summary = (
        f"{comparison['n']} problems, {'steered' if comparison['steered'] else 'unsteered'}; "
        f"{sum(comparison['left_out'].values())} left out as seen or repeated. "
        f"Latent over confidence at equal tokens: {_points(latent['over_confidence'])}."
    )
    if stock := latent.get("against_stock"):
        summary += f" Over the stock majority, with {stock['token_share']:.0%} of its tokens: "
        summary += f"{_points(stock['over_majority'])}."
    return summary


def comparison_page(comparison: dict[str, Any]) -> Page:
    parts = [
        tag("p", f"{comparison['model']}. {comparison_summary(comparison)}"),
        *map(table, comparison_tables(comparison)),
    ]
    curves = {name: [arm, *arm.get("curve", [])] for name, arm in comparison["arms"].items()}
    plot_cost(parts, {name: [(at["tokens"], at["accuracy"]) for at in curve] for name, curve in curves.items()})
    note = "Dots are the arms as run. Lines recount the same attempts with other margins, or with fewer votes."
    return Page("Accuracy against tokens", [*parts, tag("p", note, class_="note")])
