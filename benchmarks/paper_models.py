"""The models of the study of the paper's claims, and their text."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, MixtralConfig, PreTrainedConfig, PreTrainedTokenizerFast

from hf_mod import MoDConfig
from hf_mod.model.flops import Costs

EXPERTS, PICKS = 8, 2
HELD_OUT = 20  # one file in this many is for tuning, and another for the results


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    head_dim: int
    length: int
    batch_size: int
    flops: float  # for each training run
    scored_windows: int = 1024


SIZES = {
    "tiny": Size(width=16, depth=4, head_dim=8, length=32, batch_size=2, flops=5e7, scored_windows=4),  # a test
    "cpu": Size(width=64, depth=8, head_dim=32, length=256, batch_size=4, flops=1e13),
    "gpu": Size(width=512, depth=16, head_dim=64, length=512, batch_size=64, flops=2e17),
}


@dataclass(frozen=True)
class Variant:
    label: str
    backbone: str = "dense"  # or "shallow", or "experts"
    options: dict[str, Any] = field(default_factory=lambda: {"budget": 1.0})


def variants(size: Size) -> dict[str, Variant]:
    def mod(label: str, capacity: float, backbone: str = "dense", **routing: Any) -> Variant:
        return Variant(label, backbone, {"capacity": capacity, "routing": routing})

    return {
        "dense": Variant("Dense"),
        "mod-0.125": mod("MoD 0.125", 0.125),
        "shallow": Variant("Shallower dense", "shallow"),
        "random": mod("Random routing 0.125", 0.125, random_routing=True),
        "mod-0.5": mod("MoD 0.5", 0.5),
        "mod-0.5-every": mod("MoD 0.5, every block", 0.5, routed_layers=list(range(size.depth))),
        "predictor": mod("MoD 0.125, predictor", 0.125, causal="predictor"),
        "moe": Variant("MoE", "experts"),
        "staged": mod("Staged MoDE 0.125", 0.125, "experts"),
        "integrated": Variant("Integrated MoDE", "experts", {"budget": 0.75, "routing": {"units": "experts"}}),
    }


def backbone(kind: str, size: Size) -> PreTrainedConfig:
    """The mixture has as many active weights as the dense model. The shallow one costs what MoD 0.125 does."""
    heads, inner = size.width // size.head_dim, 3 * size.width
    shared: dict[str, Any] = {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256, "hidden_size": size.width}
    shared |= {"num_attention_heads": heads, "num_key_value_heads": heads, "num_hidden_layers": size.depth}
    shared |= {"max_position_embeddings": size.length, "initializer_range": 0.5 * size.width**-0.5}
    shared |= {"rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0}}
    if kind == "experts":
        experts = {"num_local_experts": EXPERTS, "num_experts_per_tok": PICKS, "router_aux_loss_coef": 0.01}
        return MixtralConfig(**shared, **experts, intermediate_size=inner // PICKS)
    if kind == "shallow":
        routed = MoDConfig(text_config=backbone("dense", size), preset="paper")
        layers = size.depth * routed.target_budget(None)
        spare = (layers / int(layers) - 1) * Costs(routed).dense / size.depth  # FLOPs for each layer's MLP
        shared["num_hidden_layers"], inner = int(layers), inner + 8 * round(spare / (6 * size.width) / 8)
    return LlamaConfig(**shared, intermediate_size=inner)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def split_files(folder: Path) -> dict[str, list[Path]]:
    """Whole files go to one part, so that no held-out passage has neighbours in training."""
    files = sorted(folder.rglob("*.txt"))
    if len(files) < HELD_OUT:
        sys.exit(
            f"error: {folder} has {len(files)} .txt files, and the study needs {HELD_OUT} or more. "
            "Install Debian's python3-doc, or name another folder with --text."
        )
    parts = {"tune": files[::HELD_OUT], "test": files[5::HELD_OUT]}
    return parts | {"train": sorted(set(files).difference(*parts.values()))}
