"""Kernels on the residual stream. Between two units, one launch scatters, adds, normalises, scores and decides."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.routes import Routes
from hf_mod.engines.plan import Matrix, Norm, Plan


class Update(NamedTuple):
    """What a unit has computed, and the next launch adds to the stream."""

    values: Tensor  # [tokens, width], or with `ranks` a row for each token that ran
    after: Norm | None
    route: int | None = None  # the unit's row in `Routes`, if it is routed
    bypassed: Tensor | None = None  # as `values`, for the tokens that skipped
    ranks: Tensor | None = None  # [tokens]: how many ran, up to and including each


@triton.jit
def normalised(x, inside, SIZE: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr):
    if NORM == "layer":
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPSILON)[:, None]


@triton.jit
def norm_scale(weight, column, inside, NORM: tl.constexpr):
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if NORM == "rms_plus_one":
        scale += 1.0
    return scale


@triton.jit(do_not_specialize=["earlier", "route", "forced_stride", "tokens"])
def _enter(
    stream, values, after, bypassed, ranks, earlier,
    weight, bias, h, z, router, router_bias, route,
    thresholds, forced, forced_stride, first, scores, keep, tokens,
    WIDTH: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr, GATE: tl.constexpr, SELECTS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    column = tl.arange(0, COLUMNS)[None, :]
    real, wide = token < tokens, column < WIDTH
    inside, cell = real[:, None] & wide, token[:, None] * WIDTH + column
    if h is not None:
        scale = norm_scale(weight, column, wide, NORM)
    if router is not None:
        direction = tl.load(router + column, wide, 0.0).to(tl.float32)
        offset, threshold = tl.load(router_bias).to(tl.float32), tl.load(thresholds + route)
        verdict = tl.load(forced + route * forced_stride + token, real, 0)
    await_inputs(OVERLAP)

    x = tl.load(stream + cell, inside, 0.0).to(tl.float32)
    if values is not None:
        if SELECTS:
            ran = tl.load(keep + earlier * tokens + token, real, 0)[:, None] != 0
        if ranks is not None:
            rank = tl.load(ranks + token, real, 0).to(tl.int64)[:, None]
            update = tl.load(values + (rank - 1) * WIDTH + column, inside & ran, 0.0).to(tl.float32)
        else:
            update = tl.load(values + cell, inside, 0.0).to(tl.float32)
        if after is not None:
            update = normalised(update, inside, WIDTH, NORM, EPSILON) * norm_scale(after, column, wide, NORM)
        if SELECTS:
            if GATE != "none":
                gate = tl.load(scores + earlier * tokens + token, real, 0.0)
                if GATE == "sigmoid":
                    gate = tl.sigmoid(gate)
                update *= tl.where(tl.load(first + token, real, 0) != 0, 1.0, gate)[:, None]
            if bypassed is None:
                update = tl.where(ran, update, 0.0)
            elif ranks is None:
                update = tl.where(ran, update, tl.load(bypassed + cell, inside, 0.0).to(tl.float32))
            else:
                other = tl.load(bypassed + cell - rank * WIDTH, inside & ~ran, 0.0)
                update = tl.where(ran, update, other.to(tl.float32))
        rounded = (x + update).to(stream.dtype.element_ty)
        tl.store(stream + cell, rounded, inside)
        x = rounded.to(tl.float32)

    x = normalised(x, inside, WIDTH, NORM, EPSILON)
    if z is not None:
        tl.store(z + cell, x, inside)
    if h is not None:
        scaled = x * scale
        if bias is not None:
            scaled += tl.load(bias + column, wide, 0.0).to(tl.float32)
        tl.store(h + cell, scaled, inside)
    if router is not None:
        score = tl.sum(x * direction, 1) + offset
        runs = tl.where(verdict == 0, score > threshold, verdict > 0)
        tl.store(scores + route * tokens + token, score, real)
        tl.store(keep + route * tokens + token, runs.to(tl.int32), real)


@triton.jit(do_not_specialize=["route", "tokens"])
def _gather(
    stream, weight, bias, h, z, index, keep, ranks, route, tokens,
    WIDTH: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr, EVERY_H: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    column = tl.arange(0, COLUMNS)[None, :]
    real, wide = token < tokens, column < WIDTH
    inside = real[:, None] & wide
    runs = tl.load(keep + route * tokens + token, real, 0) != 0
    rank = tl.load(ranks + token, real, 0).to(tl.int64)
    slot = tl.where(runs, rank - 1, tl.load(ranks + tokens - 1) + token - rank)
    tl.store(index + slot, token, real)
    x = tl.load(stream + token[:, None] * WIDTH + column, inside, 0.0).to(tl.float32)
    x = normalised(x, inside, WIDTH, NORM, EPSILON)
    if z is not None:
        tl.store(z + (token - rank)[:, None] * WIDTH + column, x, inside & ~runs[:, None])
    x *= norm_scale(weight, column, wide, NORM)
    if bias is not None:
        x += tl.load(bias + column, wide, 0.0).to(tl.float32)
    tl.store(h + slot[:, None] * WIDTH + column, x, inside & (runs[:, None] | EVERY_H))


def _tiling(stream: Tensor) -> tuple[tuple[int], int, int, int]:
    """The grid, a program's tokens and columns, and its warps."""
    tokens, width = stream.shape
    columns = padded(width)
    each = max(1, TILE // 2 // columns)
    return (blocks(tokens, each),), each, columns, 8 if columns <= TILE else 16


def enter(
    plan: Plan,
    routes: Routes,
    stream: Tensor,
    update: Update | None,
    norm: Norm | None = None,
    h: Tensor | None = None,
    z: Tensor | None = None,
    router: Matrix | None = None,
    route: int | None = None,
    overlap: bool = False,
) -> None:
    """Add `update` to `stream` in place. Then write whichever of these is asked for.

    Args:
        h: Takes the stream under `norm`.
        z: Takes the same without the learned scale.
        router: Its scores and decisions go into row `route` of `routes`.
    """
    grid, each, columns, warps = _tiling(stream)
    values, after, earlier, bypassed, ranks = update or (None,) * 5
    weight, bias = norm or (None, None)
    _enter[grid](
        stream, values, after and after.weight, bypassed, ranks, earlier or 0,
        weight, bias, h, z, router and router.weight, router and router.bias, route or 0,
        routes.thresholds, routes.forced, routes.forced.stride(0), routes.first, routes.scores, routes.keep,
        stream.shape[0], stream.shape[1], plan.norm, plan.epsilon, routes.gate, earlier is not None,
        each, columns, overlap, num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip


def gather(
    plan: Plan,
    routes: Routes,
    route: int,
    ranks: Tensor,
    stream: Tensor,
    norm: Norm,
    h: Tensor,
    z: Tensor | None,
    index: Tensor,
    every_h: bool,
) -> None:
    """Normalise, and sort: `index` takes the tokens that run and then the others, each group in its order.

    `h` takes the former, or with `every_h` all, in that order. `z` takes the latter.
    """
    grid, each, columns, warps = _tiling(stream)
    _gather[grid](
        stream, norm.weight, norm.bias, h, z, index, routes.keep, ranks, route, stream.shape[0],
        stream.shape[1], plan.norm, plan.epsilon, every_h, each, columns, num_warps=warps,
    )  # fmt: skip
