"""Asking a named engine, before long work starts, whether it will take the passes that come later."""

import torch

from hf_mod.calibration.stream import Stream
from hf_mod.data.samples import Samples
from hf_mod.model.budgets import Setting
from hf_mod.model.modeling_mod import MoDForCausalLM


def can_refuse(engine: str) -> bool:
    """The PyTorch reference takes every pass, and "auto" falls back to it."""
    return engine not in ("auto", "torch")


@torch.no_grad()
def use_engine(model: MoDForCausalLM, engine: str) -> None:
    """Set the engine of a model in `eval()`. One that can refuse is tried on a few tokens, and so says why at once."""
    model.set_engine(engine)
    if not can_refuse(engine):
        return
    decoder, ids = model.model, torch.zeros(1, 2, dtype=torch.long, device=model.model.budget_table.thresholds.device)
    model(ids, use_cache=True, output_routing=True)  # as in sampling and measuring
    if model.config.selection == "topk":
        model(ids, routing="topk")
    prompt = not model.config.has_routes
    if prompt and model.config.prompt_budgets is None:  # question routing's passes are dense ones
        return
    stream = Stream(decoder, Samples.plain(ids.cpu()), prompt)  # as in calibration
    for unit in decoder.costs.units:
        stream.advance(unit, Setting(0.5, 0.0))
