"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from hf_mod.errors import MoDError
from hf_mod.finetune.distillation import Distillation
from hf_mod.finetune.optimiser import ScaledAdam
from hf_mod.modeling_mod import MoDForCausalLM
from hf_mod.progress import progress

WARM_UP = 8  # steps
FIRST_PRICE = 1.0
PRICE_GAIN = 2.0  # how far the price of FLOPs moves in a step, for each unit of overspending


def shuffled(indices: Sequence[int], seed: int) -> Iterator[int]:
    """The indices without end, in a new order for each pass."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from (indices[i] for i in torch.randperm(len(indices), generator=generator).tolist())


def train(
    accelerator: Accelerator,
    model: MoDForCausalLM,
    batches: Iterator[Tensor],
    probe: Tensor,
    steps: int,
    rate: float,
    max_minutes: float | None,
) -> list[dict[str, float]]:
    """Train the routers and bypasses on this process's `batches`. Returns each step's figures, over all processes."""
    device, config = accelerator.device, model.config
    model.requires_grad_(False).train().model.routes.requires_grad_(True)
    model.model.backbone.eval()  # it is the teacher too, so no dropout
    optimiser = ScaledAdam(model.model.routes, lambda: model.model(probe.to(device)), rate)
    distillation = accelerator.prepare(Distillation(model))
    target = config.target_budget(config.budget)
    steered = config.selection == "threshold"  # top-k spends its budget by construction
    price, history = FIRST_PRICE if steered else 0.0, []
    started, elapsed = time.monotonic(), 0.0

    with progress("Training", steps, accelerator.is_main_process) as advance:
        for step in range(steps):
            losses = distillation(next(batches).to(device), price)
            accelerator.backward(losses.total)
            done = max(step / steps, elapsed / (60 * max_minutes) if max_minutes else 0.0)
            norm = optimiser.step(min((step + 1) / min(WARM_UP, 1 + steps // 4), 1.0) * (1 - done))

            clock = losses.kl.new_tensor(time.monotonic() - started)
            kl, budget, elapsed = accelerator.reduce(torch.stack([losses.kl, losses.budget, clock]), "mean").tolist()
            if not math.isfinite(kl + norm):
                raise MoDError(f"The loss is not finite at step {step + 1}. Try a lower --learning-rate, or float32.")
            if steered:
                price += PRICE_GAIN * (budget - target)
            history.append({"step": step + 1, "kl": kl, "budget": budget, "price": price, "gradient_norm": norm})
            advance(f"KL {kl:.3f}, budget {budget:.3f}")
            if max_minutes and elapsed >= 60 * max_minutes:
                break
    model.eval().requires_grad_(False)
    return history
