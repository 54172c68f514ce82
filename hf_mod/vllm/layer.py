"""One decoder layer of any dense family: the stock norms and activation, around vLLM's projections and attention."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import CacheConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import unified_kv_cache_update
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from hf_mod.model.attention import rotate
from hf_mod.model.layer_adapter import LayerAdapter

Angles = dict[str | None, Tensor]  # for each kind of layer, [tokens, 2, 1, dim]: the cosines and the signed sines


class Shard(NamedTuple):
    """Where a stock projection's next `rows` go, or all of it for None. Ranks may each need a copy of a KV head."""

    linear: nn.Module
    shard_id: int | None
    rows: int | None = None
    copies: int = 1


def materialised(module: nn.Module) -> nn.Module:
    """A module from the meta device, with room for its weights where vLLM is building the model."""
    return module.to_empty(device=torch.empty(0).device)


class Layer(nn.Module):
    """`stock` is on the meta device. `shards` says how to load its projections.

    Queries have a projection apart from keys and values, since a token that skips attention needs only the latter.
    """

    def __init__(self, stock: LayerAdapter, window: int | None, cache_config: CacheConfig, prefix: str) -> None:
        super().__init__()
        family, shape, attention, mlp = stock.family, stock.shape, stock.attention, stock.module.get_submodule("mlp")
        self.head_dim, self.gated = shape.head_dim, family.gated
        self.rotates, self.rotary_kind = stock.rotates, stock.rotary_kind

        def kept(owner: nn.Module, path: str | None) -> nn.Module:
            return materialised(attrgetter(path)(owner)).eval() if path else nn.Identity()

        self.attention_norm, self.mlp_norm, self.after_attention, self.after_mlp = (
            kept(stock.module, getattr(family, name))
            for name in ("attention_norm", "mlp_norm", "after_attention", "after_mlp")
        )
        self.q_norm, self.k_norm = (kept(attention, family.qk_norm and name) for name in ("q_norm", "k_norm"))
        self.activation = getattr(mlp, family.activation)

        ranks = get_tensor_model_parallel_world_size()
        copies = max(1, ranks // shape.kv_heads)
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv, mlp_in = [getattr(attention, name) for name in family.qkv], [getattr(mlp, name) for name in family.mlp_in]
        output, mlp_out = getattr(attention, family.output), getattr(mlp, family.mlp_out)

        def linear(kind: Any, source: nn.Module, name: str, *sizes: Any) -> Any:
            return kind(*sizes, bias=source.bias is not None, prefix=f"{prefix}.{name}", return_bias=False)

        inner = [shape.mlp_width] * (2 if family.gated else 1)
        self.q = linear(MergedColumnParallelLinear, qkv[0], "q", shape.width, [queries])
        self.kv = linear(MergedColumnParallelLinear, qkv[-1], "kv", shape.width, [keys * copies] * 2)
        self.output = linear(RowParallelLinear, output, "output", queries, shape.width)
        self.mlp_in = linear(MergedColumnParallelLinear, mlp_in[0], "mlp_in", shape.width, inner)
        self.mlp_out = linear(RowParallelLinear, mlp_out, "mlp_out", shape.mlp_width, shape.width)
        self.attn = Attention(
            shape.heads // ranks,
            shape.head_dim,
            attention.scaling,
            num_kv_heads=shape.kv_heads * copies // ranks,
            cache_config=cache_config,
            logits_soft_cap=attention.attn_logit_softcapping if family.attention_softcap else None,
            per_layer_sliding_window=window,
            prefix=f"{prefix}.attn",
        )
        self.shards = {output: [Shard(self.output, None)], mlp_out: [Shard(self.mlp_out, None)]}
        for sources, shards in (
            (qkv, [Shard(self.q, 0, queries), Shard(self.kv, 0, keys, copies), Shard(self.kv, 1, keys, copies)]),
            (mlp_in, [Shard(self.mlp_in, index, rows) for index, rows in enumerate(inner)]),
        ):
            apart = len(sources) > 1
            self.shards |= {source: [shards[index]] if apart else shards for index, source in enumerate(sources)}

    def update(self, kind: str, x: Tensor, angles: Angles, chosen: Tensor | None = None) -> Tensor:
        """What a unit adds to the stream of the `chosen` tokens, or for None to that of all."""
        if kind == "attention":
            return self._attention(x, angles, chosen)
        own = x if chosen is None else x[chosen]
        if kind == "mlp":
            return self._mlp(own)
        update = self._attention(x, angles, chosen)
        return update + self._mlp(own + update)

    def store(self, keys: Tensor, values: Tensor, angles: Angles) -> None:
        """Write keys that have not been rotated, and values, with no attention. Each is [tokens, heads, dim]."""
        unified_kv_cache_update(self._rotated(keys, angles).contiguous(), values.contiguous(), self.attn.layer_name)

    def _attention(self, x: Tensor, angles: Angles, chosen: Tensor | None) -> Tensor:
        h = self.attention_norm(x)
        k, v = self.kv(h).unflatten(1, (-1, self.head_dim)).chunk(2, 1)
        k = self._rotated(self.k_norm(k), angles)
        if chosen is None:
            return self.after_attention(self.output(self.attn(self._queries(h, angles), k, v)))
        q = h.new_zeros(len(h), self.attn.num_heads, self.head_dim)  # vLLM's kernels take a query for every token
        if len(chosen):
            q[chosen] = self._queries(h[chosen], {kind: own[chosen] for kind, own in angles.items()})
        mixed = self.attn(q, k, v)
        return self.after_attention(self.output(mixed[chosen])) if len(chosen) else x[:0]

    def _queries(self, h: Tensor, angles: Angles) -> Tensor:
        return self._rotated(self.q_norm(self.q(h).unflatten(1, (-1, self.head_dim))), angles)

    def _rotated(self, heads: Tensor, angles: Angles) -> Tensor:
        return rotate(heads, *angles[self.rotary_kind].unbind(1)) if self.rotates else heads

    def _mlp(self, x: Tensor) -> Tensor:
        if not x.shape[0]:
            return x
        inner = self.mlp_in(self.mlp_norm(x))
        if self.gated:
            gate, up = inner.chunk(2, 1)
        return self.after_mlp(self.mlp_out(self.activation(gate) * up if self.gated else self.activation(inner)))
