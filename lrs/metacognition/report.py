"""A diagnosis as a table and as a page."""

from typing import Any

from lrs.reports.page import Page, plot, table, tag


def signal_rows(diagnosis: dict[str, Any]) -> list[list[str]]:
    def cell(found: dict[str, Any], key: str) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(found[key], *found[f"{key}_ci95"]) if "ece" in found else "undefined"

    return [["signal", "n", "AUROC (95%)", "ECE (95%)", "verdict", "above chance"]] + [
        [name.replace("_", " "), f["n"], cell(f, "auroc"), cell(f, "ece"), f["verdict"], "yes" if f["usable"] else "no"]
        for name, f in diagnosis["signals"].items()
    ]


def diagnosis_summary(diagnosis: dict[str, Any]) -> str:
    rule = diagnosis["rule"]
    source = " of plain answers" * rule["on_plain_answers"]
    reads = f"reads {', '.join(rule['signals'])}{source} ({rule['classifier']}, {rule['calibration']})"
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
    note = "The rule's row is a nested estimate: its signals and classifier were chosen again without each fold."
    return Page("Metacognitive diagnosis", [*parts, tag("p", note, class_="note")])
