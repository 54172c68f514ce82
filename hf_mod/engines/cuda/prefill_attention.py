"""Attention for any number of new tokens. Only the tokens that run have queries, and each keeps its true column."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from transformers import Cache

from hf_mod.engines.cuda.attention import NO_SCORE, norm_and_rope, online_softmax
from hf_mod.engines.cuda.launching import TILE, blocks, padded
from hf_mod.engines.cuda.layer import QKV, Selection
from hf_mod.engines.plan import Attention, Plan
from hf_mod.model.batch import Batch
from hf_mod.model.dynamic_cache import ContiguousLayer
from hf_mod.model.kv_cache import KVLayer, Slots

SDPA_FROM = 2048  # tokens in a row. From there, PyTorch's own kernels are the faster ones for plain causal attention.


@triton.jit(do_not_specialize=["tokens", "queries", "past", "length", "capacity"])
def _rope_and_store(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_out: tl.tensor, keys: tl.tensor, values: tl.tensor, q_norm: tl.tensor,
    k_norm: tl.tensor, cos: tl.tensor, sin: tl.tensor, index: tl.tensor, cells: tl.tensor, tokens: tl.tensor,
    queries: tl.tensor, past: tl.tensor, length: tl.tensor, capacity: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, ROTARY: tl.constexpr,
    NORM: tl.constexpr, EPSILON: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one head of one token. The first programs store keys and values; the rest apply RoPE to queries."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    d = tl.arange(0, DIMS)[None, :]
    kv_programs = tl.cdiv(tokens * KV_HEADS, LINES)
    if tl.program_id(0) < kv_programs:
        token = line // KV_HEADS
        real = token < tokens
        if index is not None:
            token = tl.load(index + token, real, 0).to(tl.int64)
        cell = tl.load(cells + token, real, 0).to(tl.int32)
        place = (((cell // length) * KV_HEADS + line % KV_HEADS) * capacity + past + cell % length) * DIM + d
        key = norm_and_rope(k + line * DIM, token, real, k_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
        tl.store(keys + place, key, real & (d < DIM))
        tl.store(values + place, tl.load(v + line * DIM + d, real & (d < DIM)), real & (d < DIM))
    else:
        line -= kv_programs * LINES
        token = line // HEADS
        real = token < queries
        if index is not None:
            token = tl.load(index + token, real, 0).to(tl.int64)
        query = norm_and_rope(q + line * DIM, token, real, q_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
        tl.store(q_out + line * DIM + d, query, real & (d < DIM))


@triton.jit(do_not_specialize=["order_stride", "past", "length", "capacity"])
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, index: tl.tensor, ranks: tl.tensor,
    cells: tl.tensor, starts: tl.tensor, orders: tl.tensor, oldest: tl.tensor, order_stride: tl.tensor, past: tl.tensor,
    length: tl.tensor, capacity: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, SCALING: tl.constexpr,
    SOFTCAP: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes neighbouring queries of one row, with all the heads that share one KV head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    begin, end = tl.load(starts + row).to(tl.int32), tl.load(starts + row + 1).to(tl.int32)
    if ranks is not None:
        begin, end = tl.load(ranks + begin - 1, begin > 0, 0), tl.load(ranks + end - 1, end > 0, 0)
    block = tl.cdiv((end - begin) * GROUP, LINES) - 1 - tl.program_id(1)  # the latest queries take longest
    if block < 0:
        return
    line = block * LINES + tl.arange(0, LINES)
    real = begin + line // GROUP < end
    query = tl.minimum(begin + line // GROUP, end - 1)  # a short block repeats its last query
    token = query
    if index is not None:
        token = tl.load(index + query)
    newest = past + tl.load(cells + token).to(tl.int32) % length
    d = tl.arange(0, DIMS)[None, :]
    cell = (query.to(tl.int64) * HEADS + kv_head * GROUP + line % GROUP)[:, None] * DIM + d
    lines = tl.load(q + cell, d < DIM, 0.0)
    keys += tl.program_id(0).to(tl.int64) * capacity * DIM
    values += tl.program_id(0).to(tl.int64) * capacity * DIM

    acc = tl.zeros((LINES, DIMS), tl.float32)
    top, total = tl.full((LINES,), NO_SCORE, tl.float32), tl.zeros((LINES,), tl.float32)
    high = tl.max(newest, 0) + 1
    if orders is None:
        low = (tl.min(newest, 0) + 1) // KEYS * KEYS
        acc, top, total = online_softmax(
            acc, top, total, lines, keys, values, 0, low, None, None, None, DIM, DIMS, KEYS, SCALING, SOFTCAP, False
        )
        acc, top, total = online_softmax(
            acc, top, total, lines, keys, values, low, high, newest[:, None], None, None,
            DIM, DIMS, KEYS, SCALING, SOFTCAP, True,
        )  # fmt: skip
    else:
        earliest = tl.load(oldest + token).to(tl.int32)  # an order is never above its column
        acc, top, total = online_softmax(
            acc, top, total, lines, keys, values, tl.min(earliest, 0) // KEYS * KEYS, high, newest[:, None],
            orders + row.to(tl.int64) * order_stride, earliest[:, None], DIM, DIMS, KEYS, SCALING, SOFTCAP, True,
        )  # fmt: skip
    tl.store(out + cell, acc / total[:, None], real[:, None] & (d < DIM))


def _tile(dims: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """Query heads and keys at a time, warps, and stages."""
    if dtype == torch.float32:
        return 32, 32, 4, 1
    return (64, 32, 8, 2) if dims > 128 else (128, 64, 8, 3)


class PrefillAttention:
    """Holds what every layer needs to know of where a batch's tokens stand."""

    def __init__(self, plan: Plan, batch: Batch, cache: Cache | None) -> None:
        self.plan, self.batch, self.cache, self.cells = plan, batch, cache, batch.tokens.cells
        self.reserved: list[tuple[KVLayer, Slots]] = []
        edges = torch.arange(0, (batch.rows + 1) * batch.length, batch.length, device=plan.device)
        self.starts = edges if batch.cells is None else torch.searchsorted(self.cells, edges)
        self.rotary = {kind: (cos.contiguous(), sin.contiguous()) for kind, (cos, sin) in batch.rotary.items()}
        self.oldest: dict[int | None, Tensor | None] = {}
        for window in set(plan.shape.windows):
            sees_all = not batch.padded and batch.start is None and (window or 2**62) >= batch.past + batch.length
            self.oldest[window] = None if sees_all else batch.oldest_visible(window)

    def __call__(self, layer: int, part: Attention, qkv: QKV, selection: Selection) -> Tensor:
        """The queries are overwritten. If the tokens are sorted, only those that run have one."""
        plan, batch, shape, (q, k, v) = self.plan, self.batch, self.plan.shape, qkv
        order, buffers = selection.order, self._buffers(layer)
        index, ranks = (None, None) if order is None else (order.index, order.ranks)
        cos, sin = self.rotary[part.rotary_kind] if part.rotates else (None, None)
        tokens, queries, dims = k.shape[0], q.shape[0], padded(shape.head_dim, 16)
        sizes = shape.heads, shape.kv_heads, shape.head_dim, dims
        extents = batch.past, batch.length, buffers[0].shape[2]
        roped, lines = torch.empty_like(q), TILE // 2 // dims
        _rope_and_store[(blocks(tokens * shape.kv_heads, lines) + blocks(queries * shape.heads, lines),)](
            q, k, v, roped, *buffers,
            part.query_norm and part.query_norm.weight, part.key_norm and part.key_norm.weight,
            cos, sin, index, self.cells, tokens, queries, *extents,
            *sizes, 0 if cos is None else cos.shape[-1], plan.norm, plan.epsilon, lines,
        )  # fmt: skip
        if not queries:
            return q
        oldest = self.oldest[part.window]
        causal = queries == tokens and oldest is None and not batch.past and part.softcap is None
        if causal and batch.length >= SDPA_FROM and q.dtype != torch.float32:
            heads = roped.view(batch.rows, batch.length, shape.heads, -1).transpose(1, 2)
            keys, values = (each[:, :, : batch.length] for each in buffers)
            acc = F.scaled_dot_product_attention(
                heads, keys, values, is_causal=True, scale=part.scaling, enable_gqa=True
            )
            return acc.transpose(1, 2).reshape(q.shape)
        lines, keys_at_once, warps, stages = _tile(dims, q.dtype)
        longest = min(queries, batch.length) * (shape.heads // shape.kv_heads)
        _attend[batch.rows * shape.kv_heads, blocks(longest, lines)](
            roped, *buffers, q, index, ranks, self.cells, self.starts,
            None if oldest is None else batch.column_order, oldest, batch.column_order.stride(0), *extents,
            *sizes, part.scaling, part.softcap, lines, keys_at_once, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return q

    def _buffers(self, layer: int) -> tuple[Tensor, Tensor]:
        """Those that hold this layer's earlier keys and values, and will take the new ones."""
        store = ContiguousLayer() if self.cache is None else self.cache.layers[layer]
        slots = store.reserve(self.batch, self.plan.shape, self.plan.dtype, by_column=True)
        if self.cache is not None:
            self.reserved.append((store, slots))
        return slots.keys, slots.values

    def commit(self) -> None:
        """The KV cache counts the new tokens only once the whole pass is queued."""
        for store, slots in self.reserved:
            store.commit(self.batch, slots)
