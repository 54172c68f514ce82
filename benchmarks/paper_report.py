"""The tables and the plot of the study in paper.py, from whatever runs are finished."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

Runs = dict[str, list[dict[str, Any]]]  # each variant's, by seed

PAPER_GAIN, PAPER_FLOPS = 0.015, 0.5  # Raposo et al. (2024): the best loss against dense, and the FLOPs that match it


def report(out: Path, names: Sequence[str]) -> None:
    found = [json.loads(file.read_bytes()) for file in sorted(out.glob("run-*.json"))]
    runs = {name: own for name in names if (own := [run for run in found if run["variant"] == name])}
    tuned = [json.loads(file.read_bytes()) for file in sorted(out.glob("tune-*.json"))]
    timed = json.loads((out / "time.json").read_bytes())["models"] if (out / "time.json").exists() else {}
    rates = ([run["label"], f"{run['training']['backbone_rate']:.2g}", f"{run['loss']:.4f}"] for run in tuned)
    tables = [_table(["Tuning", "Peak rate", "Loss"], rates)]
    if "dense" in runs:
        tables = [_results(runs, timed), _prediction(runs), *tables]
        _plot(runs, out / "paper.png")
    (out / "report.md").write_text("\n".join(tables), "utf-8")
    print("\n".join(tables))


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _mean(runs: list[dict[str, Any]], key: str) -> float:
    return statistics.mean(run[key] for run in runs)


def _results(runs: Runs, timed: dict[str, Any]) -> str:
    def speed(name: str, kind: str, digits: int) -> str:
        own = timed.get(name)
        return f"{own[f'{kind}_ms']['median']:.{digits}f} ({own[f'{kind}_speedup']['median']:.2f}x)" if own else ""

    def row(name: str, own: list[dict[str, Any]]) -> list[str]:
        loss, flops, losses = _mean(own, "loss"), _mean(own, "flops_per_token"), [run["loss"] for run in own]
        return [
            own[0]["label"],
            f"{loss:.4f}" + (f" ± {statistics.stdev(losses):.4f} ({len(own)})" if len(own) > 1 else ""),
            f"{loss / _mean(runs['dense'], 'loss') - 1:+.1%}",
            f"{flops / 1e6:.3f} ({flops / _mean(runs['dense'], 'flops_per_token'):.0%})",
            f"{own[0]['training']['tokens'] / 1e6:.1f}",
            speed(name, "step", 0),
            speed(name, "decode", 2),
        ]

    headings = ["Model", "Held-out loss (seeds)", "Against dense", "Forward MFLOPs a token", "Tokens, M"]
    return _table([*headings, "Step, ms", "Decode, ms a token"], (row(name, own) for name, own in runs.items()))


def _prediction(runs: Runs) -> str:
    columns = [
        ("Accuracy", "accuracy", ".1%"),
        ("Precision", "precision", ".3f"),
        ("Recall", "recall", ".3f"),
        ("F1", "f1", ".3f"),
        ("Accuracy on top-k's stream", "same_input_accuracy", ".1%"),
        ("Realised capacity", "realised_capacity", ".3f"),
        ("Causal loss", "causal_loss", ".4f"),
        ("Top-k loss (non-causal)", "non_causal_topk_loss", ".4f"),
        ("Cost", "loss_cost", "+.2%"),
    ]
    rows = []
    for own in runs.values():
        figures = [run["causal_prediction"] for run in own]
        if all(figures):
            cells = (
                "n/a" if any(each[key] is None for each in figures) else format(_mean(figures, key), form)
                for _, key, form in columns
            )
            rows.append([own[0]["label"], *cells])
    return _table(["Model", *(heading for heading, _, _ in columns)], rows)


def _plot(runs: Runs, picture: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes, loss, flops = figure.subplots(), _mean(runs["dense"], "loss"), _mean(runs["dense"], "flops_per_token")
    axes.axhline(0, color="0.6", lw=1)
    axes.axhline(-100 * PAPER_GAIN, color="k", ls=":", lw=1, label="The paper's best gain")
    axes.plot([PAPER_FLOPS], [0], "k*", ms=11, label="The paper's MoD that matches dense")
    for marker, own in zip("osDXPv^osD", runs.values(), strict=False):
        points = [(run["flops_per_token"] / flops, 100 * (run["loss"] / loss - 1)) for run in own]
        axes.plot(*zip(*points, strict=True), marker, ms=7, alpha=0.85, label=own[0]["label"])
    axes.set_yscale("symlog", linthresh=6, linscale=3)  # one failure must not flatten the rest
    axes.yaxis.set_major_locator(FixedLocator([-20, -10, *range(-6, 7, 2), 10, 20, 50]))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="FLOPs per forward pass, as a share of dense", ylabel="Held-out loss against dense, %")
    axes.set_title("Equal training FLOPs and causal routing; a point for each seed", loc="left")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=110)
