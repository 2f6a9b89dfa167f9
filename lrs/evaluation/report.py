"""An evaluation's figures as a table and as a page."""

from collections import defaultdict

from pydantic import Field

from lrs.engines.protocol import Sampling
from lrs.evaluation.results import ArmResult, Figures, Gain, GradedAnswer, SideEffects
from lrs.reports.page import Markup, Page, plot, plot_cost, rendered, table, tag
from lrs.reports.ranking import ranking_rows
from lrs.reports.text import aligned, percent, span

GAIN_HEADER = ["gain", "95% interval", "p", "fixed", "broken"]


def _gain_cells(found: Gain) -> list[object]:
    if found.ci95 is None:
        return [""] * len(GAIN_HEADER)
    return [percent(found.gain, "+.1f"), span(found.ci95, "+"), f"{found.p:.2g}", found.fixed, found.broken]


class Report(Figures, frozen=True):
    """Prints as the command's table, and shows as its page in a notebook."""

    bundle: str
    model: str
    n: int = 0
    left_out: dict[str, int] = Field(default={})
    sampling: Sampling = Sampling()
    arms: dict[str, ArmResult] = Field(default={})
    unrelated: SideEffects | None = None
    answers: list[GradedAnswer] = Field(default=[], exclude=True, repr=False)

    def __str__(self) -> str:
        return self._headline() + (f"\n\n{aligned(self._rows())}" if self.arms else "")

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def page(self) -> Page:
        parts = [tag("p", f"{self.model} with bundle {self.bundle}. {self._headline()}")]
        if self.arms:
            parts += self._comparison()
        unrelated = self.unrelated.changes if self.unrelated else []
        return Page(
            "Steering evaluation", [*parts, rendered("changes.html", problems=self._changed(), unrelated=unrelated)]
        )

    def _changed(self) -> list[tuple[str, list[GradedAnswer], list[GradedAnswer]]]:
        """The problems that the steered arm, or else the first, fixed or broke, with base's answers and its own."""
        other = "steered" if "steered" in self.arms else next((name for name in self.arms if name != "base"), None)
        by_problem = defaultdict[str, tuple[list[GradedAnswer], list[GradedAnswer]]](lambda: ([], []))
        for answer in self.answers:
            if other and answer.arm in ("base", other):
                by_problem[answer.problem][answer.arm == other].append(answer)
        changed = []
        for base, steered in by_problem.values():
            before, after = (sum(answer.outcome == "correct" for answer in side) for side in (base, steered))
            if before != after:
                changed.append(("fixed" if after > before else "broken", base, steered))
        return changed

    def _headline(self) -> str:
        said = []
        if self.arms:
            decoding = f"temperature {self.sampling.temperature}" if self.sampling.temperature else "greedy"
            said.append(
                f"{self.n} problems, {decoding}, at most {self.sampling.max_tokens} tokens. Left out: "
                f"{self.left_out['seen']} seen in training or tuning, {self.left_out['repeated']} repeated."
            )
        if found := self.unrelated:
            said.append(f"Of {found.n} unrelated requests, {found.changed} changed ({found.in_scope} in scope).")
        return " ".join(said)

    def _rows(self) -> list[list[object]]:
        sizes = list(self.arms["base"].pass_at_k)[1:]
        header: list[object] = [
            "arm",
            "right %",
            "95% interval",
            *GAIN_HEADER,
            "tokens",
            "cut off",
            "looped",
            "time-outs",
        ]
        return [[*header, "in scope %", "steered %", *(f"pass@{k}" for k in sizes)]] + [
            [
                *(name, percent(arm.accuracy), span(arm.accuracy_ci95), *_gain_cells(arm)),
                *(f"{arm.tokens:.0f}", arm.truncated, arm.looped, arm.timeouts),
                *(percent(arm.in_scope_share, ".0f"), percent(arm.steered_share, ".0f")),
                *(percent(arm.pass_at_k[k]) for k in sizes),
            ]
            for name, arm in self.arms.items()
        ]

    def _comparison(self) -> list[Markup]:
        parts = [table(self._rows())]
        with plot(parts, "Each arm's gain over base", 5.4, 0.95 + 0.35 * len(self.arms)) as axes:
            for name, arm in reversed(self.arms.items()):
                if arm.ci95 and arm.gain is not None:
                    axes.plot([100 * end for end in arm.ci95], [name, name], color="C0")
                    axes.plot(100 * arm.gain, name, "o", color="C0")
            axes.axvline(0, color="grey", linewidth=1)
            axes.set(xlabel="gain over base in points, with its 95% interval", ymargin=0.25)
        plot_cost(parts, {name: [(arm.tokens, arm.accuracy)] for name, arm in self.arms.items()})
        titles = {"both_finished": "Gain where neither arm was cut off", "steered_lead": "Steered over each arm"}
        for key, title in titles.items():
            if rows := [[name, *_gain_cells(found)] for name, arm in self.arms.items() if (found := getattr(arm, key))]:
                parts += [tag("h2", title), table([["arm", *GAIN_HEADER], *rows])]
        for name, arm in self.arms.items():
            if arm.auroc:
                parts += [tag("h2", f"The score in the {name} arm"), table(ranking_rows(arm.auroc))]
        note = "p is exact and two-sided, and not adjusted for the number of arms. A cut-off answer is not right."
        return [*parts, tag("p", note, class_="note")]
