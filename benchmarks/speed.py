"""The speed and memory tables of docs/benchmarks.md. Each case is one call of `hf_mod.bench.bench`.

It times the checkpoints that quality.py left in --out, and keeps each finished case there. The two larger models are
converted here, on little text: time follows from how much is skipped, however well that is chosen.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from results import Results, markdown, stamp
from transformers import GenerationConfig

from hf_mod.bench import bench, load_passages, side
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.convert import convert
from hf_mod.evaluation.timing import reports_of
from hf_mod.quantize import quantized
from hf_mod.runtime.realised import realised_budgets

FOR_TIMING = {
    "medium-timed": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "large-timed": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
BRIEFLY: dict[str, Any] = {"prompt_budget": 0.625, "tokens": 2048, "mix": 0}
USUALLY: dict[str, Any] = {"prompt_tokens": 512, "batch_size": 1, "runs": 5}
TOLERANCE, MOST_TRIES = 0.005, 8  # in solving for a budget
OURS_ONLY = {"stock": False, "stock_float32": False}
FLOAT32_ONLY = {"stock": False}  # without bfloat16 instructions, stock takes minutes for these in bfloat16
BESIDE = {"prompt_budget": 0.625, "new_tokens": 1, "runs": 3} | FLOAT32_ONLY


class Case(NamedTuple):
    """Late tokens skip more than early ones. So with `realises`, the budget is the one at which the tokens of the last
    phase spend that much."""

    label: str
    checkpoint: str
    phases: tuple[str, ...]
    options: dict[str, Any]
    realises: float | None = None


CASES = {
    "prompt": Case(
        "Prompt budget 0.5, 2,048 tokens",
        "prompts",
        ("prefill",),
        {"prompt_budget": 0.5, "prompt_tokens": 2048, "new_tokens": 1, "runs": 9} | FLOAT32_ONLY,
    ),
    "prompt-512": Case(
        "Prompt budget 0.625",
        "prompts",
        ("prefill",),
        {"prompt_budget": 0.625, "new_tokens": 1, "runs": 9} | FLOAT32_ONLY,
    ),
    "prefill": Case("Budget 0.75", "converted", ("prefill",), {"new_tokens": 1} | FLOAT32_ONLY, 0.75),
    "half": Case("Budget 0.5", "converted", ("prefill",), {"new_tokens": 1} | FLOAT32_ONLY, 0.5),
    "decode": Case("Budget 0.75", "converted", ("decode",), {"new_tokens": 48}, 0.75),
    "int8": Case(
        "Budget 0.75, int8",
        "converted",
        ("decode",),
        {"new_tokens": 48, "quantize": "int8", "runs": 3} | FLOAT32_ONLY,
        0.75,
    ),
    "batch-8": Case(
        "Budget 0.75, batch 8",
        "converted",
        ("decode",),
        {"new_tokens": 24, "batch_size": 8, "runs": 3} | FLOAT32_ONLY,
        0.75,
    ),
    "batch-32": Case(
        "Budget 0.75, batch 32",
        "converted",
        ("decode",),
        {"new_tokens": 16, "batch_size": 32, "runs": 2} | OURS_ONLY,
        0.75,
    ),
    "long": Case(
        "Budget 0.75, 4,096 tokens",
        "converted",
        ("prefill", "decode"),
        {"budget": 0.75, "prompt_tokens": 4096, "new_tokens": 16, "runs": 2} | FLOAT32_ONLY,
    ),
    "gpt2": Case("GPT-2, prompt budget 0.625, budget 0.75", "gpt2", ("prefill", "decode"), {"new_tokens": 48}, 0.75),
    "medium": Case("SmolLM2-360M-Instruct, prompt budget 0.625", "medium-timed", ("prefill",), BESIDE),
    "large-prompt": Case("SmolLM2-1.7B-Instruct, prompt budget 0.625", "large-timed", ("prefill",), BESIDE),
    "large": Case(
        "SmolLM2-1.7B-Instruct, budget 1.0",
        "large-timed",
        ("decode",),
        {"prompt_budget": 1.0, "new_tokens": 12, "runs": 2} | FLOAT32_ONLY,
    ),
}


def solve_budget(folder: Path, data: Path, case: Case, target: float) -> float:
    """The budget at which the very passes that `bench` will time realise `target`.

    Spending jumps where a unit turns dense. If it jumps past the target, this errs high, which flatters no speed-up.
    """
    options = USUALLY | case.options
    prompt, rows = options["prompt_tokens"], options["batch_size"]
    model = routed_model(folder, None, None, None)
    model.generation_config = GenerationConfig()
    model = quantized(model, options["quantize"]) if "quantize" in options else model
    length, count = prompt + options["new_tokens"] + 1, (options["runs"] + 1) * rows
    _, *timed = load_passages(data, None, load_tokenizer(folder), model.config, length, count).split(rows)
    budget, low, high = target, model.config.budgets[0], 1.0
    for _ in range(MOST_TRIES):
        model.set_budget(budget)
        runs = [side(model, prompt)(passage.to(model.device)) for passage in timed]
        miss = (realised_budgets(reports_of(runs, case.phases[-1]))["realised_budget"] or 0) - target
        if abs(miss) <= TOLERANCE:
            return budget
        low, high = (low, budget) if miss > 0 else (budget, high)
        budget = round(budget - miss if low < budget - miss < high else (low + high) / 2, 4)
    return high


def time_case(folder: Path, data: Path, case: Case) -> dict[str, Any]:
    solved: dict[str, Any] = (
        {} if case.realises is None else {"budget": solve_budget(folder, data, case, case.realises)}
    )
    return bench(folder, data, **USUALLY | case.options | solved)


def _ratio(phase: dict[str, Any], *keys: str, form: str = ".2f") -> str:
    """The first of these that was measured."""
    figure = next((phase[key] for key in keys if key in phase), None)
    return f"{figure['median']:{form}} ({figure['min']:{form}}-{figure['max']:{form}})" if figure else ""


def phase_table(name: str, runs: dict[str, dict[str, Any]]) -> str:
    rows = []
    for key, run in runs.items():
        if name not in CASES[key].phases:
            continue
        phase, half = run[name], run["dtype"] != "float32"
        stock = phase.get("stock_float32_ms" if half else "stock_ms")
        ending = "_over_float32" if half else ""
        rows.append(
            [
                CASES[key].label,
                f"{phase['realised_prompt_budget'] or phase['realised_budget']:.3f}",
                f"{stock['median']:,.0f}" if stock else "",
                *(_ratio(phase, ratio) for ratio in (f"speedup_from_tuning{ending}", "speedup_from_routing")),
                f"{phase['ideal_speedup']:.2f}",
                _ratio(phase, f"speedup{ending}"),
                _ratio(phase, "speedup") if half else "",
                *[_ratio(phase, "share_of_memory_limit", form=".0%")] * (name == "decode"),
            ]
        )
    headings = ["Realised", "Stock float32, ms", "Engine", "Routing", "Ideal", "Together", "Against stock bfloat16"]
    return markdown([name.capitalize(), *headings, *["Share of the limit"] * (name == "decode")], rows)


def memory_table(runs: dict[str, dict[str, Any]]) -> str:
    rows = []
    for key, run in runs.items():
        peaks, routing = run["peak_bytes"], run["routing_weight_bytes"]
        if "stock" in peaks and "decode" in CASES[key].phases:
            sizes = (f"{size / 1e6:,.0f}" for size in (peaks["stock"], peaks["routed"], routing))
            rows.append([CASES[key].label, *sizes, f"{(peaks['routed'] - routing) / peaks['stock']:.3f}"])
    return markdown(["Peak memory", "Stock, MB", "Routed, MB", "Routing weights, MB", "Ratio without them"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; all by default")
    parser.add_argument("--train", type=Path, required=True, help="wiki.valid.raw")
    parser.add_argument("--data", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{min(unknown)} is not a case")
    reuse_freed_memory()
    results, runs = Results(options.out), {}
    for key in options.cases or CASES:
        case = CASES[key]
        folder = options.out / case.checkpoint
        if case.checkpoint in FOR_TIMING and not folder.exists():
            convert(FOR_TIMING[case.checkpoint], folder, data=options.train, load=False, **BRIEFLY)
        timed = partial(time_case, folder, options.data, case)
        runs[key] = results.kept(f"speed.{key}", timed, [stamp(folder), case.options, case.realises])
    print(phase_table("prefill", runs), phase_table("decode", runs), memory_table(runs), sep="\n\n")


if __name__ == "__main__":
    main()
