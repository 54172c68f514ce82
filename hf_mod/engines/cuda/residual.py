"""The kernel on the residual stream. Between two units it scatters, adds, normalises, scores, decides and gathers."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.routing import BYPASS, NO_UPDATE, PROMPT_BYPASS, RUNS, UNDECIDED, Route
from hf_mod.engines.cuda.sorting import Sorted, slot
from hf_mod.engines.plan import Matrix, Norm, Plan


class Update(NamedTuple):
    """What a unit has computed, and the next launch adds to the stream."""

    values: Tensor  # [tokens, width]
    after: Norm | None
    actions: Tensor | None = None  # [tokens], unless all have run
    scores: Tensor | None = None  # [tokens], which a gate is made of
    bypassed: Tensor | None = None  # as `values`, for the tokens that skipped
    ranks: Tensor | None = None  # of a `Sorted`, if the rows of those two are in its order


class Scoring(NamedTuple):
    """How the next unit's tokens are decided on."""

    route: Route  # takes the scores and the actions
    forced: Tensor  # [tokens]: actions, of which the scores settle the undecided ones
    router: Matrix
    prompt_router: Matrix | None = None
    prompt: Tensor | None = None  # [tokens]: those that go by `prompt_router`


@triton.jit
def normalised(
    x: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    if NORM == "layer":
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPSILON)[:, None]


@triton.jit
def norm_scale(weight: tl.tensor, column: tl.tensor, inside: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    if NORM == "rms_plus_one":
        scale += 1.0
    return scale


@triton.jit
def _rows(ranks: tl.tensor, action: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    if ranks is not None:
        token = slot(token, action == RUNS, tl.load(ranks + token, token < tokens, 0), tokens)
    return token


@triton.jit(do_not_specialize=["tokens"])
def _add_norm_route(
    stream: tl.tensor, first: tl.tensor, tokens: tl.tensor,
    values: tl.tensor, after: tl.tensor, actions: tl.tensor, gates: tl.tensor, bypassed: tl.tensor, ranks: tl.tensor,
    thresholds: tl.tensor, offsets: tl.tensor, scores: tl.tensor, decided: tl.tensor, forced: tl.tensor,
    prompt: tl.tensor, router: tl.tensor, router_bias: tl.tensor, prompt_router: tl.tensor, prompt_bias: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, h: tl.tensor, z: tl.tensor, next_actions: tl.tensor, next_ranks: tl.tensor,
    WIDTH: tl.constexpr, NORM: tl.constexpr, EPSILON: tl.constexpr, GATE: tl.constexpr, EVERY_H: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    real, wide = token < tokens, column < WIDTH
    inside = real & wide
    if h is not None:
        scale = norm_scale(weight, column, wide, NORM)
    if router is not None:
        imposed, skips = tl.load(forced + token, real, 0), BYPASS
        if prompt is None:
            direction = tl.load(router + column, wide, 0.0).to(tl.float32)
            offset, threshold = tl.load(router_bias).to(tl.float32), tl.load(thresholds)
        else:
            theirs = tl.load(prompt + token, real, 0) != 0
            direction = tl.load(router + column + 0 * token, wide & ~theirs, 0.0).to(tl.float32)
            direction += tl.load(prompt_router + column + 0 * token, wide & theirs, 0.0).to(tl.float32)
            offset = tl.where(theirs, tl.load(prompt_bias).to(tl.float32), tl.load(router_bias).to(tl.float32))
            threshold, skips = tl.load(thresholds + theirs.to(tl.int32)), tl.where(theirs, PROMPT_BYPASS, BYPASS)
        threshold += tl.load(offsets + token, real, 0.0)
    await_inputs(OVERLAP)

    x = tl.load(stream + token * WIDTH + column, inside, 0.0).to(tl.float32)
    if values is not None:
        action = tl.full((1, 1), RUNS, tl.int8) if actions is None else tl.load(actions + token, real, 0)
        cell = _rows(ranks, action, token, tokens) * WIDTH + column
        # Unsorted rows are all there, so their loads need not wait for the actions.
        update = tl.load(values + cell, inside if ranks is None else inside & (action == RUNS), 0.0).to(tl.float32)
        if after is not None:
            update = normalised(update, inside, WIDTH, NORM, EPSILON) * norm_scale(after, column, wide, NORM)
        if gates is not None:
            gate = tl.load(gates + token, real, 0.0)
            if GATE == "sigmoid":
                gate = tl.sigmoid(gate)
            update *= tl.where(tl.load(first + token, real, 0) != 0, 1.0, gate)
        update = tl.where(action == RUNS, update, 0.0)
        if bypassed is not None:
            took = (action != RUNS) & (action != NO_UPDATE)
            other = tl.load(bypassed + cell, inside if ranks is None else inside & took, 0.0)
            update = tl.where(took, other.to(tl.float32), update)
        rounded = (x + update).to(stream.dtype.element_ty)
        tl.store(stream + token * WIDTH + column, rounded, inside)
        x = rounded.to(tl.float32)

    x = normalised(x, inside, WIDTH, NORM, EPSILON)
    if h is not None:
        cell, needs_h, needs_z = token * WIDTH + column, inside, inside
        if next_ranks is not None:
            action = tl.load(next_actions + token, real, 0)
            cell = _rows(next_ranks, action, token, tokens) * WIDTH + column
            needs_h, needs_z = inside & ((action == RUNS) | EVERY_H), inside & (action != RUNS)
        if z is not None:
            tl.store(z + cell, x, needs_z)
        scaled = x * scale
        if bias is not None:
            scaled += tl.load(bias + column, wide, 0.0).to(tl.float32)
        tl.store(h + cell, scaled, needs_h)
    if router is not None:
        score = tl.sum(x * direction, 1)[:, None] + offset
        tl.store(scores + token, score, real)
        tl.store(
            decided + token, tl.where(imposed == UNDECIDED, tl.where(score > threshold, RUNS, skips), imposed), real
        )


class ResidualStream:
    """The residual stream, and what the next unit reads of it. Each is [tokens, width].

    Attributes:
        h: The stream under the unit's norm.
        z: The same without the learned scale.
        bypassed: The bypass's update, for the tokens that skip the unit.
        first: [tokens], in int8. A sequence's first token is not gated.
    """

    def __init__(self, plan: Plan, x: Tensor, first: Tensor, gate: str, overlap: bool = False) -> None:
        self.plan, self.x, self.first, self.gate, self.overlap = plan, x, first, gate, overlap
        self.h, self.z, self.bypassed = (x.new_empty(x.shape, dtype=plan.dtype) for _ in range(3))
        self.columns = padded(x.shape[1])
        self.block = max(1, TILE // 2 // self.columns)

    def advance(
        self,
        update: Update | None,
        norm: Norm | None = None,
        scoring: Scoring | None = None,
        order: Sorted | None = None,
        z: bool = False,
        every_h: bool = False,
    ) -> None:
        """Add `update` in place. Then write `h` if there is a `norm`, `z` if it is asked for, and any scores.

        In an `order`, `h` takes only the tokens that run, unless `every_h`, and `z` only the others.
        """
        plan, (tokens, width) = self.plan, self.x.shape
        values, after, actions, scores, bypassed, ranks = update or (None,) * 6
        route, forced, router, prompt_router, prompt = scoring or ((None,) * 4, *(None,) * 4)
        _add_norm_route[(blocks(tokens, self.block),)](
            self.x, self.first, tokens,
            values, after and after.weight, actions, None if self.gate == "none" else scores, bypassed, ranks,
            *route, forced, prompt, *(router or (None, None))[:2], *(prompt_router or (None, None))[:2],
            *(norm or (None, None)), norm and self.h, self.z if z else None,
            order and order.actions, order and order.ranks,
            width, plan.norm, plan.epsilon, self.gate, every_h, self.block, self.columns, self.overlap,
            num_warps=8 if self.columns <= TILE else 16, launch_pdl=self.overlap,
        )  # fmt: skip
