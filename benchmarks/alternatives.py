"""Ways to take one token through the 30 MLPs of a SmolLM2-135M, with random weights. It needs `pip install torchao`."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from hf_mod.model.int8 import Int8Linear
from hf_mod.model.products import bind

WIDTH, INNER, DEPTH, RUNS = 576, 1536, 30, 21
Action = Callable[[], Any]
Binder = Callable[[Tensor, Tensor, Tensor], Action]  # weight, input, output


def bound(mlps: list[Any], x: Tensor, binder: Binder, fused: bool = False) -> list[Action]:
    inner, y, actions = torch.zeros(2 * INNER), torch.zeros(WIDTH), []
    gate, up = inner.chunk(2)
    for mlp in mlps:
        weights = mlp.gate_proj.weight, mlp.up_proj.weight
        pairs = [(torch.cat(weights), inner)] if fused else zip(weights, (gate, up), strict=True)
        actions += [binder(weight, x, out) for weight, out in pairs]
        actions += [lambda: F.silu(gate, inplace=True).mul_(up), binder(mlp.down_proj.weight, gate, y)]
    return actions


def in_float(weight: Tensor, x: Tensor, y: Tensor) -> Action:
    return bind(weight, None, x, y)


def in_int8(weight: Tensor, x: Tensor, y: Tensor) -> Action:
    return Int8Linear(weight, None).bind_vectors(x, y, slice(None))


def in_int8_matrix(weight: Tensor, x: Tensor, y: Tensor) -> Action:
    scales = weight.abs().amax(1) / 127
    operands = (weight / scales[:, None]).round().to(torch.int8), scales.bfloat16()
    return lambda: y.copy_(torch._weight_int8pack_mm(x[None].bfloat16(), *operands)[0])


@torch.no_grad()
def main() -> None:
    config, x = LlamaConfig(hidden_size=WIDTH, intermediate_size=INNER, num_attention_heads=9), torch.randn(WIDTH)
    mlps = [LlamaMLP(config).requires_grad_(False) for _ in range(DEPTH)]

    def modules(prepare: Callable[[Any], Any]) -> list[Action]:
        return [partial(prepare(mlp), x[None]) for mlp in mlps]

    def torchao(kind: Any, mlp: Any) -> Any:
        quantize_(mlp := copy.deepcopy(mlp), kind())
        return mlp

    ways = {
        "stock modules": modules(lambda mlp: mlp),
        "torch.compile": modules(torch.compile),
        "bound products": bound(mlps, x, in_float),
        "bound, gate and up fused": bound(mlps, x, in_float, fused=True),
        "torchao, int8 weights": modules(partial(torchao, Int8WeightOnlyConfig)),
        "torchao, int8 weights and activations": modules(partial(torchao, Int8DynamicActivationInt8WeightConfig)),
        "int8 matrix kernel": bound(mlps, x, in_int8_matrix),
        "int8 embedding-bag kernel": bound(mlps, x, in_int8),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(RUNS + 1):
        for name, actions in ways.items():
            start = time.perf_counter()
            for action in actions:
                action()
            times[name].append(1000 * (time.perf_counter() - start))
    for name, (_, *timed) in times.items():
        print(f"| {name} | {statistics.median(timed):.1f} ({min(timed):.1f}-{max(timed):.1f}) |")


if __name__ == "__main__":
    main()
