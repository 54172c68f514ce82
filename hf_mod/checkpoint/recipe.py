"""recipe.json: the steps that made a checkpoint, and what was measured after each."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from hf_mod.checkpoint.atomic import replace_file
from hf_mod.checkpoint.names import Name
from hf_mod.data import Data, describe_data
from hf_mod.data.sources import parse_sources

FILE = "recipe.json"
SAMPLED = "text sampled from the model"


@dataclass
class Step:
    command: str  # "convert", "finetune", "eval", or "python" for weights that were saved by other code
    settings: dict[str, Any]  # the command's options as resolved, with no local path
    data: str | None = None
    checks: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] | None = None  # `evaluate`'s figures on windows of `data`, and whether they were "held_out"
    seconds: float = 0.0
    sources: list[str] | None = None  # each `--data`, by base name or Hub id
    origin: dict[str, Any] | None = None  # for "convert": what a card takes over from the dense model's

    def set_data(self, data: Data | None) -> None:
        self.data = SAMPLED if data is None else describe_data(data)
        if data is not None:
            self.sources = [
                describe_data(each if isinstance(each, Path) else str(each)) for each in parse_sources(data)
            ]


def read_steps(model: Name) -> list[Step]:
    known = {entry.name for entry in fields(Step)}  # a later release may record more
    try:
        file = cached_file(str(model), FILE, _raise_exceptions_for_missing_entries=False)
        steps = [] if file is None else json.loads(Path(file).read_text("utf-8"))["steps"]
        return [Step(**{name: step[name] for name in known.intersection(step)}) for step in steps]
    except (OSError, ValueError, KeyError, TypeError):  # another tool's file of the same name
        return []


def write_steps(folder: Path, steps: list[Step]) -> None:
    replace_file(folder / FILE, (json.dumps({"steps": list(map(asdict, steps))}, indent=2) + "\n").encode())


def record(folder: Path, step: Step, parent: Name | None) -> None:
    """Note that `step` made the checkpoint in `folder` from the model `parent`."""
    earlier = [] if parent is None else read_steps(parent)
    write_steps(folder, [*earlier, step])


def current_steps(steps: list[Step]) -> list[Step]:
    """Those whose figures describe the weights as they are now: the last that changed them, and any after it."""
    return steps[max((index for index, step in enumerate(steps) if step.command != "eval"), default=0) :]
