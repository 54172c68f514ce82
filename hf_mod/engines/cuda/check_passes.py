"""The passes of the self-check: random tokens, in every layout that their kind of pass can have."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from hf_mod.engines.cuda import pass_kind
from hf_mod.engines.cuda.pass_kind import PassKind
from hf_mod.engines.plan import Plan
from hf_mod.model.batch import Batch
from hf_mod.model.decoder import Decoder
from hf_mod.model.dynamic_cache import ContiguousLayer
from hf_mod.model.engine import ForwardPass
from hf_mod.model.slot_table import TableLayer

LENGTH = 150  # tokens in a row: more than a tile of queries or keys, and no multiple of one
SURE = 100  # from a threshold, for scores with a spread of 1


class Piece(NamedTuple):
    """One of the passes that go on from each other."""

    counts: list[int]  # each row's new tokens
    spares: bool = False  # whether only the last of them need their logits
    deepens: bool = False  # whether every other one runs the last layer again afterwards


def scripts(kind: PassKind) -> list[list[Piece]]:
    """Before a decode step's pieces comes their prompt. The last script is the one to time."""
    if kind.bucket:
        rows = kind.bucket // 2 + 1  # the fewest that this bucket takes
        prompt = Piece([max(1, LENGTH // rows - row % 3) for row in range(rows)])
        drafts = Piece([1 + (row < kind.bucket - rows) for row in range(rows)] if kind.paged else [1] * rows)
        # The first step is captured, and the others replay it against another cache.
        return [[Piece([1] * rows), drafts], [prompt, drafts, Piece([1] * rows)]]
    short, long = ([1, 3, 1], [1, LENGTH, 4]) if kind.paged else ([3] * 3, [LENGTH // 2] * 3)
    mixed = [Piece([LENGTH, LENGTH // 3, 2]), Piece(short), Piece(short, spares=True), Piece(long, spares=True)]
    deepened = [[Piece([LENGTH], deepens=True)]] if kind.paged and kind.stream else []
    return [*deepened, mixed, *([[Piece([pass_kind.LONG + LENGTH], spares=True)]] if kind.long else [])]


def slot_table(counts: list[list[int]], draw: torch.Generator) -> Tensor:
    """[rows, columns] of int32: shuffled slots for each pass's `counts` of tokens, padded on the left with -1."""
    lengths = torch.tensor(counts, device="cpu")[..., None]
    real = torch.cat([torch.arange(int(own.max()), 0, -1, device="cpu") <= own for own in lengths], 1)
    slots = 1 + torch.randperm(int(real.sum()), generator=draw, dtype=torch.int32, device="cpu")
    return slots.new_full(real.shape, -1).masked_scatter_(real, slots)


def pool_layer(plan: Plan, table: Tensor) -> TableLayer:
    """A slot that nothing has written holds NaN. No token has slot 0."""
    size = 2, 1, plan.shape.kv_heads, int(table.max()) + 1, plan.shape.head_dim
    return TableLayer(*torch.full(size, torch.nan, dtype=plan.dtype, device=plan.device))


def passes(
    decoder: Decoder, plan: Plan, kind: PassKind, like: ForwardPass, script: list[Piece]
) -> Iterator[ForwardPass]:
    """They are routed as `like` is. Each call gives the same ones, with a new KV cache."""
    draw, config, cache, end = torch.Generator().manual_seed(0), decoder.config, None, 0
    table = slot_table([piece.counts for piece in script], draw)
    ids = torch.randint(config.vocab_size, table.shape, generator=draw, device="cpu").to(plan.device)
    if kind.cached:
        cache = Cache(layers=[pool_layer(plan, table) if kind.paged else ContiguousLayer() for _ in plan.attention])
    units = like.units if kind.neighbours else decoder.units(())

    def forward(batch: Batch, spares: bool) -> ForwardPass:
        batch.ids = ids[:, end - batch.length : end]
        batch.positions = batch.order.clamp(max=config.max_position_embeddings - 1)
        own = ForwardPass(batch, units, like.settings, cache)
        if like.prompt is not None:
            own.prompt = like.prompt._replace(tokens=batch.order % 8 < 6)
        if kind.overruled or (kind.bucket and kind.routed):
            own.thresholds = _offsets(len(units), len(batch.order), end, draw).to(ids.device)
        if spares and config.keep_kv:
            own.wanted = (batch.tokens.cells % batch.length == batch.length - 1) | batch.first
        if kind.stream:
            own.stream = decoder.embed(batch, kind.stream)
        return own

    for counts, spares, deepens in script:
        start, end = 0 if kind.cached else end, end + max(counts)
        own, length = table[:, start:end], max(counts)
        _point(cache if kind.paged else None, own.to(plan.device), end - length)
        yield forward(Batch(len(counts), length, end - start - length, own >= 0, None, plan.device), spares)
        if deepens:
            _point(cache, own.to(plan.device), past := 1 + length % 2)
            again = forward(Batch.of_columns(torch.arange(past, end, 2, device=plan.device)), spares=True)
            again.units = units[-2:]
            yield again


def _offsets(units: int, tokens: int, turn: int, draw: torch.Generator) -> Tensor:
    """For thresholds. In turn a token must skip, must run, or is near its own threshold, whatever the budget."""
    cases = (torch.arange(units, device="cpu")[:, None] + torch.arange(tokens, device="cpu") + turn) % 3
    return SURE * (cases - 1) + torch.rand(units, tokens, generator=draw, device="cpu") - 0.5


def _point(pool: Cache | None, table: Tensor, past: int) -> None:
    for layer in () if pool is None else pool.layers:
        layer.point_at(table, past)
