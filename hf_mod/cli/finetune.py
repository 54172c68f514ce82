import os
from typing import Annotated

from typer import Option

from hf_mod.cli import options, push
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.cli.tables import show_last_step
from hf_mod.finetune import finetune


def command(
    model: options.Model,
    out: options.Out,
    data: options.Data = None,
    column: options.Column = None,
    budget: Annotated[float | None, Option(help="The budget to train for. [default: the model's]")] = None,
    steps: Annotated[int, Option(help="Optimiser steps.")] = 160,
    max_minutes: Annotated[float | None, Option(help="End the training sooner, after this long.")] = None,
    batch_size: Annotated[int, Option(help="Windows for each step and process.")] = 1,
    length: options.Length = None,
    learning_rate: Annotated[float, Option(help="The peak rate.")] = 5e-4,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    push_to_hub: push.PushToHub = None,
    private: push.Private = False,
    revision: push.Revision = None,
) -> None:
    """Teach the routers and bypasses to imitate the dense model. The backbone is frozen."""
    reuse_freed_memory()
    finetune(
        model,
        out,
        data=data,
        column=column,
        budget=budget,
        steps=steps,
        max_minutes=max_minutes,
        batch_size=batch_size,
        length=length,
        learning_rate=learning_rate,
        device=device,
        dtype=dtype,
        seed=seed,
        push_to_hub=push_to_hub,
        private=private,
        revision=revision,
    )
    if os.environ.get("RANK", "0") == "0":
        show_last_step(out)
