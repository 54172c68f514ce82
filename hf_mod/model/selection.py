"""Which tokens run a unit. The first token of a sequence always does: it is the attention sink."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batch import Batch, Tokens
from .budgets import Setting, normal_quantile
from .errors import MoDError
from .routers import Route

Rule = Callable[[Tensor], Tensor]  # from the tokens' margins to which of them run, in place of `margin > 0`

SHARPNESS = 2.0  # of the straight-through gradient, for scores with a spread of 1


class Decision(NamedTuple):
    """One unit's verdict on each token, [tokens]. With no-op experts, on each of its picks, [tokens, picks]."""

    score: Tensor  # the router's
    margin: Tensor  # how far the causal score, which is the router's, the predictor's or random, is above the threshold
    keep: Tensor

    def straight_through(self, first: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[tokens]: the share of the unit that each ran, with the gradient of a sigmoid around the threshold."""
        runs = self.runs(first).to(dtype or self.margin.dtype)
        return runs.mean(1) if runs.ndim == 2 else runs

    def runs(self, first: Tensor) -> Tensor:
        """`keep` as 0 or 1, with that gradient."""
        soft = torch.sigmoid(SHARPNESS * self.margin).masked_fill(first[:, None] if self.keep.ndim == 2 else first, 0)
        return self.keep + (soft - soft.detach())

    def gate(self, kind: str, first: Tensor) -> Tensor:
        """What each token's update is multiplied by, if it runs."""
        gate = self.score if kind == "raw" else torch.sigmoid(self.score)
        if kind == "none":  # exactly 1, but the loss reaches the router through it
            gate = 1 + (gate - gate.detach())
        return gate.masked_fill(first, 1)


class Group(NamedTuple):
    """The tokens that one router decides for."""

    route: Route
    setting: Setting
    tokens: Tensor | None = None  # [tokens], bool; None for all


def wants_topk(routing: str | None, by_default: bool) -> bool:
    """What a `routing` argument asks for."""
    if routing not in (None, "causal", "topk"):
        raise MoDError(f'routing must be "causal" or "topk", not {routing!r}.')
    return by_default if routing is None else routing == "topk"


def scores(route: Route, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Each [tokens]: the router's score, the one that top-k ranks by, and the causal one that a threshold cuts."""
    score = route.router(z)[:, 0].to(z.device)
    ranking = score if route.random_seed is None else random_scores(route.random_seed, batch).to(score)
    return score, ranking, ranking if route.predictor is None else route.predictor(z)[:, 0].to(z.device)


def decide(route: Route, z: Tensor, batch: Batch, setting: Setting, topk: bool, rule: Rule | None = None) -> Decision:
    score, ranking, causal = scores(route, z, batch)
    margin = causal - setting.threshold
    if topk and rule is None:
        return Decision(score, margin, top_k(ranking.detach(), batch, setting.capacity))
    return Decision(score, margin, (margin > 0) | batch.first if rule is None else rule(margin))


def decide_groups(groups: Sequence[Group], z: Tensor, batch: Batch, topk: bool, rule: Rule | None) -> Decision:
    """Each token goes by its group's router. One that is in no group runs."""
    if len(groups) == 1 and groups[0].tokens is None:
        return decide(groups[0].route, z, batch, groups[0].setting, topk, rule)
    score = margin = z.new_ones(len(z))
    for route, setting, tokens in groups:
        index = torch.arange(len(z), device=z.device) if tokens is None else tokens.nonzero()[:, 0]
        own = route.router(z.index_select(0, index))[:, 0].to(z)
        score, margin = score.index_copy(0, index, own), margin.index_copy(0, index, own - setting.threshold)
    return Decision(score, margin, (margin > 0) | batch.first if rule is None else rule(margin))


def random_scores(seed: int, batch: Batch) -> Tensor:
    """[tokens], standard normal. They are a hash of each token's id and position, so that a cached, padded or
    recomputed pass draws the same ones."""
    if batch.ids is None:
        raise MoDError("Random routing draws its scores from input_ids, so it cannot take inputs_embeds.")
    bits: Any = seed + 1
    for part in (0, batch.positions, batch.flatten(batch.ids), 0, 0):
        bits = ((bits ^ (bits >> 16)) + part) * 0x45D9F3B & 0xFFFFFFFF
    return normal_quantile(((bits >> 9) + 0.5) / 2**23)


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
    kept = (capacity * lengths.cpu().double() + 0.5).long().clamp(min=1).to(lengths.device)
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
