"""The sweep as a picture: what each setting loses, against what it gains."""

from io import BytesIO
from typing import Any

import numpy as np

TITLES = {
    "prefill": "Speed-up to the first token, from routing",
    "decode": "Speed-up of each later token, from routing",
}


def draw(result: dict[str, Any], kind: str) -> bytes:
    """`kind` is a file format, such as "png"."""
    from matplotlib.figure import Figure  # it takes a second to import

    rows = result["settings"]
    phases = [phase for phase in TITLES if any(row[phase] for row in rows)]
    figure = Figure(figsize=(1 + 5.5 * len(phases), 4.4), layout="constrained")
    for axes, phase in zip(figure.subplots(1, len(phases), squeeze=False)[0], phases, strict=True):
        for key, colour in (("prompt_budget", "C0"), ("budget", "C1")):
            own = [row for row in rows if row[phase] and (row["prompt_budget"] is None) == (key == "budget")]
            if not own:
                continue
            x = np.array([[row[phase][name] for name in ("median", "min", "max")] for row in own]).T
            y = 100 * np.array([list(row["perplexity_ratio"].values()) for row in own]).T - 100
            bars = {"xerr": abs(x[1:] - x[0]), "yerr": np.nan_to_num(abs(y[1:] - y[0]), posinf=0), "elinewidth": 0.6}
            axes.errorbar(x[0], y[0], fmt="o-", color=colour, label=key.replace("_", " "), **bars)
            for row, *place in zip(own, x[0], y[0], strict=True):
                axes.annotate(f"{row[key]:g}", place, (-5, 5), textcoords="offset points", ha="right", fontsize=8)
        if result["max_loss"] is not None:
            axes.axhline(100 * result["max_loss"], color="grey", linestyle="--", label="limit")
        axes.set_yscale("asinh", linear_width=4)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.set(xlabel=TITLES[phase], ylabel="Perplexity above dense")
        low, high = axes.get_ylim()
        axes.set_yticks([tick for tick in (-2, 0, 1, 2, 5, 10, 20, 50, 100, 1000, 10_000) if low <= tick <= high])
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(picture := BytesIO(), format=kind, dpi=110)
    return picture.getvalue()
