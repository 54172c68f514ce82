"""Tiny random models of every family, and a tokenizer for them. Nothing is downloaded."""

import copy
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_mod import MoDConfig, MoDForCausalLM

BOS, EOS, PAD = 256, 257, 258  # after the 256 bytes
VOCABULARY, WIDTH, DEPTH, WINDOW = 259, 32, 4, 5
SHORT_CONTEXT = 16  # past this, "phi3-longrope" changes its angles
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

_ALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}
_ROTARY = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}
_GEMMA = {**_MIXED_WINDOWS, "head_dim": 12, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}

# Each name is a model type, or a model type and a variant after a hyphen.
BACKBONES = {
    "llama": {"tie_word_embeddings": True},
    "llama-biased": {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "llama-3": {
        "num_key_value_heads": 1,
        "head_dim": 12,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "gpt2": {},
    "gpt2-upcast": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "n_inner": 40},
    "mistral": {"sliding_window": WINDOW},
    "ministral": {**_MIXED_WINDOWS, "head_dim": 8},
    "qwen2": {**_MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3": {**_MIXED_WINDOWS, "use_sliding_window": True, "head_dim": 12},
    "smollm3": {**_MIXED_WINDOWS, "use_sliding_window": True, "no_rope_layers": [1, 0, 0, 1]},
    "phi3": {
        "sliding_window": WINDOW,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    },
    "phi3-longrope": {
        "original_max_position_embeddings": SHORT_CONTEXT,
        "rope_parameters": {
            "rope_type": "longrope",
            "factor": 64.0,
            "rope_theta": 100.0,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [2.0, 4.0, 8.0, 16.0],
            "original_max_position_embeddings": SHORT_CONTEXT,
        },
    },
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40, "sliding_window": WINDOW},
    "qwen3_moe": {
        **{"num_experts": 6, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "mlp_only_layers": [1]},
        **{"norm_topk_prob": True, "head_dim": 12, "use_sliding_window": True, "sliding_window": WINDOW},
    },
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40, "clip_qkv": 1.5},
}
MIXTURES = ["mixtral", "qwen3_moe", "olmoe"]


@contextmanager
def _seeded(seed):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        yield


def backbone_config(name="llama", **changes):
    """The stock config of an entry of `BACKBONES`. Dropout is off."""
    model_type = name.partition("-")[0]
    family = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0} if model_type == "gpt2" else _ROTARY
    return AutoConfig.for_model(model_type, **copy.deepcopy({**_ALL, **family, **BACKBONES[name], **changes}))


def dense(name="llama", *, attention=None, dtype=torch.float32, seed=0, **changes):
    """A stock model in `eval()`. Its norms and biases are random too, and every unit changes the stream clearly."""
    with _seeded(seed):
        experts = {"experts_implementation": "eager"} if dtype == torch.float64 and name in MIXTURES else {}
        config = backbone_config(name, **changes)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, **experts)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=WIDTH**-0.5)
    return model.to(dtype).eval()


def wrap(source, *, seed=0, **routing):
    """A routed copy of a dense model, in `eval()`, with random routers and bypasses. `routing` goes to `MoDConfig`."""
    with _seeded(seed):
        config = MoDConfig(text_config=source.config, **routing)
        kernels = {f"{k}_implementation": getattr(source.config, f"_{k}_implementation") for k in ("attn", "experts")}
        model = MoDForCausalLM._from_config(config, **kernels)
        for name, parameter in model.model.named_parameters():
            if ".bypass." in name:
                parameter.normal_(std=0.1)
    model.to(source.dtype)
    model.model.backbone.load_state_dict(source.base_model.state_dict())
    model.lm_head.load_state_dict(source.lm_head.state_dict())
    return model.eval()


def routed(name="llama", preset="retrofit", *, attention=None, dtype=torch.float32, seed=0, **routing):
    """`dense(name)` behind routers that skip a good share of the tokens: budget 0.75, or capacity 0.5 with top-k.

    "paper+no-ops" is that preset with no-op experts.
    """
    if preset.endswith("+no-ops"):
        preset, routing = preset.removesuffix("+no-ops"), {"units": "experts", **routing}
    elif routing.get("selection", "topk" if preset == "paper" else "threshold") == "topk":
        routing.setdefault("capacity", 0.5)
    return wrap(dense(name, attention=attention, dtype=dtype, seed=seed), seed=seed, preset=preset, **routing)


def prompts_alone(**routing):
    """A Llama with routers for prompts, at prompt budget 0.6 with a tail of 16, and none for other tokens."""
    return routed(**{"prompt_budget": 0.6, "prompt_tail": 16, "budget": 1.0, "budgets": [1.0]} | routing)


def skimming(name="llama", gate=1, engine="auto"):
    """With question routing for prompts of 160 tokens or more."""
    model = routed(name, prompt_budget="auto", shortest_skim=160, end_of_turn=EOS, budget=1.0, budgets=[1.0])
    model.set_engine(engine)
    return with_gate(model, gate)


def with_gate(model, gate):
    """The model, whose gate now passes every prompt, or for -1 none."""
    model.model.question_router.gate.probe.bias.data.fill_(100 * gate)
    model.model.question_router.router.probe.bias.data.fill_(2)
    model.model.question_router.gate.rules.bias.data.fill_(-100)
    model.model.question_router.gate.radius.data.fill_(100)
    return model


def token_ids(rows, length, seed=0):
    """[rows, length] of random bytes."""
    return torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(seed))


def tokenizer():
    """One token for each byte, and a chat template. It adds no special token by itself."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "<pad>"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def save(folder, model):
    """Write a model, or only a config, and the tokenizer, and return the folder."""
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_dense(folder, name="llama", **options):
    return save(folder, dense(name, **options))
