"""recipe.json: the steps that made a checkpoint, and what was measured after each."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from .loading import Name

FILE = "recipe.json"
SAMPLED = "text sampled from the model"


@dataclass
class Step:
    command: str
    settings: dict[str, Any]  # the command's options as resolved, with no local path
    data: str | None = None
    checks: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] | None = None  # `evaluate`'s figures on windows of `data`, and whether they were "held_out"
    seconds: float = 0.0


def read_steps(model: Name) -> list[Step]:
    try:
        file = cached_file(str(model), FILE, _raise_exceptions_for_missing_entries=False)
        return [] if file is None else [Step(**step) for step in json.loads(Path(file).read_text("utf-8"))["steps"]]
    except (OSError, ValueError, KeyError, TypeError):  # another tool's file of the same name
        return []


def record(folder: Path, step: Step, parent: Name | None) -> None:
    """Note that `step` made the checkpoint in `folder` from the model `parent`."""
    earlier = [] if parent is None or step.command == "convert" else read_steps(parent)
    steps = [asdict(entry) for entry in (*earlier, step)]
    (folder / FILE).write_text(json.dumps({"steps": steps}, indent=2) + "\n", "utf-8")
