"""The supported architectures: where each keeps the modules that a routed layer calls."""

from dataclasses import dataclass, replace
from typing import Literal

from transformers import PreTrainedConfig

from .errors import MoDError


@dataclass(frozen=True)
class Family:
    """Attribute names of one architecture. The defaults are Llama's."""

    # On the backbone.
    layers: str = "layers"
    final_norm: str = "norm"
    learned_positions: str | None = None  # None: rotary
    embedding_dropout: str | None = None
    rotary_per_layer_type: bool = False
    # On a layer. `after_*` are applied to an update before it joins the residual stream.
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    # On its attention.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name: fused, in this order
    output: str = "o_proj"
    qk_norm: Literal["head", "all"] | None = None  # over each head, or over all heads together
    clip_qkv: bool = False  # whether `clip_qkv` in its config means anything
    attention_softcap: bool = False  # Gemma 3 has the setting too, but never applies it
    # On its MLP.
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")  # one name and `gated`: fused, in this order
    mlp_out: str = "down_proj"
    activation: str = "act_fn"
    mlp_dropout: str | None = None
    gated: bool = True
    expert_width: str | None = None  # for a mixture of experts: the config's name for one expert's inner width
    # How it normalises, and the config's name for the epsilon.
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    epsilon: str = "rms_norm_eps"
    # Which layers its class gives the config's `sliding_window`: all, those that `layer_types` names, or none.
    windows: Literal["all", "by_layer_type"] | None = None


_GEMMA = Family(
    mlp_norm="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
    norm="rms_plus_one",
    windows="by_layer_type",
)

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "gpt2": Family(
        layers="h",
        final_norm="ln_f",
        learned_positions="wpe",
        embedding_dropout="drop",
        attention="attn",
        attention_norm="ln_1",
        mlp_norm="ln_2",
        after_attention="attn.resid_dropout",
        qkv=("c_attn",),
        output="c_proj",
        mlp_in=("c_fc",),
        mlp_out="c_proj",
        activation="act",
        mlp_dropout="dropout",
        gated=False,
        norm="layer",
        epsilon="layer_norm_epsilon",
    ),
    "mistral": Family(windows="all"),
    "ministral": Family(windows="by_layer_type"),  # Transformers loads a Mistral with `layer_types` as this
    "qwen2": Family(windows="by_layer_type"),
    "qwen3": Family(qk_norm="head", windows="by_layer_type"),
    "smollm3": Family(windows="by_layer_type"),
    "phi3": Family(
        after_attention="resid_attn_dropout",
        after_mlp="resid_mlp_dropout",
        qkv=("qkv_proj",),
        mlp_in=("gate_up_proj",),
        activation="activation_fn",
        windows="all",
    ),
    "gemma2": replace(_GEMMA, attention_softcap=True),
    "gemma3_text": replace(_GEMMA, qk_norm="head", rotary_per_layer_type=True),
    "mixtral": Family(expert_width="intermediate_size", windows="all"),
    "qwen3_moe": Family(expert_width="moe_intermediate_size", qk_norm="head", windows="all"),
    "olmoe": Family(expert_width="intermediate_size", qk_norm="all", clip_qkv=True),
}


def family_named(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise MoDError(f'The architecture "{model_type}" is not supported. These are: {", ".join(FAMILIES)}.')
    return FAMILIES[model_type]


def check_backbone(config: PreTrainedConfig) -> None:
    """Refuse a backbone that is not a plain causal decoder of a known family."""
    family_named(config.model_type)
    for option in ("add_cross_attention", "use_bidirectional_attention"):
        if getattr(config, option, False):
            raise MoDError(f"The model sets {option}. Only causal, decoder-only models can be routed.")
    if not getattr(config, "is_causal", True):  # every family then attends in both directions
        raise MoDError(
            f"The model sets is_causal to {config.is_causal}, so it attends to later tokens. Only causal models can "
            "be routed. If it is meant to be causal, remove is_causal from its config."
        )


def drop_unread_settings(config: PreTrainedConfig) -> None:
    """Remove the settings of attention that the family's class ignores. Transformers' caches, its masks for `generate`
    and its choice of a class would still obey them."""
    windows = family_named(config.model_type).windows
    read = {None: (), "all": ("sliding_window",), "by_layer_type": ("sliding_window", "layer_types")}[windows]
    for name in {"sliding_window", "layer_types", "attention_chunk_size"}.difference(read):
        vars(config).pop(name, None)


@dataclass(frozen=True)
class Shape:
    """A backbone's sizes, under one set of names."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, itself included
    experts: int
    experts_per_token: int
    expert_width: int
    sparse_layers: tuple[int, ...]  # those whose MLP is a mixture of experts

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Shape":
        width, heads, family = config.hidden_size, config.num_attention_heads, family_named(config.model_type)
        window = config.sliding_window if family.windows else None
        experts = config.num_experts if family.expert_width else 0
        every, plain = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", None) or ()
        sparse = range(every - 1, config.num_hidden_layers, every) if experts else ()
        depth = config.num_hidden_layers
        kinds = config.layer_types[:depth] if family.windows == "by_layer_type" else ["sliding_attention"] * depth
        return cls(
            width=width,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or width // heads,
            mlp_width=getattr(config, "intermediate_size", None) or config.n_inner or 4 * width,
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            experts=experts,
            experts_per_token=config.num_experts_per_tok if experts else 0,
            expert_width=getattr(config, family.expert_width) if family.expert_width else 0,
            sparse_layers=tuple(layer for layer in sparse if layer not in plain),
        )
