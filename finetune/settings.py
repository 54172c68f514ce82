"""The settings of a run: defaults, under a YAML recipe, under what was asked for directly."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

import yaml

from hf_mod.checkpoint.arguments import check_amount, check_count
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import LOSS_ON, PACKINGS
from hf_mod.model.configuration_mod import check_routing_names
from hf_mod.model.errors import MoDError, check_choice

STEPS = 160
ROUTING_RATE, WARM_UP = 2.5e-4, 8
SCRATCH_WARM_UP = 200
BACKBONE_RATES = {"lora": 3e-4, "all": 1e-5}
_LORA = {"lora_rank": 16, "routers_first": 0.25, "adapter": False}
_CHOICES = {
    "train": ("routers", "lora", "all"),
    "packing": PACKINGS,
    "loss_on": LOSS_ON,
    "mixed_precision": ("no", "bf16", "fp16"),
}
_LEAST = {"steps": 1, "batch_size": 1, "accumulate": 1, "lora_rank": 1, "eval_windows": 1, "max_tokens": 32}
_LEAST |= {"warm_up": 0, "save_every": 0, "eval_every": 0}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Settings:
    """docs/fine-tuning.md describes each. None stands for a default that depends on the others, or on the model."""

    data: list[str] | None = None
    column: str | None = None
    packing: str = "apart"
    loss_on: str = "answers"
    length: int | None = None
    max_tokens: int | None = None

    from_scratch: bool = False
    preset: str | None = None
    routing: dict[str, Any] | None = None

    train: str | None = None
    lm_weight: float | None = None
    reference: str | None = None
    lora_rank: int | None = None
    routers_first: float | None = None
    adapter: bool | None = None

    budget: float | None = None
    budget_range: list[float] | None = None
    hold_budget: bool | None = None
    capacity: list[float] | None = None
    anneal: float | None = None

    steps: int | None = None
    max_minutes: float | None = None
    max_flops: float | None = None
    batch_size: int = 1
    accumulate: int | None = None
    learning_rate: float | None = None
    backbone_rate: float | None = None
    warm_up: int | None = None
    clip: float = 1.0
    seed: int = 0

    device: str | None = None
    dtype: str | None = None
    mixed_precision: str | None = None
    gradient_checkpointing: bool = False

    save_every: int = 100
    eval_every: int = 100
    eval_windows: int = 4
    log_with: list[str] | None = None

    @property
    def windows_per_process(self) -> int:
        """In one step."""
        return self.batch_size * (self.accumulate or 1)

    @property
    def one_or_each_capacity(self) -> float | list[float] | None:
        return self.capacity[0] if self.capacity and len(self.capacity) == 1 else self.capacity

    def as_yaml(self) -> str:
        return yaml.safe_dump({k: v for k, v in asdict(self).items() if v is not None}, sort_keys=False)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def gather(recipe: Name | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user has set, in the recipe or over it."""
    below, above = {} if recipe is None else _typed(_read(Path(recipe)), f" in {recipe}"), _typed(given, "")
    if "train" in below and above.get("train", below["train"]) != below["train"]:  # these went with the recipe's mode
        below = {name: value for name, value in below.items() if name not in (*_LORA, "backbone_rate")}
    if above.keys() & {"budget", "capacity"}:  # each decides the other
        below = {name: value for name, value in below.items() if name not in ("budget", "capacity")}
    if "routing" in below and "routing" in above:
        above["routing"] = below["routing"] | above["routing"]
    return below | above


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """Check the settings, and fill in each default that does not depend on the model."""
    settings = Settings(**chosen)
    for name, choices in _CHOICES.items():
        if getattr(settings, name) is not None:
            check_choice(flag(name), getattr(settings, name), choices)
    for name, least in _LEAST.items():
        if getattr(settings, name) is not None:
            check_count(flag(name), getattr(settings, name), least)
    for name in ("learning_rate", "backbone_rate", "max_minutes", "max_flops", "clip"):
        if (value := getattr(settings, name)) is not None and not 0 < value < 1e30:
            raise MoDError(f"{flag(name)} must be above 0 and finite, not {value}.")
    if not 0 <= (settings.lm_weight or 0) <= 1:
        raise MoDError(f"--lm-weight must be from 0 (distillation alone) to 1, not {settings.lm_weight}.")
    for name in ("routers_first", "anneal"):
        if not 0 <= (value := getattr(settings, name) or 0) < 1:
            raise MoDError(f"{flag(name)} is a share of the run, from 0 to under 1, not {value}.")
    check_amount(settings.budget, settings.capacity)
    if (span := settings.budget_range) is not None and not (len(span) == 2 and 0 < span[0] <= span[1] <= 1):
        raise MoDError(f"--budget-range takes the lowest budget and the highest, such as 0.5 0.9, not {span}.")

    _check_start(settings)
    train = settings.train or ("all" if settings.from_scratch else "routers")
    defaults: dict[str, Any] = {"backbone_rate": BACKBONE_RATES.get(train)}
    defaults |= _LORA if train == "lora" else dict.fromkeys(_LORA)
    for name, default in defaults.items():
        if default is None and getattr(settings, name) not in (None, False):
            advice = "Leave it out" if settings.from_scratch else "Add --train lora"
            raise MoDError(f"{flag(name)} has no effect with --train {train}. {advice}.")
    defaults |= {"train": train, "steps": None if settings.max_minutes or settings.max_flops else STEPS}
    if settings.from_scratch:  # its rates depend on the width
        defaults |= {"backbone_rate": None, "warm_up": SCRATCH_WARM_UP}
    else:
        defaults |= {"learning_rate": ROUTING_RATE, "warm_up": WARM_UP}
    # `accelerate launch` passes on these two settings of its own.
    defaults["accumulate"] = int(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1))
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    check_choice("Accelerate's mixed precision", launched, _CHOICES["mixed_precision"])
    defaults["mixed_precision"] = None if launched == "no" else launched
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})


def _check_start(settings: Settings) -> None:
    if not settings.from_scratch:
        for name in ("preset", "routing"):
            if getattr(settings, name) is not None:
                raise MoDError(f"{flag(name)} shapes a new model. Add --from-scratch, or give it to `hf-mod convert`.")
    elif settings.data is None:
        raise MoDError("--from-scratch needs --data: a fresh model has no text of its own to sample.")
    elif settings.train not in (None, "all"):
        raise MoDError(f"--from-scratch trains all of the weights. Leave out --train {settings.train}.")
    check_routing_names(settings.routing or {})


def _read(file: Path) -> dict[Any, Any]:
    try:
        content = file.read_bytes()
        values, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise MoDError(f"Cannot read the recipe {file}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = "" if mark is None else f", line {mark.line + 1},"
        raise MoDError(f"{file}{place} is not valid YAML: {getattr(error, 'problem', error)}.") from None
    if values is None or tree is None:
        return {}
    if not isinstance(values, dict):
        raise MoDError(f'{file} must be a list of lines such as "steps: 200".')
    names = [str(key.value).replace("-", "_") for key, _ in tree.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise MoDError(f'{file} sets "{twice[0]}" twice. Keep one.')
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def _typed(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    known, hints = [field.name for field in fields(Settings)], get_type_hints(Settings)
    typed: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            advice = f'Did you mean "{near[0]}"?' if near else f"These are: {', '.join(known)}."
            raise MoDError(f'"{name}"{where} is not a setting. {advice}')
        if value is None:
            continue
        kind = next((each for each in get_args(hints[name]) if each is not NoneType), hints[name])
        if name == "routing":
            if not isinstance(value, Mapping):
                raise MoDError(f'"routing"{where} must map names to values, such as {{gate: raw}}, not {value!r}.')
            typed[name] = {str(key): list(each) if isinstance(each, tuple) else each for key, each in value.items()}
        elif get_args(kind):
            items = value if isinstance(value, list | tuple) else [value]
            typed[name] = [_convert(item, get_args(kind)[0], f'Each of "{name}"{where}') for item in items]
        elif name == "mixed_precision" and value is False:  # YAML's reading of "no"
            typed[name] = "no"
        else:
            typed[name] = _convert(value, kind, f'"{name}"{where}')
    return typed


def _convert(value: Any, kind: type, label: str) -> Any:
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is str and type(value).__module__ == "torch":  # a dtype or a device
        return str(value).removeprefix("torch.")
    if kind is float and not isinstance(value, bool):
        try:
            return float(value)  # YAML reads 5e-4 as text
        except (TypeError, ValueError):
            pass
    if type(value) is not kind:
        raise MoDError(f"{label} must be {_KINDS[kind]}, not {value!r}.")
    return value
