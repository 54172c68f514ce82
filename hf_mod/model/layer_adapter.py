"""One stock decoder layer, seen through its family's entry, as operations on flat tokens."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation, SiLUActivation

from .experts import mix_experts, pick_experts
from .families import Family, Shape
from .modules import call, is_stock, plain_weights, project
from .routers import full_precision


class LayerAdapter:
    """Made anew for each forward pass: adapters and quantisers replace modules at any time."""

    def __init__(self, layer: nn.Module, index: int, family: Family, shape: Shape) -> None:
        self.module, self.index, self.family, self.shape = layer, index, family, shape
        self.window, self.sparse = shape.windows[index], index in shape.sparse_layers
        self.attention = getattr(layer, family.attention)
        self.epsilon: float = getattr(self.attention.config, family.epsilon)

    def normalise(self, x: Tensor) -> Tensor:
        """`z`: the norm without its learned scale, in full precision. Router, bypass and unit all share it."""
        x = x.to(full_precision(x.dtype))
        norm = F.layer_norm if self.family.norm == "layer" else F.rms_norm
        return norm(x, x.shape[-1:], eps=self.epsilon)

    def finish_norm(
        self, name: str, x: Tensor, z: Tensor | None, take: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """What the stock norm called `name` makes of `take(x)`. It starts from `z`, if that is at hand."""
        norm = getattr(self.module, name)
        if not is_stock(norm):
            return call(norm, take(x).clone())  # a hook may keep its input, and the stream changes in place
        if z is None or z.element_size() > 4:  # stock norms round float64 to float32
            return call(norm, take(x))
        z = take(z)
        if self.family.norm == "rms":
            return norm.weight * z.to(x.dtype)
        scaled = z * norm.weight + norm.bias if self.family.norm == "layer" else z * (1 + norm.weight.float())
        return scaled.to(x.dtype)

    @property
    def whole_qkv(self) -> bool:
        """Whether a query cannot be had apart from its key and value: the projection is fused, and not plain."""
        return len(self.family.qkv) == 1 and plain_weights(getattr(self.attention, self.family.qkv[0])) is None

    def qkv(self, h: Tensor, asking: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values for all of `h`, and queries for the rows `asking` (None: all), as [tokens, heads, dim]."""
        shape, modules = self.shape, [getattr(self.attention, name) for name in self.family.qkv]
        query_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        if len(modules) == 3:
            q = project(modules[0], h if asking is None else h.index_select(0, asking))
            k, v = project(modules[1], h), project(modules[2], h)
        elif asking is None or (weights := plain_weights(modules[0])) is None:
            q, k, v = project(modules[0], h).split([query_width, kv_width, kv_width], -1)
            q = q if asking is None else q.index_select(0, asking)
        else:
            weight, bias = weights
            q = F.linear(h.index_select(0, asking), weight[:query_width], None if bias is None else bias[:query_width])
            k, v = F.linear(h, weight[query_width:], None if bias is None else bias[query_width:]).chunk(2, -1)
        q = q.unflatten(-1, (shape.heads, shape.head_dim))
        k, v = k.unflatten(-1, (shape.kv_heads, shape.head_dim)), v.unflatten(-1, (shape.kv_heads, shape.head_dim))
        return self.condition(q, "q_norm"), self.condition(k, "k_norm"), self.condition(v)

    def condition(self, heads: Tensor, norm: str | None = None) -> Tensor:
        """What the family does to queries, keys or values, [tokens, heads, dim], before RoPE."""
        if norm and self.family.qk_norm:
            together = self.family.qk_norm == "all"
            heads = call(getattr(self.attention, norm), heads.flatten(1) if together else heads).view_as(heads)
        limit = self.attention.config.clip_qkv if self.family.clip_qkv else None
        return heads if limit is None else heads.clamp(-limit, limit)

    @property
    def rotary_kind(self) -> str | None:
        """Which of `Batch.rotary` this layer uses, if `rotates`."""
        return self.attention.layer_type if self.family.rotary_per_layer_type else None

    @property
    def rotates(self) -> bool:
        return not self.family.learned_positions and bool(getattr(self.attention, "use_rope", True))

    def attention_output(self, mixed: Tensor) -> Tensor:
        return self._after(self.family.after_attention, project(getattr(self.attention, self.family.output), mixed))

    @property
    def plain_mlp(self) -> bool:
        mlp = self.module.get_submodule("mlp")
        return is_stock(mlp) and hasattr(mlp, self.family.mlp_out)

    def mlp(
        self,
        x: Tensor,
        z: Tensor | None = None,
        take: Callable[[Tensor], Tensor] = lambda x: x,
        router_logits: list[Tensor] | None = None,
    ) -> Tensor:
        """The MLP's update for the tokens `take(x)`. A mixture of experts adds its logits to `router_logits`."""
        family, mlp = self.family, self.module.get_submodule("mlp")
        h = self.finish_norm(family.mlp_norm, x, z, take)
        if self.sparse and is_stock(mlp):
            return mix_experts(mlp, pick_experts(mlp, h, router_logits))
        if self.sparse and router_logits is not None:
            pick_experts(mlp, h, router_logits)
        if not self.plain_mlp:
            return self._after(family.after_mlp, call(mlp, h))
        inner = [project(getattr(mlp, name), h) for name in family.mlp_in]
        if family.gated and len(inner) == 1:
            inner = list(inner[0].chunk(2, -1))
        # Tensors of ever new sizes get fresh pages, which cost more than the arithmetic on them.
        ours = not torch.is_grad_enabled() and is_stock(getattr(mlp, family.mlp_in[0]))
        hidden = self.activation(in_place=ours)(inner[0])
        if family.gated:
            hidden = hidden.mul_(inner[1]) if ours and is_stock(getattr(mlp, family.activation)) else hidden * inner[1]
        update = project(getattr(mlp, family.mlp_out), hidden)
        return self._after(family.after_mlp, getattr(mlp, family.mlp_dropout)(update) if family.mlp_dropout else update)

    def activation(self, in_place: bool) -> Callable[[Tensor], Tensor]:
        module = getattr(self.module.mlp, self.family.activation)
        if not is_stock(module):
            return module
        if type(module) is NewGELUActivation:  # GPT-2's: the same function, spelt out as eight passes over the tensor
            return partial(torch.ops.aten.gelu_.default if in_place else F.gelu, approximate="tanh")
        return partial(F.silu, inplace=in_place) if type(module) in (SiLUActivation, nn.SiLU) else module.forward

    def _after(self, path: str | None, update: Tensor) -> Tensor:
        return update if path is None else call(attrgetter(path)(self.module), update)
