"""Running a stock mixture of experts on flat tokens, with or without no-op experts beside its own."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .modules import is_stock
from .routers import Route

EXPERT_WEIGHTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]  # each [experts, outputs, inputs]


class Picks(NamedTuple):
    """The experts that the stock router picks for each token, best first."""

    inputs: Tensor  # [tokens, width]
    logits: Tensor  # [tokens, experts]
    weights: Tensor  # [tokens, picks]
    experts: Tensor  # [tokens, picks]


def pick_experts(block: Any, h: Tensor, router_logits: list[Tensor] | None = None) -> Picks:
    if block.training and (jitter := getattr(block, "jitter_noise", 0)):
        h = h * torch.empty_like(h).uniform_(1 - jitter, 1 + jitter)
    picks = Picks(h, *(part.to(h.device) for part in block.gate(h)))
    if router_logits is not None:
        router_logits.append(picks.logits)
    return picks


def against_no_ops(picks: Picks, route: Route, z: Tensor) -> tuple[Tensor, Tensor]:
    """How far each pick's logit is above that of the no-op expert that would displace it, and those logits.

    Among real and no-op experts together, the last pick stays in the top k if it beats the best no-op, the one before
    it if it beats the second best, and so on. So a joint top-k is a threshold on these scores, [tokens, picks], and
    raising the threshold is the same as raising every no-op's logit.
    """
    no_ops = route.router(z.detach()).to(z.device).sort(1).values
    return picks.logits.detach().gather(1, picks.experts) - no_ops, no_ops


def share_with_no_ops(block: Any, picks: Picks, no_ops: Tensor, real: Tensor) -> Picks:
    """The weights that the stock router would give if the no-ops were among its experts."""
    logits = picks.logits.to(no_ops.dtype)
    own = logits.gather(1, picks.experts)
    picked_only = getattr(getattr(block.gate, "base_layer", block.gate), "norm_topk_prob", True)  # Mixtral always does
    rivals = torch.where(real, own, no_ops) if picked_only else torch.cat([logits, no_ops], 1)
    return picks._replace(weights=(own - rivals.logsumexp(1, keepdim=True)).exp().to(picks.weights.dtype))


def mix_experts(block: Any, picks: Picks, real: Tensor | None = None) -> Tensor:
    """[tokens, width]: the weighted sum of the picks, or of those that are `real`. No other is computed."""
    experts, h = block.experts, picks.inputs
    plain = is_stock(experts) and type(experts.down_proj) is nn.Parameter and h.is_cpu
    if real is None and not plain:
        return experts(h, picks.experts, picks.weights).to(h.device)
    chosen = picks.experts.flatten()
    pairs = chosen.argsort(stable=True)
    if real is not None:
        pairs = pairs[real.flatten()[pairs]]
    if not len(pairs):
        return torch.zeros_like(h)
    tokens, chosen = pairs // picks.experts.shape[1], chosen[pairs]
    inputs, weights = h.index_select(0, tokens), picks.weights.flatten().index_select(0, pairs)[:, None]
    outputs = _grouped(experts, inputs, chosen) * weights if plain else experts(inputs, chosen[:, None], weights)
    return torch.zeros_like(h).index_add(0, tokens, outputs.to(h))


def _grouped(experts: Any, inputs: Tensor, chosen: Tensor) -> Tensor:
    """Each row through its expert, with the rows sorted by expert. Unlike the stock grouped product, this takes any
    dtype and width."""
    used, counts = (part.tolist() for part in chosen.unique_consecutive(return_counts=True))
    widen, narrow = experts.gate_up_proj, experts.down_proj
    if widen.requires_grad and torch.is_grad_enabled():  # indexing would make a whole gradient for each expert
        widen, narrow = widen.unbind(), narrow.unbind()
    outputs = []
    for expert, rows in zip(used, inputs.split(counts), strict=True):
        gate, up = F.linear(rows, widen[expert]).chunk(2, -1)
        outputs.append(F.linear(experts.act_fn(gate) * up, narrow[expert]))
    return torch.cat(outputs)


def warn_if_unadapted(model: nn.Module, adapters: Any) -> None:
    """PEFT finds fused experts by a stock `model_type`, so under ours `target_modules` passes them over."""
    if not isinstance(adapters, Mapping) or not any(name.endswith(".mlp.experts") for name, _ in model.named_modules()):
        return
    if any(not getattr(config, "target_parameters", True) for config in adapters.values()):
        warnings.warn(
            "This LoRA leaves the experts as they are: they are parameters, which target_modules cannot name. "
            f"To adapt them, add target_parameters={EXPERT_WEIGHTS}.",
            stacklevel=4,
        )
