"""The tables and the plot for the measurements that quality.py has kept."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

CURVES = {"converted": "Ours, conversion alone", "best": "Ours, 300k tokens"}
POINTS = {
    "ours": ("Ours", "*"),
    "random": ("Random routing", "s"),
    "units": ("Static units, our bypass", "D"),
    "blocks": ("Static blocks (ShortGPT)", "^"),
    "paper": ("Paper preset", "v"),
}


def _read(out: Path, pattern: str) -> dict[str, Any]:
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(out.glob(f"{pattern}.json"))}


def _plot(out: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for name, label in CURVES.items():
        runs = (run for run in _read(out, f"{name}.prose.*").values() if not run["hold_budget"])
        if points := sorted((run["realised_budget"], run["perplexity"]) for run in runs):
            axes.plot(*zip(*points, strict=True), ".-", label=label)
    for name, (label, marker) in POINTS.items():
        for run in _read(out, f"{name}.prose.0.75").values():
            size = 13 if marker == "*" else 7
            axes.plot(run["realised_budget"], run["perplexity"], marker, ms=size, label=f"{label}, 65k tokens")
    if dense := [run["dense_perplexity"] for run in _read(out, "converted.prose.0.75").values()]:
        axes.axhline(dense[0], color="grey", linestyle=":", label="Dense")
    if axes.lines:
        axes.set(
            xlabel="Realised decoder FLOPs, as a share of dense", ylabel="Perplexity, causal routing", yscale="log"
        )
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 2.5, 3, 4, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(out / "quality.png", dpi=110)


def report(out: Path) -> None:
    print("| Run, text and budget | Realised | Perplexity ratio | KL | Top-1 agreement |")
    row = "{realised_budget:.3f} | {perplexity_ratio:.3f} | {kl:.3f} | {top1_agreement:.1%}"
    for name, run in _read(out, "*.*.*").items():
        print(f"| {name} | {row.format(**run)} |")
    print("\n| Text | Realised by thresholds | Realised when held | Cost in perplexity |")
    for name, run in _read(out, "hold-*").items():
        budgets = (f"{run[side]['realised_budget']:.3f}" for side in ("plain", "held"))
        print(f"| {name.removeprefix('hold-')} | {' | '.join(budgets)} | {run['cost']:+.1%} |")
    for question, answers in _read(out, "answers").get("answers", {}).items():
        print(f"\n{question}")
        for answer in answers:
            print(f"[{answer['realised_budget']:.2f}] {answer['text']}")
    _plot(out)
