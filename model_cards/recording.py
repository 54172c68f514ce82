"""Putting a measurement into a checkpoint's recipe and card."""

import os
import time
from typing import Any

from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.recipe import FILE, Step, current_steps, read_steps, write_steps
from hf_mod.data import Data
from hf_mod.evaluate import evaluate
from hf_mod.model.errors import MoDError
from hf_mod.model_cards.card import local_folder, write_card


def record_evaluation(model: Name, data: Data, **options: Any) -> dict[str, Any]:
    """`evaluate` a model's folder, and keep the figures in its recipe.json and its card. Takes `evaluate`'s options.

    They replace an earlier measurement of the same weights under the same conditions.
    """
    started, folder = time.monotonic(), local_folder(model)
    if not os.access(folder, os.W_OK):
        raise MoDError(f"Cannot record in {model}: you may not write to it. Copy the folder first.")
    if (folder / FILE).exists() and not read_steps(folder):
        raise MoDError(f"{folder / FILE} is damaged, or is another tool's. Move it away first.")
    figures = evaluate(model, data, **options)
    settings = {name: options.get(name) for name in ("column", "budget", "hold_budget")}
    settings |= {} if options.get("capacity") is None else {"capacity": options["capacity"]}
    settings |= {} if figures["prompt_budget"] is None else {"prompt_budget": figures["prompt_budget"]}
    settings |= {name: figures[name] for name in ("packing", "loss_on") if figures[name] not in ("joined", "all")}
    settings |= {name: figures[name] for name in ("reference", "windows", "length", "dtype", "quantize")}
    step = Step("eval", settings, results=figures, seconds=time.monotonic() - started)
    step.set_data(data)
    steps = read_steps(folder)
    current = current_steps(steps)
    kept = [other for other in current if other.command != "eval" or _conditions(other) != _conditions(step)]
    write_steps(folder, [*steps[: len(steps) - len(current)], *kept, step])
    write_card(folder)
    return figures


def _conditions(step: Step) -> tuple[Any, ...]:
    return step.data, step.settings | {name: (step.results or {}).get(name) for name in ("budget", "hold_budget")}
