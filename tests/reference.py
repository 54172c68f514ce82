"""Mixture-of-Depths the slow and obvious way: one sequence, the stock modules, every token computed and then masked.

It takes the weights and the thresholds from a routed model, and none of the code that runs them.
"""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from hf_mod.model.selection import random_scores


@dataclass
class Result:
    logits: torch.Tensor = None  # [length, vocabulary]
    decisions: dict = field(default_factory=dict)  # by unit name, [length]
    scores: dict = field(default_factory=dict)
    flops: torch.Tensor = 0  # [length], counted from the masks and the weights' shapes
    dense_flops: torch.Tensor = 0


def _affine(module, x):
    return x @ module.weight.T + module.bias


def _flops(*modules):
    return sum(2 * p.numel() for module in modules if module is not None for p in module.parameters() if p.ndim == 2)


class _Layer:
    """The two updates of a stock decoder layer, without their residuals."""

    def __init__(self, backbone, index, x):
        config, positions = backbone.config, torch.arange(len(x))
        self.family = config.model_type
        self.stock = backbone.h[index] if self.family == "gpt2" else backbone.layers[index]
        self.attn = self.stock.attn if self.family == "gpt2" else self.stock.self_attn
        self.epsilon = config.layer_norm_epsilon if self.family == "gpt2" else config.rms_norm_eps
        self.query_width = config.num_attention_heads * self.attn.head_dim
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self.kv_flops = 2 * 2 * config.hidden_size * kv_heads * self.attn.head_dim

        window = getattr(config if self.family in ("mistral", "phi3", "mixtral") else self.attn, "sliding_window", None)
        distance = positions[:, None] - positions
        self.visible = (distance >= 0) & (distance < (window or math.inf))
        if self.family != "gpt2":
            kind = [config.layer_types[index]] if self.family == "gemma3_text" else []
            self.angles = backbone.rotary_emb(x[None], positions[None], *kind)

    def normalise(self, x):
        x = x - x.mean(-1, keepdim=True) if self.family == "gpt2" else x
        return x / (x.square().mean(-1, keepdim=True) + self.epsilon).sqrt()

    def attention(self, x, visible):
        mask = x.new_zeros(1, 1, *visible.shape).masked_fill(~visible, -math.inf)
        if self.family == "gpt2":
            return self.attn(self.stock.ln_1(x[None]), attention_mask=mask)[0][0]
        h = self.stock.input_layernorm(x[None])
        update = self.attn(h, position_embeddings=self.angles, attention_mask=mask)[0][0]
        return self.stock.post_attention_layernorm(update) if self.family.startswith("gemma") else update

    def mlp(self, x):
        stock = self.stock
        if self.family.startswith("gemma"):
            return stock.post_feedforward_layernorm(stock.mlp(stock.pre_feedforward_layernorm(x)))
        return stock.mlp(stock.ln_2(x[None]) if self.family == "gpt2" else stock.post_attention_layernorm(x[None]))[0]

    def with_no_ops(self, x, no_op_logits, gate):
        """One top-k over real and no-op experts together. Returns the update, and how many real ones each token ran."""
        block, h = self.stock.mlp, self.stock.post_attention_layernorm(x)
        logits, picks = h @ block.gate.weight.T, block.gate.top_k
        no_op_logits = torch.cat([torch.full_like(no_op_logits[:1], -math.inf), no_op_logits[1:]])
        joint = torch.cat([logits, no_op_logits], 1)
        real = (joint >= joint.topk(picks).values[:, -1:])[:, : logits.shape[1]]
        weights = (joint if gate == "softmax" else logits).softmax(1)
        if getattr(block.gate, "norm_topk_prob", True):
            weights = weights / weights.topk(picks).values.sum(1, keepdim=True)
        first, second = torch.einsum("ti,eoi->teo", h, block.experts.gate_up_proj).chunk(2, -1)
        outputs = torch.einsum("tei,eoi->teo", F.silu(first) * second, block.experts.down_proj)
        return (outputs * (real * weights[:, : logits.shape[1]])[..., None]).sum(1), real.sum(1)

    def expert_flops(self, count):
        return count * sum(2 * stack[0].numel() for stack in self.stock.mlp.parameters() if stack.ndim == 3)

    def update(self, kind, x, visible):
        if kind == "block":
            update = self.attention(x, visible)
            return update + self.mlp(x + update)
        return self.attention(x, visible) if kind == "attention" else self.mlp(x)

    def flops(self, kind, runs, stored, visible):
        picks = self.stock.mlp.gate.top_k if hasattr(self.stock.mlp, "experts") else 0
        total = runs * (0 if kind == "attention" else _flops(self.stock.mlp) + self.expert_flops(picks))
        if kind != "mlp":
            scores_and_values = 2 * 2 * self.query_width * visible.sum(1)
            total = total + stored * self.kv_flops + runs * (_flops(self.attn) - self.kv_flops + scores_and_values)
        return total


def _select(route, z, setting, topk, ids):
    score = ranking = _affine(route.router, z)[:, 0]
    if route.random_seed is not None:  # the draws themselves have their own test
        ranking = random_scores(
            route.random_seed, SimpleNamespace(flatten=lambda x: x, ids=ids, positions=torch.arange(len(ids)))
        )
    if topk:
        count = max(1, math.floor(setting.capacity * len(z) + 0.5))
        best = sorted(range(1, len(z)), key=lambda token: -ranking[token].item())[: count - 1]
        keep = torch.tensor([token in best for token in range(len(z))])
    elif route.predictor is None:
        keep = ranking > setting.threshold
    else:
        keep = _affine(route.predictor.output, F.silu(_affine(route.predictor.hidden, z)))[:, 0] > setting.threshold
    keep[0] = True
    return score, keep


def forward(model, ids, topk=False):
    """What a routed `model` should make of one sequence, `ids` of [length], at its current budget."""
    config, backbone, result = model.config, model.model.backbone, Result()
    settings = {}
    if config.budget != 1:
        settings = dict(zip(model.model.routes, model.model.budget_table(config, config.budget), strict=True))
    gpt2, everyone = backbone.config.model_type == "gpt2", torch.ones(len(ids), dtype=torch.bool)
    x = backbone.wte(ids) + backbone.wpe.weight[: len(ids)] if gpt2 else backbone.embed_tokens(ids)

    for index in range(backbone.config.num_hidden_layers):
        layer = _Layer(backbone, index, x)
        result.dense_flops += layer.flops("block", everyone, everyone, layer.visible)
        for kind in ["block"] if config.units == ["block"] else ["attention", "mlp"]:
            name = f"experts_{index}" if kind == "mlp" and config.units == ["experts"] else f"{kind}_{index}"
            if settings.get(name) is None:
                x = x + layer.update(kind, x, layer.visible)
                result.decisions[name] = everyone
                result.flops += layer.flops(kind, everyone, everyone, layer.visible)
                continue
            route, z = model.model.routes[name], layer.normalise(x)
            if name.startswith("experts"):
                update, real = layer.with_no_ops(x, _affine(route.router, z) + settings[name].threshold, config.gate)
                x, result.decisions[name] = x + update, real > 0
                result.flops += _flops(route.router, layer.stock.mlp) + layer.expert_flops(real)
                continue
            score, keep = _select(route, z, settings[name], topk, ids)
            stored = everyone if config.keep_kv else keep
            visible = layer.visible & (stored | torch.eye(len(ids), dtype=torch.bool))  # no row of the mask is empty
            update = layer.update(kind, x, visible)
            if config.gate != "none":
                gate = score if config.gate == "raw" else score.sigmoid()
                update = torch.cat([update[:1], update[1:] * gate[1:, None]])
            stand_in = 0.0 if route.bypass is None else _affine(route.bypass.up, _affine(route.bypass.down, z))
            x = x + torch.where(keep[:, None], update, stand_in)
            result.scores[name], result.decisions[name] = score, keep
            result.flops += layer.flops(kind, keep, stored, visible)
            result.flops += _flops(route.router, route.predictor) + ~keep * _flops(route.bypass)

    result.logits = model.lm_head(backbone.ln_f(x) if gpt2 else backbone.norm(x))
    if cap := getattr(backbone.config, "final_logit_softcapping", None):
        result.logits = cap * torch.tanh(result.logits / cap)
    return result
