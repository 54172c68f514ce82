"""Time a routed Llama beside llama.cpp, which runs its dense backbone: F32 against float32, and Q8_0 against int8.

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

from hf_mod.bench import load_passages, side, stock_twin
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.quantize import quantized
from hf_mod.realised import realised_budgets
from hf_mod.timing import PHASES, reports_of, spread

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
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach().numpy())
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
    parser.add_argument("--budget", type=float, help="by default, the model's")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        sys.exit("error: llama-bench and llama-quantize are not on the PATH.")
    config = routed_config(options.model, options.budget)
    if config.text_config.model_type != "llama":
        sys.exit("error: this script writes GGUF files for the Llama architecture only.")
    model = load_model(options.model, "cpu", "float32")
    model.set_budget(options.budget or config.budget)
    tokenizer = load_tokenizer(options.model)
    text = load_passages(options.data, None, tokenizer, config, PROMPT + NEW + 1, options.runs + 1)
    warm_up, *passages = text.split(1)
    pairs = {"F32": model, "Q8_0": quantized(model)}
    samples: dict[str, list[tuple[dict[str, float], dict[str, Any]]]] = {kind: [] for kind in pairs}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_gguf(stock_twin(model), folder / "F32")
        subprocess.run(["llama-quantize", folder / "F32", folder / "Q8_0", "Q8_0"], capture_output=True, check=True)
        for ours in pairs.values():
            side(ours, PROMPT)(warm_up[:, : PROMPT + 4])
        for passage in passages:
            for kind, ours in pairs.items():
                samples[kind].append((time_llama_cpp(folder / kind), side(ours, PROMPT)(passage)))

    def figure(values: list[float]) -> str:
        return "{median:.2f} ({min:.2f}-{max:.2f})".format(**spread(values))

    print("| | llama.cpp, ms | routed, ms | speed-up | realised budget |\n|---|---|---|---|---|")
    for kind, runs in samples.items():
        for phase in PHASES:
            cost = realised_budgets(reports_of([ours for _, ours in runs], phase))
            theirs, routed = ([run[index][phase] for run in runs] for index in (0, 1))
            cells = map(figure, (theirs, routed, [a / b for a, b in zip(theirs, routed, strict=True)]))
            print(f"| {kind}, {phase} | {' | '.join(cells)} | {cost['realised_budget']:.3f} |")


if __name__ == "__main__":
    main()
