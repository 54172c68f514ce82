"""Products of many tokens: cuBLAS for the backbone, and a kernel for the bypass, whose weights are in float32."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hf_mod.engines.cuda.launching import TILE, blocks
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
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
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
def _activate(
    gate: tl.tensor, up: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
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


@triton.jit(do_not_specialize=["fate", "tokens"])
def _narrow_product(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, fates: tl.tensor, index: tl.tensor,
    fate: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, N_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    row = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    token = row if index is None else tl.load(index + row, row < tokens, 0)
    ours = tl.load(fates + token, row < tokens, 0) == fate
    if tl.max(ours.to(tl.int32)) == 0:
        return
    n = tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # The weight is the left operand, which tensor cores can take from the registers in which it was rounded.
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for start in range(0, K, INPUTS):
        k = start + tl.arange(0, INPUTS)
        left = tl.load(weight + n * N_STRIDE + k[None, :] * K_STRIDE, (n < N) & (k[None, :] < K), 0.0)
        right = tl.load(x + row * K + k[:, None], (row < tokens) & (k[:, None] < K), 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")
    total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + row * N + n, total, ours & (n < N))


def _narrow_tile(tokens: int, narrows: bool, dtype: torch.dtype) -> tuple[int, int, int]:
    """A program's tokens and outputs, and the inputs that it takes at a time."""
    if dtype == torch.float32:
        return 32, 64, 32
    if tokens <= 32:
        return (32, 16, 128) if narrows else (32, 64, 64)
    return 64 if narrows else 128, 64, 64


def bypass(
    z: Tensor, matrices: tuple[Matrix, Matrix], out: Tensor, fates: Tensor, fate: int, index: Tensor | None = None
) -> None:
    """Write the rows of `out` whose tokens have this `fate`. `index` has each row's token, if they are sorted."""
    tokens = z.shape[0]
    middle = z.new_empty(tokens, matrices[0].outputs)
    for x, (weight, bias, _, outputs), result in zip((z, middle), matrices, (middle, out), strict=True):
        tile = _narrow_tile(tokens, x is z, z.dtype)
        _narrow_product[(blocks(tokens, tile[0]) * blocks(outputs, tile[1]),)](
            x, weight, bias, result, fates, index, fate, tokens, *weight.shape, *weight.stride(), *tile, num_stages=4
        )
