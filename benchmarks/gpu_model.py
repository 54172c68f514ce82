"""A model of Llama-3-8B's shape with random weights, which skips as much of each unit as a real checkpoint does."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.model.budgets import Setting

# `model.budget_table.capacities` of SmolLM2-135M, converted by `hf-mod convert` with 16,384 tokens of WikiText-2, at
# budgets 0.5 and 0.75. In hundredths, for attention and then the MLP of each of its 30 layers.
CAPACITIES = {
    0.5: "30 57 96 42 55 27 48 27 57 31 42 35 20 37 10 38 17 43 37 44 64 39 80 22 35 25 68 15 24 11 "
    "22 10 77 23 50 20 52 29 83 51 80 58 60 49 53 62 78 40 60 38 26 43 35 48 43 55 37 88 38 87",
    0.75: "56 67 100 64 75 51 76 48 84 52 73 56 50 57 41 57 57 64 67 67 86 68 94 64 76 66 90 58 71 56 "
    "75 55 94 72 90 74 94 80 95 88 100 85 83 78 82 86 94 70 88 68 62 69 78 72 75 75 70 100 73 96",
}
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
def build() -> tuple[Any, Any]:
    """The stock model and the routed one, in bfloat16 on the GPU. They share their weights."""
    torch.manual_seed(0)
    config = MoDConfig(text_config=LlamaConfig(**LLAMA_3_8B), budgets=[*CAPACITIES, 1.0])
    with torch.device("cuda"):
        model = MoDForCausalLM._from_config(config, dtype=torch.bfloat16).eval()
    # With the default scales all tokens drift towards one vector, and a text's routes would hardly vary.
    model.get_input_embeddings().weight.normal_()
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "bypass.up.weight")):
            weight.normal_(std=0.1 * weight.shape[1] ** -0.5)
    for row, budget in enumerate(CAPACITIES):
        _calibrate(model.model, row, _capacities(model.model, budget))
    with torch.device("meta"):
        stock = LlamaForCausalLM(model.model.backbone.config)
    stock.model, stock.lm_head = model.model.backbone, model.lm_head
    return stock.eval(), model


def _capacities(decoder: Any, budget: float) -> list[float]:
    """Each layer takes those at its depth. MLPs weigh more in this shape, so one factor on the odds restores the budget."""
    real, depth = [int(share) / 100 for share in CAPACITIES[budget].split()], decoder.config.num_hidden_layers
    shares = [real[2 * (unit.layer * 30 // depth) + (not unit.attends)] for unit in decoder.costs.units]
    return decoder.costs.solve(budget, lambda t: [t * s / (t * s + (1 - t) * (1 - s)) for s in shares])


def _calibrate(decoder: Any, row: int, capacities: list[float]) -> None:
    """Unit by unit, put the threshold where it lets the capacity through."""
    table, batch = decoder.budget_table, decoder.batch(torch.randint(decoder.config.vocab_size, (4, 1024)).cuda())
    x, decoder.engine = decoder.embed(batch), "torch"
    for column, (unit, capacity) in enumerate(zip(decoder.costs.units, capacities, strict=True)):
        z = decoder.stock_layers()[unit.layer].normalise(x)
        threshold = float(decoder.routes[unit.name].router(z).quantile(1 - capacity))
        table.capacities[row, column], table.thresholds[row, column] = capacity, threshold
        x = decoder.run_unit(unit, x, batch, Setting(capacity, threshold))[0]
    decoder.engine = "auto"
