"""The tables and the plots for the measurements that are kept in a folder."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import answers
import scores
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from results import Results, markdown
from texts import NAMES

CURVES = {"converted": "Ours, conversion alone", "best": "Ours, trained"}
POINTS = {
    "ours": ("Ours", "*"),
    "random": ("Random routing", "s"),
    "units": ("Static units, our bypass", "D"),
    "blocks": ("Static blocks (ShortGPT)", "^"),
    "paper": ("Paper preset", "v"),
}
PROMPT_CURVES = {
    "prompts": "Ours, conversion alone",
    "prompts-tuned": "Ours, trained",
    "top": "Top layers skipped, conversion alone",
    "top-tuned": "Top layers skipped, trained",
}
CUT = "Prompt cut short"

Scores = list[dict[str, Any]]


def _plot_prompts(figures: Scores, file: Path) -> None:
    curves: dict[str, Scores] = defaultdict(list)
    for score in figures:
        if score["run"] in PROMPT_CURVES and score["mode"] in ("prompt", "cut"):
            curves[CUT if score["mode"] == "cut" else PROMPT_CURVES[score["run"]]].append(score)
    if not curves:
        return
    figure = Figure(figsize=(12, 4), layout="constrained")
    lines = {}
    for name, axes in zip(NAMES, figure.subplots(1, len(NAMES), sharex=True), strict=True):
        for index, label in enumerate(label for label in (*PROMPT_CURVES.values(), CUT) if label in curves):
            points = sorted(
                (each["realised"], each["perplexity_ratio"]) for each in curves[label] if each["text"] == name
            )
            style = {"color": f"C{index}", "marker": "os^Dv"[index % 5], "ms": 5}
            (lines[label],) = axes.plot([x for x, _ in points], [y for _, y in points], **style)
        axes.axhline(1, color="grey", linestyle=":")
        axes.set(title=name.capitalize(), yscale="log")
        wide = axes.get_ylim()[1] > 3
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5)) if wide else MaxNLocator(6, steps=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("Realised FLOPs on the prompt, as a share of dense", fontsize="medium")
    figure.supylabel("Perplexity ratio on the answer", fontsize="medium")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(file, dpi=110)


def _plot_every_token(figures: Scores, file: Path) -> None:
    runs: dict[str, Scores] = defaultdict(list)
    for score in figures:
        if score["mode"] in ("every", "own") and score["text"] == "prose" and score["run"] in CURVES | POINTS:
            runs[score["run"]].append(score)
    if not runs:
        return
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(next(iter(runs.values()))[0]["dense_perplexity"], color="grey", linestyle=":", label="Dense")
    for name, label in CURVES.items():
        if points := sorted((run["realised"], run["perplexity"]) for run in runs[name]):
            axes.plot(*zip(*points, strict=True), ".-", label=label)
    for name, (label, marker) in POINTS.items():
        for run in runs[name]:
            size = 13 if marker == "*" else 7
            axes.plot(run["realised"], run["perplexity"], marker, ms=size, label=f"{label}, short training")
    axes.set(xlabel="Realised decoder FLOPs, as a share of dense", ylabel="Perplexity, causal routing", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 2.5, 3, 4, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(file, dpi=110)


def _hold_table(runs: dict[str, dict[str, Any]]) -> str:
    rows = (
        [
            name.removeprefix("hold-"),
            *(f"{run[side]['realised_budget']:.3f}" for side in ("plain", "held")),
            f"{run['cost']:+.1%}",
        ]
        for name, run in runs.items()
    )
    return markdown(["Text", "Realised by thresholds", "Realised when held", "Cost in perplexity"], rows)


def report(results: Results) -> None:
    """Print the tables, and draw prompts.png and quality.png, for whatever has been measured."""
    figures, answered = (list(results.matching(f"{kind}.*").values()) for kind in ("score", "answers"))
    held = results.matching("hold-*")
    tables = (scores.table, figures), (answers.table, answered), (_hold_table, held)
    print("\n\n".join(table(runs) for table, runs in tables if runs))  # type: ignore[arg-type]
    _plot_prompts(figures, results.folder / "prompts.png")
    _plot_every_token(figures, results.folder / "quality.png")
