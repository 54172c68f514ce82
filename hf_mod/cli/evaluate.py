import os
from itertools import count
from typing import Annotated, Any

from typer import Option

from hf_mod.cli import options
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.cli.tables import say, show, show_json, show_quality
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note

PACKING_DEFAULT = "[default: joined; with a prompt budget, chats and replies are apart]"
LOSS_ON_DEFAULT = "[default: all; with a prompt budget, answers]"


def command(
    model: options.Model,
    data: Annotated[list[str], Option(help=options.DATA_HELP)],
    column: options.Column = None,
    packing: Annotated[str | None, Option(help=f"{options.PACKING_HELP} {PACKING_DEFAULT}")] = None,
    loss_on: Annotated[str | None, Option(help=f"{options.LOSS_ON_HELP} {LOSS_ON_DEFAULT}")] = None,
    budget: options.Budget = None,
    prompt_budget: options.PromptBudget = None,
    capacity: options.Capacity = None,
    hold_budget: options.HoldBudget = None,
    sweep: Annotated[bool, Option("--sweep", help="Measure quality and speed at every budget that MODEL has.")] = False,
    max_loss: Annotated[float | None, Option(help="Name the cheapest setting within this loss, such as 0.02.")] = None,
    set_default: Annotated[bool, Option("--set-default", help="Make that setting MODEL's own.")] = False,
    plot: Annotated[str | None, Option(help="A new file for the sweep's plot. [default: sweep.png]")] = None,
    runs: Annotated[int | None, Option(help="Passages that the sweep times. [default: 5]")] = None,
    reference: options.Reference = None,
    windows: Annotated[int, Option(help="How many evenly spaced windows to score.")] = 32,
    length: options.Length = None,
    device: options.Device = None,
    dtype: options.InferenceDtype = None,
    engine: options.Engine = "auto",
    quantize: options.Quantize = None,
    record: Annotated[bool, Option("--record", help="Keep the figures in MODEL's recipe.json and card.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure quality and cost under causal routing, beside the dense model."""
    from hf_mod.evaluate import evaluate
    from hf_mod.model_cards import record_evaluation

    reuse_freed_memory()
    shared: dict[str, Any] = {"column": column, "packing": packing, "loss_on": loss_on, "hold_budget": hold_budget}
    shared |= {"reference": reference, "windows": windows, "length": length, "device": device, "dtype": dtype}
    shared |= {"engine": engine, "quantize": quantize}
    one: dict[str, Any] = {"budget": budget, "prompt_budget": prompt_budget, "capacity": options.capacity(capacity)}
    swept = _given(max_loss=max_loss, set_default=set_default or None, plot=plot, runs=runs)
    if sweep:
        _refuse(_given(**one, record=record or None), "is for one setting, and --sweep measures them all. Give one")
        _sweep(model, data, as_json, shared | swept)
        return
    _refuse(swept, "needs --sweep. Add that")
    figures = (record_evaluation if record else evaluate)(model, data, **shared, **one)
    if as_json:
        show_json(figures)
    else:
        show_quality(figures["data"], figures)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _refuse(given: dict[str, Any], reason: str) -> None:
    if given:
        raise MoDError(f"--{next(iter(given)).replace('_', '-')} {reason}.")


def _sweep(model: str, data: list[str], as_json: bool, given: dict[str, Any]) -> None:
    from hf_mod.sweep import sweep

    if not as_json:
        names = (f"sweep-{number}.png" if number > 1 else "sweep.png" for number in count(1))
        given.setdefault("plot", next(name for name in names if not os.path.lexists(name)))
    result = sweep(model, data, **given)
    (show_json if as_json else _show_sweep)(result)
    if "plot" in given:
        note(f"Wrote {given['plot']}.")
    if "set_default" in given:
        note(f"That is now the default of {model}." if result["chosen"] else f"{model} keeps its default.")


def _show_sweep(result: dict[str, Any]) -> None:
    from hf_mod.evaluation.intervals import label

    def ranged(figure: dict[str, float] | None, form: str) -> str:
        value, low, high = (f"{each:{form}}" for each in figure.values()) if figure else ("", "", "")
        return f"{value}\n{low}-{high}" if figure and result["windows"] > 1 else value

    columns = {"Perplexity\nratio": ("perplexity_ratio", ".3f"), "KL": ("kl", ".3f")}
    columns |= {"First token\nspeed-up": ("prefill", ".2f"), "Decode\nspeed-up": ("decode", ".2f")}
    columns = {name: column for name, column in columns.items() if any(row[column[0]] for row in result["settings"])}
    show(
        "{data}: {windows} x {length} tokens, causal routing, dense perplexity {dense_perplexity:.2f}".format(**result),
        ["Setting", *columns],
        (
            [f"{label(row)}\nrealised {row['realised_prompt_budget'] or row['realised_budget']:.3f}"]
            + [ranged(row[key], form) for key, form in columns.values()]
            for row in result["settings"]
        ),
    )
    say(f"{result['method']} Under each quality figure is its 95% interval.")
    timing = "Speed-ups are from routing alone: the median and range of {runs} prompts of {timed_prompt_tokens} tokens."
    say(timing.format(**result))
    if result["verdict"]:
        say(result["verdict"])
