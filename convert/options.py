"""What a conversion was asked for, checked before any weight is read."""

from typing import Any

from hf_mod.checkpoint.arguments import Capacity, check_amount
from hf_mod.checkpoint.source.model import Source
from hf_mod.model.configuration_mod import MoDConfig, check_routing_names, check_share
from hf_mod.model.errors import MoDError


def refuse_without_calibration(**options: Any) -> None:
    """These options only steer calibration, so each must be None."""
    if unused := [name.replace("_", "-") for name, value in options.items() if value is not None]:
        raise MoDError(f"--{unused[0]} has no effect with --no-calibrate. Give it to `hf-mod finetune` instead.")


def configure(
    source: Source,
    budget: float | None,
    prompt_budget: float | None,
    preset: str,
    capacity: Capacity | None,
    routing: dict[str, Any],
    calibrate: bool,
) -> MoDConfig:
    check_routing_names(routing)
    check_amount(budget, capacity)
    amount: dict[str, Any] = {"budget": budget, "prompt_budget": prompt_budget}
    if prompt_budget is not None:
        check_share("prompt budget", prompt_budget)
    answers_dense = prompt_budget is not None and budget in (None, 1) and capacity is None
    if answers_dense or not calibrate:
        amount |= {"budget": 1.0, "budgets": [1.0]}
    config = MoDConfig(
        text_config=source.config, preset=preset, capacity=capacity, source=source.name, **amount, **routing
    )
    if answers_dense and prompt_budget == 1:
        raise MoDError("With --prompt-budget 1.0 and no --budget, nothing would be routed. Lower one of them.")
    return config
