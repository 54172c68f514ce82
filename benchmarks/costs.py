"""What conversions take, beside what they say that they will, and the computed needs of larger models.

The conversions run as commands, and leave their checkpoints in --out, where quality.py finds them. It needs Linux.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from results import Results, markdown
from transformers import AutoModelForCausalLM, LlamaConfig

from hf_mod import MoDConfig
from hf_mod.calibration.mixing import MIX
from hf_mod.calibration.resource_check import held_in, size
from hf_mod.calibration.resource_estimate import Sizes, conversion
from hf_mod.calibration.sampling import default_tokens
from hf_mod.checkpoint.recipe import read_steps
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.finetune.choices import gather
from hf_mod.finetune.resource_estimate import training
from hf_mod.finetune.settings import resolve

CASES = {
    "prompts": "HuggingFaceTB/SmolLM2-135M --prompt-budget 0.625",
    "medium": "HuggingFaceTB/SmolLM2-360M-Instruct --prompt-budget 0.625 --tokens 16384",
}
# Llama 3's shapes: width, MLP width, layers, heads, and whether the head is tied
SHAPES = {"1B": (2048, 8192, 16, 32, True), "8B": (4096, 14336, 32, 32, False), "70B": (8192, 28672, 80, 64, False)}
UNITS = {"MB": 1e6, "GB": 1e9}
EXPECT = r"Expect about ([\d.]+) (.B) of memory and ([\d.]+) (.B) of disk"


def _command(source: str, out: Path, options: list[str]) -> list[str]:
    return [sys.executable, "-m", "hf_mod", "convert", source, str(out), *options]


def expected(source: str, options: list[str], out: Path) -> list[float]:
    """Memory and disk, as the command prints them."""
    command = _command(source, out.with_name("dry-run"), [*options, "--dry-run"])
    said = subprocess.run(command, capture_output=True, text=True).stderr
    found = re.search(EXPECT, said) or sys.exit(said)
    return [float(found[at]) * UNITS[found[at + 1]] for at in (1, 3)]


def measured(source: str, options: list[str], out: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=out.parent) as name:
        folder, disk, started = Path(name), 0, time.monotonic()
        child = subprocess.Popen(_command(source, folder / "out", options), stdout=sys.__stderr__)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with contextlib.suppress(FileNotFoundError):
                disk = max(disk, held_in(folder))
            time.sleep(0.25)
        child.returncode, seconds = ended[1], time.monotonic() - started
        if child.returncode:
            sys.exit("error: the conversion failed.")
        disk = max(disk, held_in(folder))
        (folder / "out").rename(out)
    settings = read_steps(out)[-1].settings
    return {
        "taken": [ended[2].ru_maxrss * 1024, disk, seconds],
        "dense_pass": settings["tokens"] / settings["length"] * _dense_seconds(source, settings["length"]),
    }


@torch.no_grad()
def _dense_seconds(source: str, length: int) -> float:
    """Of stock Transformers in float32, on one window."""
    model, times = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    for ids in torch.randint(model.config.vocab_size, (7, 1, length)):
        started = time.perf_counter()
        model(ids, use_cache=False)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measured_table(runs: dict[str, dict[str, Any]]) -> str:
    def cells(run: dict[str, Any]) -> list[str]:
        *amounts, seconds = run["taken"]
        pairs = zip(amounts, run["expected"], strict=True)
        return [*(f"{size(taken)} ({said / taken - 1:+.0%})" for taken, said in pairs), f"{seconds:.0f} s"]

    rows = ([name, *cells(run), f"{run['taken'][2] / run['dense_pass']:.1f}"] for name, run in runs.items())
    return markdown(["Conversion (the estimate's error)", "Memory", "Disk", "Time", "In dense passes"], rows)


def computed_table() -> str:
    rows = []
    for name, (width, inner, layers, heads, tied) in SHAPES.items():
        shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128_256}
        shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "tie_word_embeddings": tied}
        config = MoDConfig(
            text_config=LlamaConfig(**shape, dtype="bfloat16"), budget=1.0, budgets=[1.0], prompt_budget=0.625
        )
        sizes = Sizes(config, torch.device("cpu"), torch.bfloat16)
        settings = resolve(gather(None, {"length": 512, "prompt_budget": 0.625, "gradient_checkpointing": True}))
        jobs = conversion(sizes, default_tokens(config), 512, MIX), training(sizes, settings, [], False, 1)
        rows.append([name, size(sizes.stored), *(size(each) for job in jobs for each in (job.memory, job.disk))])
    return markdown(["Model", "Weights", "`convert`, memory", "Disk", "`finetune`, memory", "Disk"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="wiki.valid.raw")
    parser.add_argument("--model", help="in place of each case's own")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{min(unknown)} is not a case")
    reuse_freed_memory()
    results, runs = Results(options.out), {}
    for name in options.cases or CASES:
        (source, *more), out = CASES[name].split(), options.out / name
        if out.exists() and not results.get(f"cost.{name}"):
            sys.exit(f"error: {out} was converted without being measured. Choose another --out.")
        job = options.model or source, [*more, "--data", str(options.data), "--device", "cpu"], out
        estimate = expected(*job)
        runs[CASES[name]] = results.kept(f"cost.{name}", partial(measured, *job)) | {"expected": estimate}
    print(measured_table(runs), computed_table(), sep="\n\n")


if __name__ == "__main__":
    main()
