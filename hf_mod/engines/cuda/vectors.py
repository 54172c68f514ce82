"""Matrix-vector products for one or two tokens. One launch holds a unit's weights and its bypass's, and each program
returns at once unless a token needs its part."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import TILE, await_inputs, blocks, padded
from hf_mod.engines.cuda.products import activated, weights
from hf_mod.engines.plan import Matrix

MOST_TOKENS = 2
WARPS = 4


class Product(NamedTuple):
    x: Tensor  # [tokens, inputs]
    matrix: Matrix
    out: Tensor  # [tokens, outputs]


@triton.jit
def _multiply(x, weight, bias, block, SHAPE: tl.constexpr, TOKENS: tl.constexpr):
    """One block of outputs for the first token and for the second. `SHAPE` is what `_shape` gives."""
    N: tl.constexpr = SHAPE[0]
    K: tl.constexpr = SHAPE[1]
    n = block * SHAPE[4] + tl.arange(0, SHAPE[4])
    one = tl.zeros((SHAPE[4], SHAPE[5]), tl.float32)
    two = tl.zeros((SHAPE[4], SHAPE[5]), tl.float32)
    for start in range(0, K, SHAPE[5]):
        k = start + tl.arange(0, SHAPE[5])[None, :]
        cell = weight + n[:, None] * SHAPE[2] + k * SHAPE[3]
        w = tl.load(cell, (n[:, None] < N) & (k < K), 0.0, eviction_policy="evict_first").to(tl.float32)
        one += w * tl.load(x + k, k < K, 0.0).to(tl.float32)
        if TOKENS == 2:
            two += w * tl.load(x + K + k, k < K, 0.0).to(tl.float32)
    first = tl.sum(one, 1)
    second = tl.sum(two, 1) if TOKENS == 2 else first
    if bias is not None:
        offset = tl.load(bias + n, n < N, 0.0).to(tl.float32)
        first += offset
        second += offset
    return first, second


@triton.jit
def _write(out, first, second, block, SHAPE: tl.constexpr, TOKENS: tl.constexpr):
    n = block * SHAPE[4] + tl.arange(0, SHAPE[4])
    tl.store(out + n, first, n < SHAPE[0])
    if TOKENS == 2:
        tl.store(out + SHAPE[0] + n, second, n < SHAPE[0])


@triton.jit(do_not_specialize=["route"])
def _vectors(
    x, weight, bias, out, up, up_bias,
    key, key_bias, key_out, value, value_bias, value_out,
    z, bypass, bypass_bias, bypass_out, keep, route,
    OWN: tl.constexpr, UP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BYPASS: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    block = tl.program_id(0)
    running = TOKENS
    if keep is not None:
        running = tl.load(keep + route * TOKENS)
        if TOKENS == 2:
            running += tl.load(keep + route * TOKENS + 1)
    if bypass is not None:
        if block < BYPASS[6]:
            if running < TOKENS:
                b1, b2 = _multiply(z, bypass, bypass_bias, block, BYPASS, TOKENS)
                _write(bypass_out, b1, b2, block, BYPASS, TOKENS)
            return
        block -= BYPASS[6]
    if key is not None:
        if block < KEY[6]:
            k1, k2 = _multiply(x, key, key_bias, block, KEY, TOKENS)
            _write(key_out, k1, k2, block, KEY, TOKENS)
            return
        block -= KEY[6]
        if block < VALUE[6]:
            v1, v2 = _multiply(x, value, value_bias, block, VALUE, TOKENS)
            _write(value_out, v1, v2, block, VALUE, TOKENS)
            return
        block -= VALUE[6]
    if running > 0:
        first, second = _multiply(x, weight, bias, block, OWN, TOKENS)
        if ACTIVATION is not None:
            first, second = activated(first, ACTIVATION), activated(second, ACTIVATION)
        if up is not None:
            u1, u2 = _multiply(x, up, up_bias, block, UP, TOKENS)
            first *= u1
            second *= u2
        _write(out, first, second, block, OWN, TOKENS)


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
    keep: Tensor | None,
    route: int,
    overlap: bool,
    *,
    activation: str | None = None,
    up: Matrix | None = None,
    key_value: tuple[Product, Product] | None = None,
) -> None:
    """`own` if a token runs the unit, and `bypass` if one skips it. Without `keep`, every token runs it.

    Args:
        activation: Applied to `own`, which is then multiplied by any `up`.
        key_value: Products of `own.x` that skipped tokens need too.
    """
    weight, bias = weights(own.matrix)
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
        keep, route, shape, up_shape, *shapes, activation, own.x.shape[0], overlap,
        num_warps=WARPS, launch_pdl=overlap,
    )  # fmt: skip
