"""Time the CPU engine at budget 1.0 beside llama.cpp, with 16-bit and with 8-bit weights on both sides.

It needs `pip install gguf`, and llama-bench and llama-quantize on the PATH (conda-forge's llama.cpp has both).
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from results import markdown

from hf_mod.bench import load_passages, side
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.checkpoint.views import stock_twin
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.evaluation.timing import PHASES, spread
from hf_mod.quantize import quantized

PROMPT, NEW = 512, 128


def write_gguf(dense: Any, file: Path) -> None:
    """The weights without a vocabulary, which llama-bench does not use: it feeds token ids."""
    config, writer = dense.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in dense.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(file: Path) -> dict[str, float]:
    """Milliseconds for the prompt, and for each step after a prompt. llama-bench warms itself up.

    It runs with and without its flash attention, and the better time counts.
    """

    def total(*sizes: object) -> float:
        words = ["llama-bench", "-m", file, "-t", torch.get_num_threads(), "-ngl", 0, "-r", 1, "-fa", "0,1", *sizes]
        result = subprocess.run([*map(str, words), "-o", "json"], capture_output=True, check=True)
        return min(run["avg_ns"] for run in json.loads(result.stdout)) / 1e6

    return {"prefill": total("-p", PROMPT, "-n", 0), "decode": total("-p", 0, "-n", NEW, "-d", PROMPT) / NEW}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted Llama")
    parser.add_argument("--data", help="text to run; by default, Python's documentation")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    reuse_freed_memory()
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        sys.exit("error: llama-bench and llama-quantize are not on the PATH.")
    config = routed_config(options.model, None)
    if config.text_config.model_type != "llama":
        sys.exit("error: this script writes GGUF files for the Llama architecture only.")
    model = load_model(options.model, "cpu", "bfloat16")
    tokenizer = load_tokenizer(options.model)
    text = load_passages(options.data, None, tokenizer, config, PROMPT + NEW + 1, options.runs + 1)
    warm_up, *passages = text.split(1)
    sides = {"BF16": side(model, PROMPT, dense=True), "Q8_0": side(quantized(model), PROMPT, dense=True)}
    sides["F16"] = sides["BF16"]  # which of the two llama.cpp runs faster depends on the processor
    samples: dict[str, list[tuple[dict[str, float], dict[str, Any]]]] = {kind: [] for kind in sorted(sides)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(stock_twin(model), folder / "F32")
        for kind, ours in sides.items():
            subprocess.run(["llama-quantize", folder / "F32", folder / kind, kind], capture_output=True, check=True)
            ours(warm_up[:, : PROMPT + 4])
        for passage in passages:
            for kind, ours in sides.items():
                samples[kind].append((time_llama_cpp(folder / kind), ours(passage)))

    def figure(values: list[float]) -> str:
        return "{median:.2f} ({min:.2f}-{max:.2f})".format(**spread(values))

    rows = []
    for kind, runs in samples.items():
        for phase in PHASES:
            theirs, own = ([run[index][phase] for run in runs] for index in (0, 1))
            ratios = [a / b for a, b in zip(theirs, own, strict=True)]
            rows.append([f"{kind}, {phase}", *map(figure, (theirs, own, ratios))])
    print(markdown(["", "llama.cpp, ms", "Budget 1.0, ms", "Speed-up"], rows))


if __name__ == "__main__":
    main()
