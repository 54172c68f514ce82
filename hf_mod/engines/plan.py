"""The model lowered once, for any engine: views of its weights, and the metadata that tells families apart.

A plan holds no module and no copy. So a change in place takes effect at once, and `Watch` notices the rest.
"""

import threading
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hf_mod.engines.watch import Watch
from hf_mod.model.decoder import Decoder
from hf_mod.model.engine import ForwardPass
from hf_mod.model.families import Shape
from hf_mod.model.flops import Unit
from hf_mod.model.layer_adapter import LayerAdapter
from hf_mod.model.modules import is_stock, plain_weights
from hf_mod.model.quantized_layers import PLANES, QuantizedEmbedding, QuantizedLinear, stored_shapes
from hf_mod.model.routers import Affine, Bypass, Predictor, Route

FLOATS = torch.float32, torch.bfloat16, torch.float16
ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}
_RESIZED = "a layer's size differs from the config's"  # kernels trust the sizes, and would read past them


class UnsupportedError(Exception):
    """Its text completes "The engine cannot run this: "."""


def last_line(error: Exception) -> str:
    """A compiler's error, short enough for a reason."""
    return f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]


class Matrix(NamedTuple):
    """Outputs `first` to `first + outputs` of a linear layer. A fused projection makes several of these."""

    weight: Tensor  # the whole layer's: [outputs, inputs] with one stride of 1, or `QuantizedLinear.packed`
    bias: Tensor | None  # the whole layer's
    first: int
    outputs: int
    inputs: int
    bits: int = 0  # of quantised weights, which have `per_input` too
    per_input: Tensor | None = None

    def split(self, *sizes: int) -> list["Matrix"]:
        if sum(sizes) != self.outputs:
            raise UnsupportedError(_RESIZED)
        return [self._replace(first=self.first + sum(sizes[:at]), outputs=size) for at, size in enumerate(sizes)]


class Norm(NamedTuple):
    """Its kind and epsilon are the plan's."""

    weight: Tensor
    bias: Tensor | None


class Attention(NamedTuple):
    norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    query_norm: Norm | None  # over each head
    key_norm: Norm | None
    after: Norm | None  # of the update
    rotates: bool
    rotary_kind: str | None  # a key of `Batch.rotary`
    window: int | None
    scaling: float
    softcap: float | None


class Mlp(NamedTuple):
    """`down(activation(gate(h)) * up(h))`, or without `up`, `down(activation(gate(h)))`."""

    norm: Norm
    gate: Matrix
    up: Matrix | None
    down: Matrix
    activation: str  # a value of `ACTIVATIONS`
    after: Norm | None


class Routing(NamedTuple):
    """One unit's routing weights, in float32."""

    router: Matrix
    predictor: tuple[Matrix, Matrix] | None  # with SiLU between them
    bypass: tuple[Matrix, Matrix] | None
    random_seed: int | None


@dataclass(eq=False)
class Plan:
    shape: Shape
    attention: list[Attention]
    mlp: list[Mlp]
    routing: dict[Unit, Routing]
    prompt_routing: dict[Unit, Routing]
    final_norm: Norm
    norm: str  # `Family.norm`
    epsilon: float
    dtype: torch.dtype
    device: torch.device
    derived: dict[str, Any] = field(default_factory=dict)  # what each engine has made of it, dropped with it


def lower_matrix(module: Any) -> Matrix:
    matrix = _matrix(module)
    if matrix.per_input is not None:
        if (matrix.weight.shape, matrix.per_input.shape) != stored_shapes(matrix.outputs, matrix.inputs, matrix.bits):
            raise UnsupportedError(_RESIZED)
    elif matrix.weight.ndim != 2:
        raise UnsupportedError(_RESIZED)
    if matrix.bias is not None and matrix.bias.shape != (matrix.outputs,):
        raise UnsupportedError(_RESIZED)
    return matrix


def _matrix(module: Any) -> Matrix:
    intercepted = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    if type(module) in (QuantizedLinear, QuantizedEmbedding) and not intercepted and module.bits in PLANES:
        packed, per_input = stored = module.packed.detach(), module.per_input.detach()
        if all(each.dtype == torch.uint8 and each.is_contiguous() and each.device == packed.device for each in stored):
            bias = None if type(module) is QuantizedEmbedding or module.bias is None else module.bias.detach()
            return Matrix(packed, bias, 0, module.outputs, module.inputs, module.bits, per_input)
    weights = (module.weight, module.bias) if type(module) is Affine else plain_weights(module)
    if weights is None:
        raise UnsupportedError(f"a {type(module).__name__} is not a plain layer (merge any adapter first)")
    weight, bias = weights
    if weight.dtype not in FLOATS or 1 not in weight.stride():
        raise UnsupportedError(
            f"it reads dense float32, bfloat16, float16 and its own quantised weights, not {weight.dtype}"
        )
    return Matrix(weight.detach(), None if bias is None else bias.detach(), 0, len(weight), weight.shape[-1])


def _norm(layer: LayerAdapter, module: Any) -> Norm:
    name = type(module).__name__
    kind = "layer" if type(module) is nn.LayerNorm else "rms_plus_one" if name.startswith("Gemma") else "rms"
    if not is_stock(module) or not (kind == "layer" or name.endswith("RMSNorm")) or kind != layer.family.norm:
        raise UnsupportedError(f"a {name} is not the family's own norm")
    if module.weight is None or getattr(module, "variance_epsilon", getattr(module, "eps", None)) != layer.epsilon:
        raise UnsupportedError("a norm has no weight, or an epsilon that differs from the config's")
    bias = getattr(module, "bias", None)
    return Norm(module.weight.detach(), None if bias is None else bias.detach())


def _after(layer: LayerAdapter, path: str | None) -> Norm | None:
    module = None if path is None else attrgetter(path)(layer.module)
    return None if module is None or type(module) is nn.Dropout else _norm(layer, module)


def _attention(layer: LayerAdapter) -> Attention:
    family, module, shape = layer.family, layer.attention, layer.shape
    if family.qk_norm == "all" or family.clip_qkv:
        raise UnsupportedError("it neither clips queries and keys nor normalises them across heads")
    qkv = [lower_matrix(getattr(module, name)) for name in family.qkv]
    if len(qkv) == 1:
        qkv = qkv[0].split(*(heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)))
    return Attention(
        norm=_norm(layer, getattr(layer.module, family.attention_norm)),
        query=qkv[0],
        key=qkv[1],
        value=qkv[2],
        output=lower_matrix(getattr(module, family.output)),
        query_norm=_norm(layer, module.q_norm) if family.qk_norm else None,
        key_norm=_norm(layer, module.k_norm) if family.qk_norm else None,
        after=_after(layer, family.after_attention),
        rotates=layer.rotates,
        rotary_kind=layer.rotary_kind,
        window=layer.window,
        scaling=module.scaling,
        softcap=module.attn_logit_softcapping if family.attention_softcap else None,
    )


def _mlp(layer: LayerAdapter) -> Mlp:
    family, module = layer.family, layer.module.get_submodule("mlp")
    if not layer.plain_mlp:
        raise UnsupportedError(f"a {type(module).__name__} is not the family's own MLP")
    activation = getattr(module, family.activation)
    if not is_stock(activation) or type(activation).__name__ not in ACTIVATIONS:
        raise UnsupportedError(f"it has no kernel for the activation {type(activation).__name__}")
    inner = [lower_matrix(getattr(module, name)) for name in family.mlp_in]
    if family.gated and len(inner) == 1:
        inner = inner[0].split(*[inner[0].outputs // 2] * 2)
    return Mlp(
        norm=_norm(layer, getattr(layer.module, family.mlp_norm)),
        gate=inner[0],
        up=inner[1] if family.gated else None,
        down=lower_matrix(getattr(module, family.mlp_out)),
        activation=ACTIVATIONS[type(activation).__name__],
        after=_after(layer, family.after_mlp),
    )


def _routing(route: Any) -> Routing:
    if type(route) is not Route:
        raise UnsupportedError("an adapter has wrapped the routers (merge it first)")
    predictor, bypass = route.predictor, route.bypass
    if type(predictor) not in (Predictor, type(None)) or type(bypass) not in (Bypass, type(None)):
        raise UnsupportedError("a predictor or a bypass has been replaced")
    return Routing(
        lower_matrix(route.router),
        None if predictor is None else (lower_matrix(predictor.hidden), lower_matrix(predictor.output)),
        None if bypass is None else (lower_matrix(bypass.down), lower_matrix(bypass.up)),
        route.random_seed,
    )


def _tensors(part: Any) -> list[Tensor]:
    if isinstance(part, list | tuple):
        return [tensor for each in part for tensor in _tensors(each)]
    return [part] if isinstance(part, Tensor) else []


def _fits(shape: Shape, attention: Attention, mlp: Mlp) -> bool:
    width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = [(attention.query, queries, width), (attention.key, keys, width), (attention.value, keys, width)]
    sizes += [(attention.output, width, queries), (mlp.down, width, shape.mlp_width)]
    sizes += [(matrix, shape.mlp_width, width) for matrix in (mlp.gate, mlp.up) if matrix is not None]
    return (
        all((matrix.outputs, matrix.inputs) == (outputs, inputs) for matrix, outputs, inputs in sizes)
        and all(each.shape == (width,) for each in _tensors([attention.norm, attention.after, mlp.norm, mlp.after]))
        and all(each.shape == (shape.head_dim,) for each in _tensors([attention.query_norm, attention.key_norm]))
    )


def _routing_fits(width: int, routing: Routing) -> bool:
    pairs = [(pair, outputs) for pair, outputs in ((routing.predictor, 1), (routing.bypass, width)) if pair]
    return (routing.router.outputs, routing.router.inputs) == (1, width) and all(
        first.inputs == width >= first.outputs == second.inputs and second.outputs == outputs
        for (first, second), outputs in pairs
    )


def _lower(decoder: Decoder) -> Plan:
    shape, layers = decoder.costs.shape, decoder.layer_adapters()
    if shape.sparse_layers:
        raise UnsupportedError("mixtures of experts run on the PyTorch reference")
    attention, mlp = list(map(_attention, layers)), list(map(_mlp, layers))
    routing, prompt_routing = (
        {unit: _routing(routes[unit.name]) for unit in decoder.costs.units if routes}
        for routes in (decoder.routes, decoder.prompt_routes)
    )
    routings = [*routing.values(), *prompt_routing.values()]
    final_norm = _norm(layers[0], getattr(decoder.backbone, decoder.family.final_norm))
    dtype, device = final_norm.weight.dtype, final_norm.weight.device
    tensors = _tensors([attention, mlp, routings, final_norm])
    if any(type(tensor) is not Tensor or tensor.device != device or tensor.is_meta for tensor in tensors):
        raise UnsupportedError("the weights are offloaded, sharded or on several devices")
    if any(tensor.ndim == 1 and (tensor.dtype not in FLOATS or not tensor.is_contiguous()) for tensor in tensors):
        raise UnsupportedError("a norm or a bias is not a dense float32, bfloat16 or float16 vector")
    fits = [*map(partial(_fits, shape), attention, mlp), *map(partial(_routing_fits, shape.width), routings)]
    if not all(fits) or final_norm.weight.shape != (shape.width,):
        raise UnsupportedError(_RESIZED)
    norm, epsilon = decoder.family.norm, layers[0].epsilon
    return Plan(shape, attention, mlp, routing, prompt_routing, final_norm, norm, epsilon, dtype, device)


# By backbone, so that views of a model share its plan.
_plans: WeakKeyDictionary[nn.Module, tuple[Watch, Plan | str]] = WeakKeyDictionary()
_planning = threading.Lock()


def forget(decoder: Decoder) -> None:
    _plans.pop(decoder.backbone, None)


def interception(device: torch.device) -> str | None:
    """What is at work in this thread that only PyTorch's own operators would honour."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "it cannot be traced or compiled"
    if torch.is_grad_enabled():
        return "it gives no gradients (call it under torch.no_grad())"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if is_in_torch_dispatch_mode():
        return "a FLOP counter or another dispatch mode is on"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a global module hook is registered"
    return None


def plan_for(decoder: Decoder, forward: ForwardPass, device_type: str) -> Plan | str:
    """The decoder's plan as it is now, or why no engine for this kind of device can take the pass."""
    device = forward.batch.order.device
    if device.type != device_type:
        return f"the input is on {device}"
    if reason := interception(device):
        return reason
    if forward.masked and (forward.settings or forward.prompt):
        return "threshold training computes the skipped units too (call model.eval())"
    if forward.wants_states or forward.wants_router_logits:
        return "it keeps no hidden states or router logits"
    family, backbone = decoder.family, decoder.backbone
    roots = [getattr(backbone, family.layers), getattr(backbone, family.final_norm)]
    roots += decoder.routes, decoder.prompt_routes
    closely = not forward.batch.generated  # `generate` goes on with the weights that its prompt ran on
    with _planning:
        watch, plan = _plans.get(backbone, (None, ""))
        if watch is None or watch.changed(roots, closely):
            watch, plan = Watch(roots, roots[0], (vars(backbone.config), family.epsilon)), ""
            _plans[backbone] = watch, plan
        if reason := watch.interception(closely):
            return reason
        if not plan:
            try:
                with torch.inference_mode(False):
                    plan = _lower(decoder)
            except UnsupportedError as error:
                plan = str(error)
            _plans[backbone] = watch, plan
    return f"the weights are on {plan.device}" if isinstance(plan, Plan) and plan.device != device else plan


def checked_plan(decoder: Decoder) -> Plan:
    """The plan that `plan_for` has just given, without looking at the modules again."""
    plan = _plans[decoder.backbone][1]
    assert isinstance(plan, Plan)
    return plan
