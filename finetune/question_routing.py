"""Question routing is not trained. A result keeps it as it is stored, unless the backbone has changed under it."""

from torch import Tensor

from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.stored import stored_tensors
from hf_mod.checkpoint.writing import routing_state
from hf_mod.finetune.settings import Settings
from hf_mod.model.configuration_mod import AUTO, MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM

PREFIX = "model.question_router."
DROPPED = (
    "Question routing was fitted to the backbone as it was, so the result goes without it. To fit it again: "
    "hf-mod export OUT DENSE, and then hf-mod convert DENSE NEW --prompt-budget auto"
)


def check_run(config: MoDConfig, settings: Settings) -> None:
    if config.skim_layers is None:
        return
    nothing_named = settings.prompt_budget is None and not settings.amount
    if nothing_named and config.budget == 1 and config.prompt_budget in (None, AUTO):
        raise MoDError(
            "There is nothing to train: finetune does not train question routing. "
            "To train other routers, give --prompt-budget 0.625 or --budget 0.75."
        )
    if settings.adapter:
        raise MoDError("An adapter would change the backbone under this model's question routing. Leave out --adapter.")


def drop(config: MoDConfig) -> None:
    config.skim_layers, config.prompt_budget = None, None if config.prompt_budget == AUTO else config.prompt_budget


def routing_to_save(model: MoDForCausalLM, source: Name) -> dict[str, Tensor]:
    """The estimator comes from the `source`, since the run may have held it in another dtype."""
    state = {name: tensor for name, tensor in routing_state(model).items() if not name.startswith(PREFIX)}
    if model.config.skim_layers is None:
        return state
    return state | {name: tensor for name, tensor in stored_tensors(str(source)) if name.startswith(PREFIX)}
