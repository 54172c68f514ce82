"""Products of many tokens: cuBLAS for the backbone, and a kernel for the bypass, whose weights are in float32."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import TILE, blocks, padded
from hf_mod.engines.plan import Matrix, Mlp


def weights(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Views of the weight, [outputs, inputs], and of the bias."""
    weight, bias, first, outputs = matrix
    if outputs == weight.shape[0]:
        return weight, bias
    return weight[first : first + outputs], None if bias is None else bias[first : first + outputs]


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, *weights(matrix))


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.maximum(x, 0.0)
    return x


@triton.jit(do_not_specialize=["tokens"])
def _activate(gate, up, tokens, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cell < tokens.to(tl.int64) * WIDTH
    x = activated(tl.load(gate + cell, inside, 0.0).to(tl.float32), ACTIVATION)
    if up is not None:
        x *= tl.load(up + cell, inside, 0.0).to(tl.float32)
    tl.store(gate + cell, x, inside)


def feed_forward(h: Tensor, mlp: Mlp) -> Tensor:
    gate, up, block = linear(h, mlp.gate), mlp.up and linear(h, mlp.up), TILE // 2
    _activate[(blocks(gate.numel(), block),)](gate, up, *gate.shape, mlp.activation, block)
    return linear(gate, mlp.down)


@triton.jit(do_not_specialize=["route", "tokens"])
def _narrow_product(
    x, weight, bias, out, keep, route, tokens,
    N: tl.constexpr, K: tl.constexpr, N_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FLAGS: tl.constexpr,
):  # fmt: skip
    if keep is not None:
        flag = tl.arange(0, FLAGS)
        if tl.min(tl.load(keep + route * tokens + flag, flag < tokens, 1), 0) != 0:
            return
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    token = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    n = tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # The weight is the left operand, which tensor cores can take from the registers in which it was rounded.
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for start in range(0, K, INPUTS):
        k = start + tl.arange(0, INPUTS)
        left = tl.load(weight + n * N_STRIDE + k[None, :] * K_STRIDE, (n < N) & (k[None, :] < K), 0.0)
        right = tl.load(x + token * K + k[:, None], (token < tokens) & (k[:, None] < K), 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")
    total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + token * N + n, total, (token < tokens) & (n < N))


def narrow_product(x: Tensor, matrix: Matrix, out: Tensor, tokens: int, keep: Tensor | None, route: int) -> None:
    """One half of a bypass, on the first `tokens` of `x`. With `keep`, it does nothing unless one of them skipped."""
    weight, bias, _, outputs = matrix
    inputs, few = weight.shape[1], tokens <= 32
    if few or x.dtype == torch.float32:
        tile = 32, 16 if few and inputs > outputs else 64, 128 if few and x.dtype != torch.float32 else 32
    else:
        tile = 64 if inputs > outputs else 128, 64, 64
    _narrow_product[(blocks(tokens, tile[0]) * blocks(outputs, tile[1]),)](
        x, weight, bias, out, keep, route, tokens, outputs, inputs, *weight.stride(),
        *tile, 1 if keep is None else padded(tokens, 256), num_stages=4,
    )  # fmt: skip
