"""The routing losses. Those of depth routing are given per token and depend only on that token's own sequence, so they
add up the same way as the language-model loss over accumulation steps and processes."""

import sys
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from .batch import Batch
from .errors import MoDError
from .report import RoutingReport
from .selection import Decision

IGNORED = -100


def budget_loss(report: RoutingReport, batch: Batch, budget: float, prompt: bool = False) -> Tensor:
    """[tokens]: the squared distance between the budget and what the token's sequence realised, in the routed part of
    its `prompt` or in the rest."""
    documents, others = batch.documents(), batch.first | (batch.flatten(report.prompt) != prompt)

    def total(flops: Tensor) -> Tensor:  # a first token has no choice, so it is left out
        flat = batch.flatten(flops).masked_fill(others, 0)
        return flat.new_zeros(len(flat) + batch.rows + 1).index_add(0, documents, flat)[documents]

    dense = total(report.dense_flops)
    return ((total(report.flops) - budget * dense) / dense.clamp(min=1)).square()


def membership_loss(decisions: Iterable[Decision], batch: Batch) -> Tensor:
    """[tokens]: how badly the causal scores predict top-k's choice, as binary cross-entropy over the units."""
    losses = [F.binary_cross_entropy_with_logits(d.margin, d.keep.to(d.margin), reduction="none") for d in decisions]
    return torch.stack(losses).mean(0).masked_fill(batch.first, 0)


def balancing_loss(backbone: PreTrainedModel, router_logits: Sequence[Tensor]) -> Tensor:
    """The backbone's own loss for spreading a batch over its experts, on the tokens that reached them."""
    stock, config = sys.modules[type(backbone).__module__].load_balancing_loss_func, backbone.config
    return stock(tuple(router_logits), config.num_experts, config.num_experts_per_tok)


def insist_on(routing_loss: Tensor, hidden: Tensor | None) -> None:
    """Fail a backward pass that reaches `hidden` without the routing loss: the routers would drift off the budget.

    The loss is computed later than the hidden states, so autograd visits it earlier.
    """
    if hidden is None or not (routing_loss.requires_grad and hidden.requires_grad) or torch.compiler.is_compiling():
        return
    visits: list[None] = []

    def check(gradient: Tensor) -> None:
        if not visits:
            raise MoDError(
                "This training loss leaves out the routing loss. Add the decoder's output.routing_loss to it. "
                "To train without it, set config.routing_loss_weight to 0."
            )

    routing_loss.register_hook(lambda gradient: visits.append(None))
    hidden.register_hook(check)


def next_token_labels(labels: Tensor, batch: Batch) -> Tensor:
    """[rows, length]: each place's target. Nothing is predicted from or into padding, or across documents."""
    real = batch.column_order[:, batch.past :] >= 0
    predicted = real[:, :-1] & real[:, 1:] & ~batch.unflatten(batch.first)[:, 1:]
    return F.pad(labels[:, 1:].to(real.device).masked_fill(~predicted, IGNORED), (0, 1), value=IGNORED)
