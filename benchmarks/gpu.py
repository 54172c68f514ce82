"""The CUDA tests, then tables of speed on a GPU: `python benchmarks/gpu.py`. It downloads nothing, and needs 32 GB."""

import argparse
import importlib.metadata
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_model import BUDGET, LLAMA_3_8B, PROMPT_BUDGET, build
from transformers import CompileConfig

from hf_mod.model.trace import Trace
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import SamplingParams

PROMPTS, LOOK_UP = (128, 512, 1024, 4096), 8000
BATCHES, CONTEXT, NEW_TOKENS = (1, 2, 8, 32), 512, 64
COMPILED_BATCHES = 1, 8, 32  # each takes a minute to compile
READS = 8  # of a buffer with that share of a step's bytes, which is still far more than a GPU's caches hold
STATIC = {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}

Side = Callable[..., float]  # from token ids to milliseconds


def now(device: torch.device) -> float:
    """In milliseconds, once the device has done all that is queued."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1e3 * time.perf_counter()


def prefill(model: Any, ids: torch.Tensor, **options: Any) -> float:
    start = now(ids.device)
    model(ids, logits_to_keep=1, use_cache=True, **options)
    return now(ids.device) - start


def first_token(model: Any, ids: torch.Tensor, **options: Any) -> float:
    start = now(ids.device)
    model.generate(ids, max_new_tokens=1, do_sample=False, **options)
    return now(ids.device) - start


def decode(model: Any, ids: torch.Tensor, **options: Any) -> float:
    """A step of `generate`, from the first token's logits to the last's. The host may run ahead between the two."""
    moments = []

    def note(text: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if text.shape[1] - ids.shape[1] in (0, NEW_TOKENS):
            moments.append(now(ids.device))
        return scores

    model.generate(ids, max_new_tokens=NEW_TOKENS + 1, do_sample=False, logits_processor=[note], **options)
    return (moments[1] - moments[0]) / NEW_TOKENS


def served(runtime: Runtime, steps: int, ids: torch.Tensor, **budgets: Any) -> float:
    """A decode step of one request in the runtime, or with no `steps`, its first token."""
    params, moments = SamplingParams(1 + steps, temperature=0), [now(ids.device)]
    request = runtime.sequence(ids[0].tolist(), params, on_output=lambda _: moments.append(now(ids.device)), **budgets)
    if runtime.complete(request).engine != "cuda":
        sys.exit(f"error: the CUDA engine did not run: {request.fallback}")
    if budgets.get("prompt_budget") == "auto" and not request.is_skimmed:
        sys.exit("error: the runtime did not skim the look-up.")
    return (moments[-1] - moments[1]) / steps if steps else moments[1] - moments[0]


def read_once(model: Any, ids: torch.Tensor) -> float:
    """The memory's limit: how long a plain sum would take over the bytes that a decode step at budget 1.0 must read."""
    shape, weights = model.model.costs.shape, [*model.model.backbone.layers.parameters(), model.lm_head.weight]
    cached = 2 * len(shape.windows) * shape.kv_heads * shape.head_dim * (ids.shape[1] + NEW_TOKENS // 2)
    size = sum(weight.nbytes for weight in weights) + cached * model.dtype.itemsize
    buffer = torch.zeros(size // READS // 4, dtype=torch.float32, device=ids.device)
    start = now(ids.device)
    for _ in range(READS):
        buffer.sum()
    return now(ids.device) - start


def race(model: Any, sides: dict[str, Side], size: tuple[int, int], runs: int) -> dict[str, list[float]]:
    """The sides take turns, on new tokens in each round. The first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + runs):
        ids = torch.randint(model.config.vocab_size, size, device=model.device)
        for name, side in sides.items():
            times[name].append(side(ids))
    return {name: each[1:] for name, each in times.items()}


def ratio(times: dict[str, list[float]], side: str, *baselines: str) -> str:
    """The median and range, over the rounds, of the speed-up against the fastest of the baselines."""
    best = min((times[name] for name in baselines if name in times), key=statistics.median)
    ratios = [theirs / ours for theirs, ours in zip(best, times[side], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def medians(times: dict[str, list[float]], *names: str) -> list[str]:
    return [f"{statistics.median(times[name]):.2f}" if name in times else "" for name in names]


def spent(trace: Trace, wanted: Callable[[int], bool]) -> list[str]:
    """The realised budget and the FLOPs executed, of the passes whose number is `wanted`."""
    passes = [each for number, each in enumerate(trace.passes) if wanted(number)]
    if {each.engine for each in passes} != {"cuda"}:
        sys.exit(f"error: the CUDA engine did not run: {trace.fallback}")
    reports = [each.report() for each in passes]
    flops, executed, dense = (
        sum(float(getattr(report, name).sum()) for report in reports)
        for name in ("flops", "executed_flops", "dense_flops")
    )
    return [f"{flops / dense:.3f}", f"{executed / dense:.3f}"]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---|" + "--:|" * (len(names) - 1))


def prefill_table(stock: Any, model: Any, runs: int) -> None:
    ratios = "Routed against stock", "Budget 1.0 against stock", "Routing alone"
    header("Tokens", "Realised", "Executed", "Stock, ms", "Budget 1.0, ms", "Routed, ms", *ratios)
    for length in PROMPTS:
        trace = Trace()
        sides: dict[str, Side] = {
            "stock": partial(prefill, stock),
            "dense": partial(prefill, model, budget=1.0),
            "routed": partial(prefill, model, prompt_budget=PROMPT_BUDGET, prompt_length=length, trace=trace),
        }
        times = race(model, sides, (1, length), 3 * runs)
        pairs = ("routed", "stock"), ("dense", "stock"), ("routed", "dense")
        row(length, *spent(trace, bool), *medians(times, *sides), *(ratio(times, *pair) for pair in pairs))


def decode_table(stock: Any, model: Any, runs: int, compiles: bool) -> None:
    names = "Stock, ms", "Stock compiled, ms", "Budget 1.0, ms", "Routed, ms"
    header("Batch", "Realised", "Executed", *names, "Budget 1.0 against the faster stock", "Routed against the fastest")
    for rows in BATCHES:
        trace = Trace()
        sides: dict[str, Side] = {
            "stock": partial(decode, stock),
            "dense": partial(decode, model, budget=1.0),
            "routed": partial(decode, model, budget=BUDGET, trace=trace),
        }
        if compiles and rows in COMPILED_BATCHES:
            sides["compiled"] = partial(decode, stock, **STATIC)
        times = race(model, sides, (rows, CONTEXT), runs)
        # Every fourth step after the warm-up: a report takes far longer than its step.
        shares = spent(trace, lambda number: number > NEW_TOKENS and number % (NEW_TOKENS + 1) % 4 == 1)
        ratios = ratio(times, "dense", "stock", "compiled"), ratio(times, "routed", "stock", "compiled", "dense")
        row(rows, *shares, *medians(times, "stock", "compiled", "dense", "routed"), *ratios)


def look_up_table(stock: Any, model: Any, runtime: Runtime, runs: int) -> None:
    trace = Trace()
    sides: dict[str, Side] = {
        "stock": partial(first_token, stock),
        "dense": partial(first_token, model, prompt_budget=1.0),
        "generate()": partial(first_token, model, prompt_budget="auto", trace=trace),
        "The runtime": partial(served, runtime, 0, prompt_budget="auto"),
    }
    times = race(model, sides, (1, LOOK_UP), runs)
    names = "Realised", "Stock, ms", "Budget 1.0, ms", "Skimmed, ms", "Against stock", "Against budget 1.0"
    header(f"First token of a look-up in {LOOK_UP:,} tokens", *names)
    realised = spent(trace, bool)[0]
    for name in "generate()", "The runtime":
        row(
            name,
            realised,
            *medians(times, "stock", "dense", name),
            *(ratio(times, name, b) for b in ("stock", "dense")),
        )


def memory_table(model: Any, runtime: Runtime, runs: int) -> None:
    sides: dict[str, Side] = {
        "limit": partial(read_once, model),
        "generate()": partial(decode, model, engine="cuda"),
        "The runtime": partial(served, runtime, NEW_TOKENS),
    }
    times = race(model, sides, (1, CONTEXT), runs)
    header("Decode at budget 1.0, batch 1", "Reading its bytes, ms", "A step, ms", "Share of the memory limit")
    for name in "generate()", "The runtime":
        row(name, *medians(times, "limit", name), ratio(times, name, "limit"))


def fallback_table(stock: Any, model: Any, runs: int, compiles: bool) -> None:
    header("Budget 1.0 without the engine, batch 1", "Stock, ms", "Ours, ms", "Against stock")
    cases: dict[str, tuple[Side, dict[str, Any]]] = {"Prefill of 512": (prefill, {}), "Decode": (decode, {})}
    if compiles:
        cases["Decode, static cache, compiled"] = decode, STATIC
    for name, (measure, options) in cases.items():
        ours = partial(measure, model, budget=1.0, engine="torch", **options)
        rounds = 3 * runs if measure is prefill else runs
        times = race(model, {"stock": partial(measure, stock, **options), "ours": ours}, (1, CONTEXT), rounds)
        row(name, *medians(times, "stock", "ours"), ratio(times, "ours", "stock"))


@torch.no_grad()
def tables(stock: Any, model: Any, runs: int, compiles: bool) -> None:
    runtime = Runtime(model, cache_tokens=LOOK_UP + CONTEXT, prefix_caching=False, speculate="off")
    prefill_table(stock, model, runs)
    look_up_table(stock, model, runtime, runs)
    decode_table(stock, model, runs, compiles)
    memory_table(model, runtime, runs)
    fallback_table(stock, model, runs, compiles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="rounds of decoding; prefill has three times as many")
    parser.add_argument("--tests", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="the compiled sides")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA device.")
    if options.tests:
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-k", "gpu", "tests/engines"]
        if subprocess.run(command, cwd=Path(__file__).parent.parent).returncode:
            sys.exit("error: the CUDA tests failed, so nothing was timed.")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    print(torch.cuda.get_device_name(), *versions, sep=", ")
    tables(*build(LLAMA_3_8B, "cuda", torch.bfloat16), options.runs, options.compile)


if __name__ == "__main__":
    main()
