"""A recipe as the commands that repeat it."""

import json
import shlex
from typing import Any

from hf_mod.checkpoint.recipe import SAMPLED, Step, current_steps
from hf_mod.model.configuration_mod import ROUTING_FIELDS

_OPTIONS = {
    "convert": (
        *("subfolder", "source_revision", "column", "preset", "budget", "prompt_budget", "capacity"),
        *("tokens", "length", "mix", "dtype", "seed"),
    ),
    "eval": (
        *("column", "packing", "loss_on", "budget", "prompt_budget", "capacity"),
        *("reference", "windows", "length", "dtype", "quantize"),
    ),
}
# Every other setting that a fine-tuning step records is an option that decides the weights.
_NOT_REPEATED = (
    *("planned_steps", "tokens", "flops", "config", "processes", "routing"),
    *("save_every", "eval_every", "log_with"),
)
_SWITCHES = {
    ("calibrate", False): "--no-calibrate",
    ("trust_remote_code", True): "--trust-remote-code",
    ("hold_budget", True): "--hold-budget",
    ("from_scratch", True): "--from-scratch",
    ("adapter", True): "--adapter",
}


def commands(steps: list[Step], source: str | None) -> list[str]:
    """Shell lines. Measurements of weights that have changed since are left out."""
    lines, model, current = [], "MODEL", current_steps(steps)
    for number, step in enumerate((s for s in steps if s.command != "eval" or any(s is c for c in current)), 1):
        if step.command == "convert" or step.settings.get("from_scratch"):
            model = step.settings.get("config") or source or "SOURCE"
            model = f"./{model}" if model.startswith("-") else model
        if step.command == "eval":
            lines.append(shlex.join(["hf-mod", "eval", model, *_options(step)]))
        elif step.command in ("convert", "finetune"):
            processes = step.settings.get("processes", 1)
            launcher = f"torchrun --nproc_per_node {processes} -m hf_mod." if processes > 1 else "hf-mod "
            line = launcher + shlex.join([step.command, model, model := f"step-{number}", *_options(step)])
            lines.append(line + (f"  # ran {step.settings['steps']} steps" if step.settings.get("max_minutes") else ""))
        else:
            lines.append(f"# {(model := f'step-{number}')}: saved from Python, where the weights may have changed")
    return lines


def _options(step: Step) -> list[str]:
    settings = step.settings | {"steps": step.settings.get("planned_steps", step.settings.get("steps"))}
    if settings.get("budget") is not None:
        settings["capacity"] = None  # each decides the other
    sources = step.sources or ([] if step.data in (None, SAMPLED) else [str(step.data)])
    words = [word for source in sources for word in ("--data", source)]
    for name in _OPTIONS.get(step.command) or [name for name in settings if name not in _NOT_REPEATED]:
        if (value := settings.get(name)) is not None and not isinstance(value, bool):
            value = ",".join(map(str, value)) if name == "capacity" and isinstance(value, list) else value
            words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
    words += [switch for (name, value), switch in _SWITCHES.items() if settings.get(name) is value]
    if step.command != "convert" and settings.get("hold_budget") is False:
        words.append("--no-hold-budget")
    routing = step.settings if step.command == "convert" else step.settings.get("routing") or {}
    for name, value in routing.items():
        if name in ROUTING_FIELDS:
            words += ["--routing", f"{name}={_value(value)}"]
    return words


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
