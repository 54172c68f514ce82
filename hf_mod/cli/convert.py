from typing import Annotated, Any

from typer import Argument, Option

from hf_mod.cli import options, push
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.cli.tables import say, show_last_step


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="The folder or Hub id of a dense model, or of its adapter.")
    ],
    out: options.Out,
    subfolder: Annotated[str | None, Option(help="The folder inside SOURCE that holds the model.")] = None,
    source_revision: Annotated[str | None, Option(help="The branch, tag or commit of a SOURCE on the Hub.")] = None,
    prompt_budget: Annotated[
        float | None, Option(help="A prompt's decoder FLOPs as a share of dense, such as 0.625.")
    ] = None,
    budget: Annotated[
        float | None, Option(help="The same for every token. [default: 0.75, or 1.0 with --prompt-budget]")
    ] = None,
    hold_budget: Annotated[bool, Option("--hold-budget", help="Keep the budget on any text.")] = False,
    data: options.Data = None,
    column: options.Column = None,
    calibrate: Annotated[bool, Option(help="Without it, only copy the weights, in little memory.")] = True,
    tokens: Annotated[int | None, Option(help="Tokens to calibrate on. [default: grows with the width]")] = None,
    length: options.Length = None,
    mix: Annotated[float | None, Option(help="The share of synthetic text beside --data. [default: 0.6]")] = None,
    preset: Annotated[str, Option(help="retrofit, or paper for long training.")] = "retrofit",
    capacity: options.Capacity = None,
    routing: options.Routing = None,
    device: options.Device = None,
    device_map: Annotated[str | None, Option(help="auto spreads a large model over the devices.")] = None,
    dtype: options.Dtype = None,
    engine: options.Engine = "auto",
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let the tokenizer run its code.")] = False,
    seed: options.Seed = 0,
    dry_run: options.DryRun = False,
    push_to_hub: push.PushToHub = None,
    private: push.Private = False,
    revision: push.Revision = None,
) -> None:
    """Give a dense model routers. They are calibrated on --data and on synthetic text, which needs no network."""
    arguments: dict[str, Any] = dict(locals())  # the flags have the names of the function's arguments
    arguments |= {"capacity": options.capacity(capacity), "routing": options.routing(routing)}
    from hf_mod.convert import convert

    if calibrate:
        reuse_freed_memory()
    convert(**arguments, load=False)
    if dry_run:
        return
    show_last_step(out)
    if calibrate and prompt_budget is None and preset == "retrofit" and not routing:
        say("This routes every token. --prompt-budget 0.625 routes only prompts, which costs far less quality.")
