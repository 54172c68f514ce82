"""From a layer's projections to attention's inputs: norms of the heads, RoPE, and storing the keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.kv_table import FIELDS, ORDER, ROW, KVTable, locate
from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.layer import QKV
from hf_mod.engines.cuda.residual import norm_scale
from hf_mod.engines.plan import Attention


@triton.jit
def _norm_and_rope(
    source: tl.tensor, token: tl.tensor, real: tl.tensor, norm: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    DIM: tl.constexpr, DIMS: tl.constexpr, ROTARY: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Heads after any norm and RoPE, [heads, DIMS] in float32. The first three arguments are each [heads, 1]."""
    d = tl.arange(0, DIMS)[None, :]
    x = tl.load(source + d, real & (d < DIM), 0.0).to(tl.float32)
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1) / DIM + EPSILON)[:, None]
        x *= shrink * norm_scale(norm, d, d < DIM, NORM)
    if cos is not None:
        turns, partner = real & (d < ROTARY), (d + ROTARY // 2) % ROTARY
        other = tl.load(source + partner, turns, 0.0).to(tl.float32)
        if norm is not None:
            other *= shrink * norm_scale(norm, partner, d < ROTARY, NORM)
        x *= tl.load(cos + token * ROTARY + d, turns, 1.0).to(tl.float32)
        x += other * tl.load(sin + token * ROTARY + d, turns, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["layer", "tokens", "queries"])
def _rope_and_store(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_out: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, index: tl.tensor, metadata: tl.tensor, addresses: tl.tensor, layer: tl.tensor, tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, ROTARY: tl.constexpr,
    NORM: tl.constexpr, EPSILON: tl.constexpr, LINES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one head of one token. The first programs store keys and values; the rest apply RoPE to queries."""
    await_inputs(OVERLAP)
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    d = tl.arange(0, DIMS)[None, :]
    kv_programs = tl.cdiv(tokens * KV_HEADS, LINES)
    if tl.program_id(0) < kv_programs:
        token = line // KV_HEADS
        real = token < tokens
        if index is not None:
            token = tl.load(index + token, real, 0).to(tl.int64)
        order = tl.load(metadata + token * FIELDS + ORDER, real, -1)
        real = order >= 0
        row = tl.load(metadata + token * FIELDS + ROW, real, 0)
        slots, keys, values = locate(addresses, layer, row, line % KV_HEADS, k, DIM)
        cell = tl.load(slots + order, real, 0).to(tl.int64) * DIM + d
        key = _norm_and_rope(k + line * DIM, token, real, k_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
        tl.store(keys + cell, key, real & (d < DIM))
        tl.store(values + cell, tl.load(v + line * DIM + d, real & (d < DIM)), real & (d < DIM))
    else:
        line -= kv_programs * LINES
        token = line // HEADS
        real = token < queries
        if index is not None:
            token = tl.load(index + token, real, 0).to(tl.int64)
        query = _norm_and_rope(q + line * DIM, token, real, q_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
        tl.store(q_out + line * DIM + d, query, real & (d < DIM))


def rope_and_store(
    table: KVTable, layer: int, part: Attention, qkv: QKV, index: Tensor | None, overlap: bool
) -> Tensor:
    """Returns the queries. `index` has the token in each row of `qkv`, if they are sorted."""
    plan, shape, (q, k, _) = table.plan, table.plan.shape, qkv
    cos, sin = table.rotary[part.rotary_kind] if part.rotates else (None, None)
    roped, dims = torch.empty_like(q), padded(shape.head_dim, 16)
    lines = TILE // 2 // dims
    _rope_and_store[(blocks(len(k) * shape.kv_heads, lines) + blocks(len(q) * shape.heads, lines),)](
        *qkv, roped, part.query_norm and part.query_norm.weight, part.key_norm and part.key_norm.weight, cos, sin,
        index, table.metadata, table.addresses, layer, len(k), len(q),
        shape.heads, shape.kv_heads, shape.head_dim, dims, 0 if cos is None else cos.shape[-1],
        plan.norm, plan.epsilon, lines, overlap, launch_pdl=overlap,
    )  # fmt: skip
    return roped
