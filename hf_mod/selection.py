"""Which tokens run a unit. The first token of a sequence always does: it is the attention sink."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import Batch, Tokens
from .budgets import Setting
from .routers import Route

Rule = Callable[[Tensor], Tensor]  # from the tokens' margins to which of them run, in place of `margin > 0`

SHARPNESS = 2.0  # of the straight-through gradient, for scores with a spread of 1


class Decision(NamedTuple):
    """One unit's verdict on each token."""

    score: Tensor  # the router's
    margin: Tensor  # how far the causal score, the router's or the predictor's, is above the threshold
    keep: Tensor

    def straight_through(self, first: Tensor) -> Tensor:
        """`keep` as 0 or 1, with the gradient of a sigmoid around the threshold."""
        soft = torch.sigmoid(SHARPNESS * self.margin).masked_fill(first, 0)
        return self.keep + (soft - soft.detach())


def decide(route: Route, z: Tensor, batch: Batch, setting: Setting, topk: bool, rule: Rule | None = None) -> Decision:
    score = route.router(z)[:, 0].to(z.device)
    causal = score if route.predictor is None else route.predictor(z)[:, 0].to(z.device)
    margin = causal - setting.threshold
    if topk:
        return Decision(score, margin, top_k(score.detach(), batch, setting.capacity))
    return Decision(score, margin, (margin > 0) | batch.first if rule is None else rule(margin))


def tokens_kept(capacity: float, length: int) -> int:
    return max(1, int(capacity * length + 0.5))


def top_k(scores: Tensor, batch: Batch, capacity: float) -> Tensor:
    """The best-scoring share of each sequence or packed document. It looks ahead, so a decoder cannot use it."""
    scores = scores.masked_fill(batch.first, torch.inf)
    if batch.is_rectangular:
        ranking = batch.unflatten(scores).argsort(dim=1, descending=True, stable=True)
        best = ranking[:, : tokens_kept(capacity, batch.length)]
        return torch.zeros_like(ranking, dtype=torch.bool).scatter(1, best, True).flatten()
    documents = batch.documents()
    ranking = scores.argsort(descending=True, stable=True)
    ranking = ranking[documents[ranking].argsort(stable=True)]  # by document, and within each by score
    lengths = torch.bincount(documents)
    rank = torch.arange(len(scores), device=scores.device) - (lengths.cumsum(0) - lengths)[documents]
    kept = (capacity * lengths.double() + 0.5).long().clamp(min=1)
    return torch.zeros_like(batch.first).scatter(0, ranking, rank < kept[documents])


def split(keep: Tensor, batch: Batch, topk_capacity: float | None) -> tuple[Tokens, Tensor]:
    """The chosen tokens, in their original order, and the index of the others."""
    if topk_capacity is not None and batch.is_rectangular:
        per_row = tokens_kept(topk_capacity, batch.length)  # fixed by the length: no need to ask the device
        count = batch.rows * per_row
    else:
        per_row, count = None, int(keep.sum())
    index = keep.argsort(descending=True, stable=True)
    return batch.tokens if count == len(keep) else Tokens(batch, index[:count], per_row), index[count:]
