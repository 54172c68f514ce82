from typing import Annotated

from typer import Option

from hf_mod.cli import options
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.cli.tables import show_json, show_quality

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
    reference: Annotated[str | None, Option(help="The dense model. [default: the original]")] = None,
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
    figures = (record_evaluation if record else evaluate)(
        model,
        data,
        column=column,
        packing=packing,
        loss_on=loss_on,
        budget=budget,
        prompt_budget=prompt_budget,
        capacity=options.capacity(capacity),
        hold_budget=hold_budget,
        reference=reference,
        windows=windows,
        length=length,
        device=device,
        dtype=dtype,
        engine=engine,
        quantize=quantize,
    )
    if as_json:
        show_json(figures)
    else:
        show_quality(figures["data"], figures)
