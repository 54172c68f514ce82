import json
from typing import Annotated, Any

from typer import Option

from hf_mod.bench import SIDES, bench
from hf_mod.cli import options
from hf_mod.cli.tables import megabytes, show


def _range(figure: dict[str, float], form: str, unit: str = "") -> str:
    return f"{figure['median']:{form}}{unit} ({figure['min']:{form}}-{figure['max']:{form}})"


def _show(figures: dict[str, Any]) -> None:
    rows = []
    for name, unit, form in (("prefill", "ms", ".0f"), ("decode", "ms a step", ".1f")):
        phase = figures[name]
        rows += [
            [f"{name.title()}, {unit}", *(_range(phase[f"{side}_ms"], form) for side in SIDES)],
            ["  against stock", "", *(_range(phase[key], ".2f", "x") for key in ("speedup_from_tuning", "speedup"))],
            ["  routing alone", "", "", _range(phase["speedup_from_routing"], ".2f", "x")],
            ["  ideal, by FLOPs", "", "", f"{phase['ideal_speedup']:.2f}x"],
            ["  realised budget", "", "", f"{phase['realised_budget']:.3f}"],
        ]
    for label, key in (("Cache", "cache_bytes"), ("Weights", "weight_bytes"), ("Peak memory", "peak_bytes")):
        if None not in figures[key].values():
            rows.append([label, *(megabytes(figures[key][side]) for side in SIDES)])
    title = (
        "{batch_size} x ({prompt_tokens} + {new_tokens}) tokens of {data}; {dtype}, {device}, {threads} threads; "
        "median (range) of {runs} runs"
    )
    ours = [f"budget {budget} {figures['quantize'] or ''}".strip() for budget in ("1.0", f"{figures['budget']:g}")]
    show(title.format(**figures), ["", "stock", *ours], rows)


def command(
    model: options.Model,
    data: options.Data = None,
    column: options.Column = None,
    budget: options.Budget = None,
    capacity: options.Capacity = None,
    hold_budget: options.HoldBudget = None,
    prompt_tokens: Annotated[int | None, Option(help="Tokens to prefill. [default: 512]")] = None,
    new_tokens: Annotated[int | None, Option(help="Tokens to decode. [default: 128]")] = None,
    batch_size: Annotated[int, Option(help="Sequences at once.")] = 1,
    runs: Annotated[int, Option(help="Timed runs, each on another passage.")] = 7,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Time prefill and decode against the stock dense model, on --data or else on Python's documentation."""
    figures = bench(
        model,
        data,
        column=column,
        budget=budget,
        capacity=options.capacity(capacity),
        hold_budget=hold_budget,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        batch_size=batch_size,
        runs=runs,
        device=device,
        dtype=dtype,
        quantize=quantize,
    )
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        _show(figures)
