"""Products for the few tokens of a decode step. One launch holds a unit's weights and its bypass's, and each program
returns at once unless a token needs its part."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.gemm import activated, weights
from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.routes import RUNS
from hf_mod.engines.plan import Matrix

MOST_TOKENS = 2


class Product(NamedTuple):
    x: Tensor  # [tokens, inputs]
    matrix: Matrix
    out: Tensor  # [tokens, outputs]


@triton.jit
def _multiply(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, block: tl.tensor, tokens: tl.tensor,
    SHAPE: tl.constexpr, LINES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One block of outputs, [outputs, LINES]. `SHAPE` is what `_shape` gives."""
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
        if LINES == 2:
            two += w * tl.load(x + K + k, k < K, 0.0).to(tl.float32)
    total = tl.join(tl.sum(one, 1), tl.sum(two, 1)) if LINES == 2 else tl.sum(one, 1)[:, None]
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    return total


@triton.jit
def _write(
    out: tl.tensor, total: tl.tensor, block: tl.tensor, tokens: tl.tensor, SHAPE: tl.constexpr, LINES: tl.constexpr
) -> None:
    n, line = block * SHAPE[4] + tl.arange(0, SHAPE[4])[:, None], tl.arange(0, LINES)[None, :]
    tl.store(out + line * SHAPE[0] + n, total, (n < SHAPE[0]) & (line < tokens))


@triton.jit(do_not_specialize=["tokens"])
def _vectors(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, up: tl.tensor, up_bias: tl.tensor, key: tl.tensor,
    key_bias: tl.tensor, key_out: tl.tensor, value: tl.tensor, value_bias: tl.tensor, value_out: tl.tensor,
    z: tl.tensor, bypass: tl.tensor, bypass_bias: tl.tensor, bypass_out: tl.tensor, fates: tl.tensor, tokens: tl.tensor,
    OWN: tl.constexpr, UP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BYPASS: tl.constexpr,
    ACTIVATION: tl.constexpr, LINES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    await_inputs(OVERLAP)
    running = tokens
    if fates is not None:
        line = tl.arange(0, LINES)
        running = tl.sum((tl.load(fates + line, line < tokens, 0) == RUNS).to(tl.int32), 0)
    if bypass is not None:
        if block < BYPASS[6]:
            if running < tokens:
                _write(
                    bypass_out,
                    _multiply(z, bypass, bypass_bias, block, tokens, BYPASS, LINES),
                    block,
                    tokens,
                    BYPASS,
                    LINES,
                )
            return
        block -= BYPASS[6]
    if key is not None:
        if block < KEY[6]:
            _write(key_out, _multiply(x, key, key_bias, block, tokens, KEY, LINES), block, tokens, KEY, LINES)
            return
        block -= KEY[6]
        if block < VALUE[6]:
            _write(value_out, _multiply(x, value, value_bias, block, tokens, VALUE, LINES), block, tokens, VALUE, LINES)
            return
        block -= VALUE[6]
    if running > 0:
        total = _multiply(x, weight, bias, block, tokens, OWN, LINES)
        if ACTIVATION is not None:
            total = activated(total, ACTIVATION)
        if up is not None:
            total *= _multiply(x, up, up_bias, block, tokens, UP, LINES)
        _write(out, total, block, tokens, OWN, LINES)


def _tile(weight: Tensor) -> tuple[int, int]:
    """A program's outputs, and the inputs that it takes at a time."""
    outputs, inputs = weight.shape
    across = min(padded(inputs), 1024 if weight.stride(1) == 1 else 256)
    return min(TILE // across, padded(outputs)), across


def _shape(weight: Tensor, tile: tuple[int, int] | None = None) -> tuple[int, ...]:
    """Outputs and inputs, their strides, the tile, and the number of programs."""
    tile = tile or _tile(weight)
    return *weight.shape, *weight.stride(), *tile, blocks(weight.shape[0], tile[0])


def vectors(
    own: Product,
    bypass: Product | None,
    fates: Tensor | None,
    overlap: bool,
    *,
    activation: str | None = None,
    up: Matrix | None = None,
    key_value: tuple[Product, Product] | None = None,
) -> None:
    """`own` if a token runs the unit, and `bypass` if one skips it. Without `fates`, every token runs it.

    Args:
        activation: Applied to `own`, which is then multiplied by any `up`.
        key_value: Products of `own.x` that skipped tokens need too.
    """
    weight, bias = weights(own.matrix)
    tokens = len(own.x)
    shape = _shape(weight)
    up_weight, up_bias = weights(up) if up else (None, None)
    up_shape = None if up_weight is None else _shape(up_weight, (shape[4], shape[5]))
    tensors: list[Any] = []
    shapes = []
    for product in (*(key_value or (None, None)), bypass):
        pair = product and weights(product.matrix)
        tensors.append((*pair, product.out) if pair and product else (None, None, None))
        shapes.append(pair and _shape(pair[0]))
    programs = sum(each[6] for each in (shape, *shapes) if each)
    _vectors[(programs,)](
        own.x, weight, bias, own.out, up_weight, up_bias, *tensors[0], *tensors[1], bypass and bypass.x, *tensors[2],
        fates, tokens, shape, up_shape, *shapes, activation, tokens, overlap, num_stages=4, launch_pdl=overlap,
    )  # fmt: skip
