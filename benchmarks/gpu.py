"""The CUDA tests, then tables of speed on a GPU: `python benchmarks/gpu.py`. It downloads nothing, and needs 24 GB."""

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
from gpu_model import BUDGET, PROMPT_BUDGET, build
from transformers import CompileConfig

from hf_mod.model.trace import Trace

PROMPTS = 128, 512, 1024, 4096
BATCHES, CONTEXT, NEW_TOKENS = (1, 2, 8, 32), 512, 64
COMPILED_BATCHES = 1, 8, 32  # each takes a minute to compile
STATIC = {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}

Side = Callable[..., float]  # from token ids to milliseconds


def prefill(model: Any, ids: torch.Tensor, **options: Any) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(ids, logits_to_keep=1, use_cache=True, **options)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def decode(model: Any, ids: torch.Tensor, **options: Any) -> float:
    """A step of `generate`, from the first token's logits to the last's on the GPU's clock, with the host's share."""
    moments = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        moments.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        return scores

    model.generate(ids, max_new_tokens=NEW_TOKENS + 1, do_sample=False, logits_processor=[note], **options)
    torch.cuda.synchronize()
    return moments[0].elapsed_time(moments[NEW_TOKENS]) / NEW_TOKENS


def race(sides: dict[str, Side], size: tuple[int, int], runs: int) -> dict[str, list[float]]:
    """The sides take turns, on new tokens in each round. The first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + runs):
        ids = torch.randint(100_000, size, device="cuda")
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
        times = race(sides, (1, length), 3 * runs)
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
        times = race(sides, (rows, CONTEXT), runs)
        # Every fourth step after the warm-up: a report takes far longer than its step.
        shares = spent(trace, lambda number: number > NEW_TOKENS and number % (NEW_TOKENS + 1) % 4 == 1)
        ratios = ratio(times, "dense", "stock", "compiled"), ratio(times, "routed", "stock", "compiled", "dense")
        row(rows, *shares, *medians(times, "stock", "compiled", "dense", "routed"), *ratios)


def fallback_table(stock: Any, model: Any, runs: int, compiles: bool) -> None:
    header("Budget 1.0 without the engine, batch 1", "Stock, ms", "Ours, ms", "Against stock")
    cases: dict[str, tuple[Side, dict[str, Any]]] = {"Prefill of 512": (prefill, {}), "Decode": (decode, {})}
    if compiles:
        cases["Decode, static cache, compiled"] = decode, STATIC
    for name, (measure, options) in cases.items():
        ours = partial(measure, model, budget=1.0, engine="torch", **options)
        rounds = 3 * runs if measure is prefill else runs
        times = race({"stock": partial(measure, stock, **options), "ours": ours}, (1, CONTEXT), rounds)
        row(name, *medians(times, "stock", "ours"), ratio(times, "ours", "stock"))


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
    with torch.no_grad():
        stock, model = build()
        prefill_table(stock, model, options.runs)
        decode_table(stock, model, options.runs, options.compile)
        fallback_table(stock, model, options.runs, options.compile)


if __name__ == "__main__":
    main()
