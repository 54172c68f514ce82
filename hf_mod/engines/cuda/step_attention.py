"""Attention for one new token in each row. A row that skips the unit leaves its key and value, and reads no others.

The kernel finds the KV cache through a table on the device. So a captured graph serves any cache, of any length.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.attention import NO_SCORE, logits, norm_and_rope, online_softmax
from hf_mod.engines.cuda.launching import await_inputs, padded
from hf_mod.engines.cuda.layer import QKV, Selection
from hf_mod.engines.cuda.routing import RUNS, upload
from hf_mod.engines.plan import Attention, Plan
from hf_mod.model.batch import Batch

PROGRAMS = 512  # about this many fill a large GPU
MAX_SPLITS = 32


@triton.jit(do_not_specialize=["layer"])
def _attend_step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, partials: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, table: tl.tensor, layer: tl.tensor, actions: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, ROTARY: tl.constexpr,
    NORM: tl.constexpr, EPSILON: tl.constexpr, SCALING: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
    LINES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the query heads of one KV head of one row, over one of the `SPLITS` of the KV cache."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    pair, split = tl.program_id(0), tl.program_id(1)
    row, past = pair // KV_HEADS, tl.load(table).to(tl.int32)
    orders = tl.load(table + 1).to(tl.pointer_type(tl.int64)) + row * tl.load(table + 2)
    offset = pair * tl.load(table + 3 * layer + 5) * DIM
    keys = tl.multiple_of(tl.load(table + 3 * layer + 3).to(tl.pointer_type(k.dtype.element_ty)), 16) + offset
    values = tl.multiple_of(tl.load(table + 3 * layer + 4).to(tl.pointer_type(k.dtype.element_ty)), 16) + offset
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(tl.load(orders + past).to(tl.int32) - WINDOW + 1, 0)  # an order is never above its column
    split_size = tl.cdiv(tl.cdiv(past - oldest, SPLITS), KEYS) * KEYS
    low = oldest + split * split_size
    high = tl.minimum(low + split_size, past)
    await_inputs(OVERLAP)

    d, one = tl.arange(0, DIMS)[None, :], tl.zeros((1, 1), tl.int32)
    key = norm_and_rope(k + pair * DIM + one, row + one, one == 0, k_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
    key = key.to(k.dtype.element_ty)
    value = tl.load(v + pair * DIM + d, d < DIM, 0.0)
    line = tl.arange(0, LINES)[:, None]
    head, real = pair * GROUP + line, line < GROUP
    lines = norm_and_rope(q + head * DIM, row + 0 * line, real, q_norm, cos, sin, DIM, DIMS, ROTARY, NORM, EPSILON)
    lines = lines.to(k.dtype.element_ty)
    if split == 0:
        tl.store(keys + past * DIM + d, key, d < DIM)
        tl.store(values + past * DIM + d, value, d < DIM)
    if actions is not None and tl.load(actions + row) != RUNS:
        return

    # The first split starts from the token's own key, which it has at hand.
    own = logits(tl.sum(lines.to(tl.float32) * key.to(tl.float32), 1), SCALING, SOFTCAP)
    top = tl.where(split == 0, own, NO_SCORE)
    total = tl.zeros((LINES,), tl.float32) + (split == 0).to(tl.float32)
    acc = total[:, None] * value.to(tl.float32)
    acc, top, total = online_softmax(
        acc, top, total, lines, keys, values, low, high, high - 1, orders, oldest,
        DIM, DIMS, KEYS, SCALING, SOFTCAP, True,
    )  # fmt: skip
    if SPLITS == 1:
        tl.store(out + head * DIM + d, acc / total[:, None], real & (d < DIM))
    else:
        part = partials + (head * SPLITS + split) * (DIMS + 16)
        tl.store(part + d, acc, real)
        tl.store(part + DIMS, top[:, None], real)
        tl.store(part + DIMS + 1, total[:, None], real)


@triton.jit
def _combine_splits(
    partials: tl.tensor, out: tl.tensor, actions: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head, d = tl.program_id(0), tl.arange(0, DIMS)
    part = partials + (head * SPLITS + tl.arange(0, SPLITS)) * (DIMS + 16)
    acc, top, total = tl.load(part[:, None] + d[None, :]), tl.load(part + DIMS), tl.load(part + DIMS + 1)
    wanted = d < DIM
    if actions is not None:
        wanted = wanted & (tl.load(actions + head // HEADS + 0 * d) == RUNS)
    rescale = tl.exp2(top - tl.max(top, 0))
    tl.store(out + head * DIM + d, tl.sum(acc * rescale[:, None], 0) / tl.sum(total * rescale, 0), wanted)


class StepAttention:
    """Attributes:
    table: The cached length; the address and row stride of `Batch.column_order`; then for each layer the addresses
        of its keys and values, and their capacity in tokens.
    """

    def __init__(self, plan: Plan, rows: int, overlap: bool) -> None:
        shape, device = plan.shape, plan.device
        self.plan, self.rows, self.overlap, self.dims = plan, rows, overlap, padded(shape.head_dim, 16)
        self.splits = min(MAX_SPLITS, padded(max(1, PROGRAMS // (rows * shape.kv_heads))))
        self.table = torch.zeros(3 + 3 * len(plan.attention), dtype=torch.int64, device=device)
        # Each split's weighted sum of values, then its highest score and its softmax denominator.
        self.partials = torch.ones(rows * shape.heads, self.splits, self.dims + 16, dtype=torch.float32, device=device)
        self.output = torch.zeros(rows, shape.heads * shape.head_dim, dtype=plan.dtype, device=device)
        self.rotary: dict[str | None, tuple[Tensor, ...]] = {}

    def prepare(self, batch: Batch, buffers: Sequence[tuple[Tensor, Tensor]]) -> None:
        table = [batch.past, batch.column_order.data_ptr(), batch.column_order.stride(0)]
        for keys, values in buffers:
            table += keys.data_ptr(), values.data_ptr(), keys.shape[2]
        upload(table, self.table)
        for kind, angles in batch.rotary.items():
            if kind not in self.rotary:
                with torch.inference_mode(False):
                    self.rotary[kind] = tuple(each.new_empty(each.shape) for each in angles)
            for buffer, new in zip(self.rotary[kind], angles, strict=True):
                buffer.copy_(new)

    def __call__(self, layer: int, part: Attention, qkv: QKV, selection: Selection) -> Tensor:
        """The output of a row that skips is left as it was."""
        plan, shape, rows, overlap = self.plan, self.plan.shape, self.rows, self.overlap
        cos, sin = self.rotary[part.rotary_kind] if part.rotates else (None, None)
        keys_at_once = 64 if self.dims * plan.dtype.itemsize <= 256 else 32
        _attend_step[rows * shape.kv_heads, self.splits](
            *qkv, self.output, self.partials,
            part.query_norm and part.query_norm.weight, part.key_norm and part.key_norm.weight, cos, sin,
            self.table, layer, selection.actions,
            shape.heads, shape.kv_heads, shape.head_dim, self.dims, 0 if cos is None else cos.shape[-1],
            plan.norm, plan.epsilon, part.scaling, part.softcap, part.window,
            padded(shape.heads // shape.kv_heads, 16), keys_at_once, self.splits, overlap,
            num_stages=2, launch_pdl=overlap,
        )  # fmt: skip
        if self.splits > 1:
            _combine_splits[(rows * shape.heads,)](
                self.partials, self.output, selection.actions,
                shape.heads, shape.head_dim, self.dims, self.splits, overlap, launch_pdl=overlap,
            )  # fmt: skip
        return self.output
