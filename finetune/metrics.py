"""Each step's figures: to a JSON Lines file, to Accelerate's trackers, and at the end to a plot."""

import json
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from hf_mod.checkpoint.recipe import replace_file
from hf_mod.finetune.processes import Processes
from hf_mod.finetune.settings import Settings

PLOT = "training.png"
MOST_POINTS = 2000


class Metrics:
    """Only the main process writes."""

    def __init__(self, file: Path, processes: Processes, settings: Settings, done: int) -> None:
        """Steps after the first `done` are dropped from the file: they will be run again."""
        self.file, self.processes = file, processes
        if processes.main:
            with file.open("a+b") as lines:
                lines.seek(0)
                kept = b"".join(line for line in islice(lines, done) if line.endswith(b"\n"))
            replace_file(file, kept)
        if settings.log_with:
            plain = {k: str(v) if isinstance(v, list) else v for k, v in asdict(settings).items() if v is not None}
            processes.accelerator.init_trackers("hf-mod", plain)

    def add(self, row: dict[str, Any]) -> None:
        if self.processes.main:
            with self.file.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(row) + "\n")
        self.processes.accelerator.log({name: value for name, value in row.items() if name != "step"}, row["step"])


def plot(metrics: Path, picture: Path) -> None:
    from matplotlib.figure import Figure  # it takes a second to import

    with metrics.open(encoding="utf-8") as lines:
        rows = list(map(json.loads, lines))
    fit, name = ("kl", "KL from dense") if all("kl" in row for row in rows) else ("lm_loss", "Language-model loss")
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), (fit, "budget"), (name, "Realised budget"), strict=True):
        for target in sorted({row["target"] for row in rows}):
            own = [row for row in rows if row["target"] == target]
            own = own[:: 1 + len(own) // MOST_POINTS]
            axes.plot([row["step"] for row in own], [row[key] for row in own], ".", ms=3, label=f"budget {target:g}")
        if checked := [row for row in rows if f"eval_{key}" in row]:
            steps, values = [row["step"] for row in checked], [row[f"eval_{key}"] for row in checked]
            axes.plot(steps, values, "ko-", label="causal evaluation")
        axes.set(xlabel="Step", ylabel=label)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(picture, dpi=110)
