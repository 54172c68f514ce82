"""A fine-tuning run from end to end: check the request, train, recalibrate, and save."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, broadcast_object_list
from torch import Tensor

from hf_mod.configuration_mod import MoDConfig
from hf_mod.convert.calibration import FEWEST_TOKENS, calibrate
from hf_mod.convert.conversion import CHECK_WINDOWS, calibration_windows, check_text
from hf_mod.convert.sampling import sample_windows, spaced
from hf_mod.convert.stored import stored_tensors
from hf_mod.convert.thresholds import recalibrate
from hf_mod.convert.writing import routing_state, write_checkpoint
from hf_mod.data import Data
from hf_mod.errors import MoDError
from hf_mod.evaluate import measure
from hf_mod.finetune.loop import shuffled, train
from hf_mod.hub.upload import destination, retry_advice, upload
from hf_mod.loading import (
    Name,
    check_count,
    dtype_name,
    find_tokenizer,
    load_model,
    load_tokenizer,
    load_windows,
    pick_device,
    pick_dtype,
    routed_config,
    window_length,
)
from hf_mod.model_cards import write_card
from hf_mod.model_cards.inheritance import Parent
from hf_mod.modeling_mod import MoDForCausalLM
from hf_mod.recipe import Step, record
from hf_mod.staging import check_free, staged

THRESHOLD_TOKENS = 32_768  # at most; a short run uses no more than it trains on
MOST_SAMPLED_WINDOWS = 256


def finetune(
    model: Name,
    out: Name,
    *,
    data: Data | None = None,
    column: str | None = None,
    budget: float | None = None,
    steps: int = 160,
    max_minutes: float | None = None,
    batch_size: int = 1,
    length: int | None = None,
    learning_rate: float = 5e-4,
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    push_to_hub: str | None = None,
    private: bool = False,
    revision: str | None = None,
) -> None:
    """Teach a converted model's routers and bypasses to imitate the dense model, and save it. The backbone is frozen.

    Args:
        model: The folder or Hub id of a converted model. One that is not calibrated is calibrated first.
        out: A new folder for the checkpoint.
        data: Text to train on. With None, the model samples its own.
        column: The column of `data` that holds the text.
        budget: The budget to train for, and the new checkpoint's default. The model's own by default.
        steps: Optimiser steps.
        max_minutes: End the training sooner, with the learning rate decayed to match.
        batch_size: Windows for each step and process.
        length: Tokens in a window. 512 by default.
        learning_rate: The peak rate.
        device: Where to train. An accelerator by default, if there is one.
        dtype: What the backbone computes in. It does not affect the saved weights.
        seed: For the order of the windows, and for sampled text.
        push_to_hub: A repo to push `out` to. The right to write to it is checked before the work starts.
        private: Create that repo private, and refuse one that is public.
        revision: The branch to push to.
    """
    started = time.monotonic()
    check_free(Path(out))
    repository = destination(push_to_hub, private, revision)
    check_count("--steps", steps)
    check_count("--batch-size", batch_size)
    for name, value in (("--learning-rate", learning_rate), ("--max-minutes", max_minutes)):
        if value is not None and not 0 < value < float("inf"):
            raise MoDError(f"{name} must be above 0, not {value}.")
    pick_dtype(dtype, pick_device(device))
    config = _config_to_train(model, budget)
    check_text(data, column, None)
    length, tokenizer = window_length(config, length), find_tokenizer(model)
    text: Any = (
        None
        if data is None
        else load_windows(data, column, load_tokenizer(model, tokenizer), config, length, FEWEST_TOKENS)
    )

    accelerator = _accelerator(device)
    main, per_step = accelerator.is_main_process, batch_size * accelerator.num_processes
    if main and repository is not None:
        repository.open()
    with staged(Path(out)) if main else nullcontext() as folder:
        routed = load_model(model, accelerator.device, dtype).requires_grad_(False)
        if text is None:
            count = min(steps * per_step, MOST_SAMPLED_WINDOWS) + CHECK_WINDOWS
            text = sample_windows(routed, tokenizer, count, length, seed + 1)  # not the text that `convert` sampled
        held_out = spaced(range(len(text)), min(CHECK_WINDOWS, len(text) // 5))
        used = sorted(set(range(len(text))) - set(held_out))

        def windows(indices: list[int]) -> Tensor:
            return torch.stack([text[i] for i in indices])

        _start(accelerator, routed, config, [text[i] for i in spaced(used, 256)], folder, seed)
        checked = windows(held_out or used[:CHECK_WINDOWS])
        before = measure(routed, checked) if main else None

        def batches() -> Iterator[Tensor]:
            order, first = shuffled(used, seed), accelerator.process_index * batch_size
            while True:
                yield windows(list(islice(order, per_step))[first : first + batch_size])

        probe = windows(spaced(used, max(1, 2048 // length)))
        history = train(accelerator, routed, batches(), probe, steps, learning_rate, max_minutes)
        accelerator.end_training()
        if folder is None:
            return
        trained = len(history) * per_step * probe.shape[1]
        recalibrate(routed.model, windows(spaced(used, max(4096, min(trained, THRESHOLD_TOKENS)) // length)))
        settings: dict[str, Any] = {"budget": config.budget, "steps": len(history), "planned_steps": steps}
        settings |= {"max_minutes": max_minutes, "batch_size": batch_size, "length": length}
        settings |= {"learning_rate": learning_rate, "column": column, "dtype": dtype_name(routed.dtype), "seed": seed}
        settings |= {"processes": accelerator.num_processes, "tokens": trained}
        step = Step("finetune", settings)
        step.set_data(data)
        step.results = measure(routed, checked) | {"held_out": bool(held_out)}
        step.checks["before"] = before
        state = routing_state(routed)
        backbone = ((name, tensor) for name, tensor in stored_tensors(str(model)) if name not in state)
        step.checks["identical_tensors"] = write_checkpoint(
            folder, backbone, state, routed.config, routed.generation_config
        )
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))
        step.seconds = time.monotonic() - started
        record(folder, step, parent=model)
        Parent(model).copy_card(folder)
        write_card(folder, Path(out).name)
    if repository is not None:
        upload(Path(out), repository, retry_advice(out, repository))


def _config_to_train(model: Name, budget: float | None) -> MoDConfig:
    config = routed_config(model, None)
    if not config.is_calibrated:
        config.budget = budget if budget is not None or config.selection == "topk" else 0.75
        config._check_routing()
        config.budgets = config.default_budgets()
    elif budget is not None:
        config.budget = budget
    config.check()
    if config.budget == 1 or (config.selection == "threshold" and config.target_budget(config.budget) > 0.995):
        raise MoDError(
            f"At budget {config.budget:g} no token is skipped, so there is nothing to train. Lower --budget."
        )
    return config


def _accelerator(device: str | None) -> Accelerator:
    chosen = pick_device(device)
    if chosen.index is not None and "WORLD_SIZE" not in os.environ:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(chosen)
    accelerator = Accelerator(cpu=chosen.type == "cpu")  # unless it is told, Accelerate leaves CPU processes unjoined
    if accelerator.num_processes != int(os.environ.get("WORLD_SIZE", 1)):
        raise MoDError("The processes did not join. Start them with `accelerate launch`, or on CPUs with `torchrun`.")
    if accelerator.distributed_type.value.split("_")[0] not in ("NO", "MULTI"):
        raise MoDError(f"{accelerator.distributed_type.value} is not supported. Launch with plain data parallelism.")
    return accelerator


def _start(
    accelerator: Accelerator, model: MoDForCausalLM, config: MoDConfig, text: Any, scratch: Path | None, seed: int
) -> None:
    """Put the model at the budget to train for. One without calibration gets it now, in the main process."""
    calibrated = model.config.is_calibrated
    model.config.budgets, model.config.budget = config.budgets, config.budget
    if calibrated:
        return
    table = model.model.budget_table
    if accelerator.is_main_process:
        calibrate(model, calibration_windows(model, text, None, None, seed)[0], scratch, seed)
    tables = broadcast_object_list([table.capacities.cpu(), table.thresholds.cpu()])
    table.capacities, table.thresholds = (tensor.to(accelerator.device) for tensor in tables)
    broadcast([parameter.data for parameter in model.model.routes.parameters()])
