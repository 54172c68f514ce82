"""A model of Llama-3-8B's shape with random weights, which skips as much of each unit as a real checkpoint does."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.model.budgets import Setting, runs_dense
from hf_mod.model.modeling_mod import MoDModel

# The capacities of SmolLM2-135M after `hf-mod convert`, in hundredths, for attention and then the MLP of each of its 30
# layers: from `budget_table` at `BUDGET`, and from `prompt_table` at `PROMPT_BUDGET`.
BUDGET, PROMPT_BUDGET = 0.75, 0.5
CAPACITIES = (
    "71 70 100 64 85 34 80 48 84 53 70 56 53 58 40 57 67 61 61 63 89 65 91 86 77 64 91 61 76 57 "
    "78 57 96 73 90 79 96 79 96 87 100 87 82 79 82 88 94 72 89 69 59 66 77 71 74 75 71 73 66 100"
)
PROMPT_CAPACITIES = (
    "100 88 100 81 100 34 90 64 83 63 78 57 52 62 34 50 53 52 65 47 75 50 89 48 61 47 73 45 53 36 "
    "39 32 96 70 78 80 15 27 73 64 11 31 3 11 33 42 2 9 0 2 0 3 0 4 0 4 0 0 0 0"
)
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": None,
    "eos_token_id": None,  # so that every run decodes as many tokens
}


@torch.no_grad()
def build(shape: dict[str, Any], device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The stock model and the routed one, which share their weights. Its gate passes every prompt as a look-up."""
    torch.manual_seed(0)
    tables = {"budgets": [BUDGET, 1.0], "prompt_budgets": [PROMPT_BUDGET, 1.0]}
    config = MoDConfig(text_config=LlamaConfig(**shape), budget=1.0, prompt_budget="auto", **tables)
    with torch.device(device):
        model = MoDForCausalLM._from_config(config, dtype=dtype).eval()
    model.set_prompt_budget(None)
    own = model.model.question_router
    for weight in own.gate.radius, own.gate.probe.bias, own.router.probe.bias:
        weight.fill_(1e4)
    # With the default scales all tokens drift towards one vector, and a text's routes would hardly vary.
    model.get_input_embeddings().weight.normal_()
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "bypass.up.weight")):
            weight.normal_(std=0.1 * weight.shape[1] ** -0.5)
    _calibrate(model.model, _by_depth(model.model, CAPACITIES, BUDGET), prompt=False)
    _calibrate(model.model, _by_depth(model.model, PROMPT_CAPACITIES, PROMPT_BUDGET), prompt=True)
    with torch.device("meta"):
        stock = LlamaForCausalLM(model.model.backbone.config)
    stock.model, stock.lm_head = model.model.backbone, model.lm_head
    return stock.eval(), model


def _by_depth(decoder: MoDModel, hundredths: str, budget: float) -> list[float]:
    """Each layer takes those at its depth. MLPs weigh more here, so a factor on the odds restores the budget."""
    real, depth = [int(share) / 100 for share in hundredths.split()], decoder.config.num_hidden_layers
    layers = [int((unit.layer + 0.5) * len(real) / 2 / depth) for unit in decoder.costs.units]
    shares = [real[2 * layer + (not unit.attends)] for layer, unit in zip(layers, decoder.costs.units, strict=True)]

    def scaled(t: float) -> list[float | None]:
        moved = (t * share / (t * share + (1 - t) * (1 - share)) for share in shares)
        return [None if runs_dense(decoder.config, share) else share for share in moved]

    return [1.0 if share is None else share for share in decoder.costs.solve(budget, scaled)]


def _calibrate(decoder: MoDModel, capacities: list[float], prompt: bool) -> None:
    """Unit by unit, put the threshold where it lets the capacity through."""
    routes, table = decoder.routing(prompt)
    batch = decoder.batch(torch.randint(decoder.config.vocab_size, (4, 1024)).to(decoder.device))
    x, decoder.engine = decoder.embed(batch), "torch"
    tokens = torch.ones_like(batch.first) if prompt else None
    for column, (unit, capacity) in enumerate(zip(decoder.costs.units, capacities, strict=True)):
        z = decoder.layer_adapters()[unit.layer].normalise(x)
        threshold = float(routes[unit.name].router(z).quantile(1 - capacity))
        table.capacities[0, column], table.thresholds[0, column] = capacity, threshold
        x = decoder.run_unit(unit, x, batch, Setting(capacity, threshold), tokens)[0]
    decoder.engine = "auto"
