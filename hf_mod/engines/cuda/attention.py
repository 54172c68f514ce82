"""The parts that attention over a prompt and attention in a decode step have in common."""

import triton
import triton.language as tl

from hf_mod.engines.cuda.residual import norm_scale

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query that has seen no key yet gives no NaN


@triton.jit
def norm_and_rope(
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


@triton.jit
def logits(dots: tl.tensor, SCALING: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Attention's scores, in base 2."""
    if SOFTCAP is None:
        scores = dots * (SCALING * LOG2_E)
    else:
        scores = (2.0 * tl.sigmoid(dots * (2.0 * SCALING / SOFTCAP)) - 1.0) * (SOFTCAP * LOG2_E)
    return scores


@triton.jit
def online_softmax(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, q: tl.tensor, keys: tl.tensor, values: tl.tensor,
    low: tl.tensor, high: tl.tensor, newest: tl.tensor, orders: tl.tensor, oldest: tl.tensor,
    DIM: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr, SCALING: tl.constexpr, SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Carry a running softmax over the KV cache's columns from `low` to `high`.

    If `MASKED`, a query sees no column after its `newest`, and none whose entry in `orders` is under its `oldest`.
    Otherwise the columns are whole blocks that every query sees.
    """
    d = tl.arange(0, DIMS)[None, :]
    for start in range(low, high, KEYS):
        column = start + tl.arange(0, KEYS)
        cell, inside = column[:, None] * DIM + d, d < DIM
        if MASKED:
            inside = inside & (column[:, None] < high)
        dots = tl.dot(q, tl.trans(tl.load(keys + cell, inside, 0.0)), input_precision="tf32x3")
        scores = logits(dots, SCALING, SOFTCAP)
        if MASKED:
            visible = column[None, :] <= newest
            if orders is not None:
                visible = visible & (tl.load(orders + column, column < high, -1).to(tl.int32)[None, :] >= oldest)
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * rescale + tl.sum(probs, 1)
        v = tl.load(values + cell, inside, 0.0)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="tf32x3")
        top = new_top
    return acc, top, total
