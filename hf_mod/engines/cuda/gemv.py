"""Matmuls for the few tokens of a decode step. One launch holds a unit's weights and its bypass's, and each program
returns at once unless a token needs its part."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.gemm import activated, weights
from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.layer import QKV, Selection
from hf_mod.engines.cuda.residual import ResidualStream
from hf_mod.engines.cuda.routing import RUNS
from hf_mod.engines.plan import Attention, Matrix, Mlp

MAX_TOKENS = 2


class Operands(NamedTuple):
    x: Tensor  # [tokens, inputs]
    matrix: Matrix
    out: Tensor  # [tokens, outputs]


@triton.jit
def _multiply(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, block: tl.tensor, tokens: tl.tensor,
    SHAPE: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of outputs, [outputs, ROWS]. `SHAPE` is what `_shape` gives."""
    N: tl.constexpr = SHAPE[0]
    K: tl.constexpr = SHAPE[1]
    OUTPUTS: tl.constexpr = SHAPE[4]
    INPUTS: tl.constexpr = SHAPE[5]
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    one = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    two = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for start in range(0, K, INPUTS):
        k = start + tl.arange(0, INPUTS)[None, :]
        cell = weight + n * SHAPE[2] + k * SHAPE[3]
        w = tl.load(cell, (n < N) & (k < K), 0.0, eviction_policy="evict_first").to(tl.float32)
        one += w * tl.load(x + k, k < K, 0.0).to(tl.float32)
        if ROWS == 2:
            two += w * tl.load(x + K + k, k < K, 0.0).to(tl.float32)
    total = tl.join(tl.sum(one, 1), tl.sum(two, 1)) if ROWS == 2 else tl.sum(one, 1)[:, None]
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    return total


@triton.jit
def _write(
    out: tl.tensor, total: tl.tensor, block: tl.tensor, tokens: tl.tensor, SHAPE: tl.constexpr, ROWS: tl.constexpr
) -> None:
    n, line = block * SHAPE[4] + tl.arange(0, SHAPE[4])[:, None], tl.arange(0, ROWS)[None, :]
    tl.store(out + line * SHAPE[0] + n, total, (n < SHAPE[0]) & (line < tokens))


@triton.jit(do_not_specialize=["tokens"])
def _gemv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, up: tl.tensor, up_bias: tl.tensor, key: tl.tensor,
    key_bias: tl.tensor, key_out: tl.tensor, value: tl.tensor, value_bias: tl.tensor, value_out: tl.tensor,
    z: tl.tensor, bypass: tl.tensor, bypass_bias: tl.tensor, bypass_out: tl.tensor, actions: tl.tensor,
    tokens: tl.tensor,
    OWN: tl.constexpr, UP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BYPASS: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    await_inputs(OVERLAP)
    running = tokens
    if actions is not None:
        line = tl.arange(0, ROWS)
        running = tl.sum((tl.load(actions + line, line < tokens, 0) == RUNS).to(tl.int32), 0)
    if bypass is not None:
        if block < BYPASS[6]:
            if running < tokens:
                _write(
                    bypass_out,
                    _multiply(z, bypass, bypass_bias, block, tokens, BYPASS, ROWS),
                    block,
                    tokens,
                    BYPASS,
                    ROWS,
                )
            return
        block -= BYPASS[6]
    if key is not None:
        if block < KEY[6]:
            _write(key_out, _multiply(x, key, key_bias, block, tokens, KEY, ROWS), block, tokens, KEY, ROWS)
            return
        block -= KEY[6]
        if block < VALUE[6]:
            _write(value_out, _multiply(x, value, value_bias, block, tokens, VALUE, ROWS), block, tokens, VALUE, ROWS)
            return
        block -= VALUE[6]
    if running > 0:
        total = _multiply(x, weight, bias, block, tokens, OWN, ROWS)
        if ACTIVATION is not None:
            total = activated(total, ACTIVATION)
        if up is not None:
            total *= _multiply(x, up, up_bias, block, tokens, UP, ROWS)
        _write(out, total, block, tokens, OWN, ROWS)


def _tile(weight: Tensor) -> tuple[int, int]:
    """A program's outputs, and the inputs that it takes at a time."""
    outputs, inputs = weight.shape
    across = min(padded(inputs), 1024 if weight.stride(1) == 1 else 256)
    return min(TILE // across, padded(outputs)), across


def _shape(weight: Tensor, tile: tuple[int, int] | None = None) -> tuple[int, ...]:
    """Outputs and inputs, their strides, the tile, and the number of programs."""
    tile = tile or _tile(weight)
    return *weight.shape, *weight.stride(), *tile, blocks(weight.shape[0], tile[0])


class Gemv:
    """A unit takes two launches, and each takes one half of the bypass along."""

    def __init__(self, residual: ResidualStream, selection: Selection) -> None:
        self.h, self.overlap, self.actions = residual.h, residual.overlap, selection.actions
        self.bypass_down = self.bypass_up = None
        if selection.bypasses:
            ((_, (down, up)),) = selection.bypasses  # a step has no prompt, and so no second bypass
            self.bypass_down = _operands(residual.z, down)
            self.bypass_up = Operands(self.bypass_down.out, up, residual.bypassed)

    def qkv(self, part: Attention) -> QKV:
        q, k, v = (_operands(self.h, matrix) for matrix in (part.query, part.key, part.value))
        return self._launch(q, self.bypass_down, key_value=(k, v)), k.out, v.out

    def gate_up(self, part: Mlp) -> Tensor:
        return self._launch(_operands(self.h, part.gate), self.bypass_down, part.activation, part.up)

    def output(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._launch(_operands(x, matrix), self.bypass_up)

    def _launch(
        self,
        own: Operands,
        bypass: Operands | None,
        activation: str | None = None,
        up: Matrix | None = None,
        key_value: tuple[Operands, Operands] | None = None,
    ) -> Tensor:
        """Compute `own` if a token runs the unit, and `bypass` if one skips it.

        Args:
            activation: Applied to `own`, which is then multiplied by any `up`.
            key_value: Matmuls of `own.x` that skipped tokens need too.
        """
        weight, bias = weights(own.matrix)
        tokens = len(own.x)
        shape = _shape(weight)
        up_weight, up_bias = weights(up) if up else (None, None)
        up_shape = None if up_weight is None else _shape(up_weight, (shape[4], shape[5]))
        tensors: list[Any] = []
        shapes = []
        for operands in (*(key_value or (None, None)), bypass):
            pair = operands and weights(operands.matrix)
            tensors.append((*pair, operands.out) if pair and operands else (None, None, None))
            shapes.append(pair and _shape(pair[0]))
        programs = sum(each[6] for each in (shape, *shapes) if each)
        _gemv[(programs,)](
            own.x, weight, bias, own.out, up_weight, up_bias, *tensors[0], *tensors[1], bypass and bypass.x,
            *tensors[2], self.actions, tokens, shape, up_shape, *shapes, activation, tokens, self.overlap,
            num_stages=4, launch_pdl=self.overlap,
        )  # fmt: skip
        return own.out


def _operands(x: Tensor, matrix: Matrix) -> Operands:
    return Operands(x, matrix, x.new_empty(len(x), matrix.outputs))
