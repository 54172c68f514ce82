import os
from typing import Annotated, Any

from typer import Argument, Context, Option

from hf_mod.cli import options, push
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.cli.tables import show_last_step
from hf_mod.finetune import finetune


def command(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A converted model, or with --from-scratch any config.")],
    out: options.Out,
    recipe: Annotated[str | None, Option(metavar="FILE.yaml", help="Settings, which the flags override.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished run in OUT.training.")] = False,
    from_scratch: Annotated[
        bool | None, Option("--from-scratch", help="Train a fresh model. MODEL gives only the config and tokenizer.")
    ] = None,
    preset: Annotated[str | None, Option(help="From scratch: paper or retrofit. [default: MODEL's, or paper]")] = None,
    routing: options.Routing = None,
    data: options.Data = None,
    column: options.Column = None,
    packing: Annotated[str | None, Option(help=f"{options.PACKING_HELP} [default: apart]")] = None,
    loss_on: Annotated[str | None, Option(help=f"{options.LOSS_ON_HELP} [default: answers]")] = None,
    length: options.Length = None,
    max_tokens: Annotated[int | None, Option(help="Most to read. [default: 50M, or what --steps needs]")] = None,
    train: Annotated[str | None, Option(help="routers (with bypasses), lora or all. [default: routers]")] = None,
    lm_weight: Annotated[float | None, Option(help="0 distils; 1 is the language-model loss. [default: 0]")] = None,
    reference: Annotated[str | None, Option(help="The teacher. [default: the original dense model]")] = None,
    lora_rank: Annotated[int | None, Option(help="[default: 16]")] = None,
    routers_first: Annotated[float | None, Option(help="Share of the run before LoRA joins. [default: 0.25]")] = None,
    adapter: Annotated[bool | None, Option(help="Save LoRA and routing as a PEFT adapter, not merged.")] = None,
    budget: Annotated[float | None, Option(help="The main budget to train for. [default: the model's]")] = None,
    budget_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Train at these too. [default: 0.5 0.9]")
    ] = None,
    hold_budget: options.HoldBudget = None,
    capacity: options.Capacity = None,
    anneal: Annotated[float | None, Option(help="Share of the run over which the capacity falls from 1.")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps. [default: 160, unless a --max ends the run]")] = None,
    max_flops: Annotated[float | None, Option(help="End the training after this many FLOPs.")] = None,
    max_minutes: Annotated[float | None, Option(help="End the training after this long.")] = None,
    batch_size: Annotated[int | None, Option(help="Windows at a time in each process. [default: 1]")] = None,
    accumulate: Annotated[int | None, Option(help="Batches in a step. [default: 1]")] = None,
    learning_rate: Annotated[float | None, Option(help="The routing's peak rate. [default: 2.5e-4]")] = None,
    backbone_rate: Annotated[float | None, Option(help="Its peak rate. [default: 3e-4 for lora, 1e-5 for all]")] = None,
    warm_up: Annotated[int | None, Option(help="Steps up to the peak rate. [default: 8]")] = None,
    clip: Annotated[float | None, Option(help="The largest gradient norm. [default: 1]")] = None,
    seed: Annotated[int | None, Option(help="Seed for all that is random. [default: 0]")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    mixed_precision: Annotated[str | None, Option(help="no, bf16 or fp16. [default: Accelerate's]")] = None,
    gradient_checkpointing: Annotated[bool | None, Option(help="Recompute activations, to save memory.")] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints; 0 for none. [default: 100]")] = None,
    eval_every: Annotated[int | None, Option(help="Steps between evaluations; 0 for none. [default: 100]")] = None,
    eval_windows: Annotated[int | None, Option(help="Windows to hold out. [default: 4]")] = None,
    log_with: Annotated[list[str] | None, Option(help="An Accelerate tracker, such as tensorboard.")] = None,
    push_to_hub: push.PushToHub = None,
    private: push.Private = False,
    revision: push.Revision = None,
) -> None:
    """Train the routing, and if asked the backbone, to imitate the dense model within the budget.

    With --from-scratch, train a fresh model on the text instead. The defaults are then --train all, --lm-weight 1,
    a longer warm-up, and rates that suit the model's width.
    """
    reuse_freed_memory()
    given: dict[str, Any] = {name: None if value in ((), []) else value for name, value in context.params.items()}
    given |= {"capacity": options.capacity(capacity), "routing": options.routing(routing)}
    finetune(**given)
    if os.environ.get("RANK", "0") == "0":
        show_last_step(out)
