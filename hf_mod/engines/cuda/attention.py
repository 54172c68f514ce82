"""Paged attention, for every kind of pass. Only the tokens that run have queries, and each keeps its true position.

A query reads its keys through its row's slot table. So it never meets padding, nor a slot that nothing has written.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda import pass_kind
from hf_mod.engines.cuda.kv_table import FIELDS, ORDER, ROW, START, KVTable, locate
from hf_mod.engines.cuda.launching import await_inputs, padded
from hf_mod.engines.cuda.layer import QKV, Selection
from hf_mod.engines.cuda.rope import rope_and_store
from hf_mod.engines.cuda.routing import RUNS
from hf_mod.engines.plan import Attention
from hf_mod.model.batch import Batch

PROGRAMS = 512  # about this many fill a large GPU
MAX_SPLITS = 32
NO_WINDOW = 2**30
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet gives no NaN
ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _first_query(starts: tl.tensor, ranks: tl.tensor, row: tl.tensor) -> tl.tensor:
    query = tl.load(starts + row)
    if ranks is not None:
        query = tl.load(ranks + query - 1, query > 0, 0)
    return query


@triton.jit
def _find_block(
    block: tl.tensor, starts: tl.tensor, ranks: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr, LINES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The block's row, its first line, and the end of that row's queries.

    Each row gets at most one block more than it needs, so that the host need not know how the queries are shared out.
    """
    row = -1
    for start in range(0, rows, ROWS_AT_ONCE):
        each = start + tl.arange(0, ROWS_AT_ONCE)
        first_block = _first_query(starts, ranks, tl.minimum(each, rows)) * GROUP // LINES + each
        row += tl.sum(((each < rows) & (first_block <= block)).to(tl.int32), 0)
    line = _first_query(starts, ranks, row) * GROUP
    return row, line + (block - row - line // LINES) * LINES, _first_query(starts, ranks, row + 1)


@triton.jit(do_not_specialize=["layer", "window", "rows"])
def _attend(
    q: tl.tensor, out: tl.tensor, partials: tl.tensor, metadata: tl.tensor, addresses: tl.tensor, starts: tl.tensor,
    index: tl.tensor, ranks: tl.tensor, actions: tl.tensor, layer: tl.tensor, window: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, SCALING: tl.constexpr,
    SOFTCAP: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A line is one head of one query. A program takes a block of the lines that share a KV head, and one split of
    their keys. The block holds neighbouring queries of one row, or without the rows' `starts`, a single query."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    await_inputs(OVERLAP)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the latest queries take longest
    block, kv_head = program // KV_HEADS, program % KV_HEADS
    if starts is None:
        row, first_line, end = tl.load(metadata + block * FIELDS + ROW), block * GROUP, block + 1
        idle = row < 0
        if actions is not None:
            idle = idle | (tl.load(actions + block) != RUNS)
    else:
        row, first_line, end = _find_block(block, starts, ranks, rows, GROUP, LINES)
        idle = first_line >= end * GROUP
    if idle:
        return
    line = first_line + tl.arange(0, LINES)
    query = tl.minimum(line // GROUP, end - 1)  # a short block repeats its last query
    token = query
    if index is not None:
        token = tl.load(index + query)
    newest = tl.load(metadata + token * FIELDS + ORDER)
    oldest = tl.maximum(tl.load(metadata + token * FIELDS + START), newest - window + 1)
    low, high = tl.min(oldest, 0), tl.max(newest, 0) + 1
    if partials is not None:
        share = tl.cdiv(tl.cdiv(high - low, tl.num_programs(1)), KEYS) * KEYS
        low += tl.program_id(1) * share
        high = tl.minimum(low + share, high)
    head = (query.to(tl.int64) * HEADS + kv_head * GROUP + line % GROUP)[:, None]
    d = tl.arange(0, DIMS)[None, :]
    lines = tl.load(q + head * DIM + d, d < DIM, 0.0)
    slots, keys, values = locate(addresses, layer, row, kv_head, q, DIM)

    acc = tl.zeros((LINES, DIMS), tl.float32)
    top, total = tl.full((LINES,), NO_SCORE, tl.float32), tl.zeros((LINES,), tl.float32)
    for start in range(low, high, KEYS):  # a running softmax, in base 2
        order = start + tl.arange(0, KEYS)
        cell = tl.load(slots + order, order < high, 0).to(tl.int64)[:, None] * DIM + d
        inside = (order < high)[:, None] & (d < DIM)
        dots = tl.dot(lines, tl.trans(tl.load(keys + cell, inside, 0.0)), input_precision="tf32x3")
        if SOFTCAP is None:
            scores = dots * (SCALING * LOG2_E)
        else:
            scores = (2.0 * tl.sigmoid(dots * (2.0 * SCALING / SOFTCAP)) - 1.0) * (SOFTCAP * LOG2_E)
        visible = (order[None, :] >= oldest[:, None]) & (order[None, :] <= newest[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * rescale + tl.sum(probs, 1)
        v = tl.load(values + cell, inside, 0.0)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="tf32x3")
        top = new_top

    real = (line < end * GROUP)[:, None]
    if partials is None:
        tl.store(out + head * DIM + d, acc / total[:, None], real & (d < DIM))
    else:  # the weighted sum of values, then the highest score and the softmax's denominator
        part = partials + (head * tl.num_programs(1) + tl.program_id(1)) * (DIMS + 16)
        tl.store(part + d, acc, real)
        tl.store(part + DIMS, top[:, None], real)
        tl.store(part + DIMS + 1, total[:, None], real)


@triton.jit
def _combine_splits(
    partials: tl.tensor, out: tl.tensor,
    DIM: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head, d = tl.program_id(0), tl.arange(0, DIMS)
    part = partials + (head * SPLITS + tl.arange(0, SPLITS)) * (DIMS + 16)
    acc, top, total = tl.load(part[:, None] + d[None, :]), tl.load(part + DIMS), tl.load(part + DIMS + 1)
    rescale = tl.exp2(top - tl.max(top, 0))
    tl.store(out + head * DIM + d, tl.sum(acc * rescale[:, None], 0) / tl.sum(total * rescale, 0), d < DIM)


class _Tile(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int


def _tile(group: int, dims: int, dtype: torch.dtype, step: bool) -> _Tile:
    """Each fits in the 99 KiB of shared memory that sm_86 and sm_89 have."""
    if dtype == torch.float32:
        tile = _Tile(16, 16, 4, 1) if dims > 128 else _Tile(32, 32, 4, 1)
    elif step:
        tile = _Tile(16, 32 if dims > 128 else 64, 4, 3)
    else:
        tile = _Tile(64, 32, 8, 3) if dims > 128 else _Tile(128, 64, 8, 3)
    return tile._replace(lines=padded(group, 16)) if step else tile


class PagedAttention:
    """With a `batch`, the queries of a row share their programs, as a prefill needs.

    Without one it serves any decode step. Each token then has programs of its own, which share out its keys.
    """

    def __init__(self, table: KVTable, batch: Batch | None = None, overlap: bool = False) -> None:
        self.table, self.batch, self.overlap = table, batch, overlap
        self.starts: Tensor | None = None  # [rows + 1]: each row's first token
        self.splits = 1
        if batch is None:
            programs = len(table.metadata) * table.plan.shape.kv_heads
            self.splits = min(MAX_SPLITS, padded(max(1, PROGRAMS // programs)))
        else:
            edges = torch.arange(batch.rows + 1, dtype=torch.int32, device=batch.device) * batch.length
            self.starts = edges if batch.cells is None else torch.searchsorted(batch.cells, edges.long()).int()

    def __call__(self, layer: int, part: Attention, qkv: QKV, selection: Selection) -> Tensor:
        """The result overwrites the queries. If the tokens are sorted, only those that run have one."""
        index = None if selection.order is None else selection.order.index
        q = rope_and_store(self.table, layer, part, qkv, index, self.overlap)
        if not len(q):
            return q
        plain = self._plain_causal(layer, part, q)
        return self.attend(layer, part, q, qkv[0], selection) if plain is None else plain

    def attend(self, layer: int, part: Attention, q: Tensor, out: Tensor, selection: Selection) -> Tensor:
        """For queries after RoPE, whose own keys and values have been stored. It fills and returns `out`."""
        table, shape, batch, overlap = self.table, self.table.plan.shape, self.batch, self.overlap
        index, ranks = (None, None) if selection.order is None else (selection.order.index, selection.order.ranks)
        group, dims, splits = shape.heads // shape.kv_heads, padded(shape.head_dim, 16), self.splits
        tile = _tile(group, dims, q.dtype, step=batch is None)
        count = len(q) if batch is None else len(q) * group // tile.lines + batch.rows
        partials = q.new_empty(len(q) * shape.heads, splits, dims + 16, dtype=torch.float32) if splits > 1 else None
        _attend[count * shape.kv_heads, splits](
            q, out, partials, table.metadata, table.addresses, self.starts, index, ranks,
            selection.actions if batch is None else None,
            layer, min(part.window or NO_WINDOW, NO_WINDOW), 0 if batch is None else batch.rows,
            shape.heads, shape.kv_heads, shape.head_dim, dims, part.scaling, part.softcap, tile.lines, tile.keys,
            overlap, num_warps=tile.warps, num_stages=tile.stages, launch_pdl=overlap,
        )  # fmt: skip
        if partials is not None:
            _combine_splits[(len(partials),)](partials, out, shape.head_dim, dims, splits, overlap, launch_pdl=overlap)
        return out

    def _plain_causal(self, layer: int, part: Attention, q: Tensor) -> Tensor | None:
        """PyTorch's own attention, for a long prompt in which every token has a query and sees all before it."""
        batch = self.batch
        if batch is None or batch.past or batch.length < pass_kind.LONG or len(q) < batch.rows * batch.length:
            return None
        slots, windowed = self.table.reserved[layer], (part.window or NO_WINDOW) < batch.length
        if windowed or part.softcap or batch.start is not None or slots.entries is not None or q.dtype == torch.float32:
            return None
        heads = q.view(batch.rows, batch.length, self.table.plan.shape.heads, -1).transpose(1, 2)
        keys, values = (each[:, :, : batch.length] for each in (slots.keys, slots.values))
        mixed = F.scaled_dot_product_attention(heads, keys, values, is_causal=True, scale=part.scaling, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(q.shape)
