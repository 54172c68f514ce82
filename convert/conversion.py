"""The converter: check the request, calibrate, write, and check the result."""

import gc
import math
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mod.checkpoint.arguments import Capacity, check_amount, check_count
from hf_mod.checkpoint.devices import dtype_name, pick_device, pick_dtype
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.recipe import Step, record
from hf_mod.checkpoint.staging import check_free, staged
from hf_mod.checkpoint.text import find_tokenizer, load_tokenizer, load_windows, window_length
from hf_mod.checkpoint.writing import routing_state, write_checkpoint
from hf_mod.convert.calibration import FEWEST_TOKENS, default_tokens
from hf_mod.convert.calibration import calibrate as fit_routing
from hf_mod.convert.sampling import sample_windows, spaced
from hf_mod.convert.source import Source, attach_routing
from hf_mod.convert.weights import backbone_tensors, fresh_routing_state
from hf_mod.data import Data, Windows, check_data
from hf_mod.evaluate import measure
from hf_mod.hub.upload import destination, retry_advice, upload
from hf_mod.model.configuration_mod import MoDConfig, check_routing_names
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards import write_card
from hf_mod.model_cards.inheritance import Parent
from hf_mod.progress import note

CHECK_WINDOWS = 4


def convert(
    source: Name | PreTrainedModel,
    out: Name | None = None,
    *,
    data: Data | None = None,
    column: str | None = None,
    budget: float | None = None,
    hold_budget: bool = False,
    preset: str = "retrofit",
    capacity: Capacity | None = None,
    routing: dict[str, Any] | None = None,
    calibrate: bool = True,
    tokens: int | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    device_map: Any = None,
    trust_remote_code: bool = False,
    seed: int = 0,
    push_to_hub: str | None = None,
    private: bool = False,
    revision: str | None = None,
) -> MoDForCausalLM:
    """Give a dense model routers, and return it in the source's dtype. The source is left unchanged.

    Args:
        source: A Hub id, a folder, or a causal language model in memory.
        out: A new folder for the checkpoint. With None, nothing is written.
        data: Text to calibrate on. With None, the model samples its own.
        column: The column of `data` that holds the text.
        budget: Decoder FLOPs as a share of the dense decoder's. 0.75 by default.
        hold_budget: Make the model move its thresholds within each text, so that any text keeps the budget.
        preset: "retrofit" or "paper".
        capacity: For the paper preset, in place of a budget. 0.125 by default. A list has one for each routed layer.
        routing: Other `MoDConfig` fields, such as `{"keep_kv": False}`.
        calibrate: With False, only copy the weights. The result runs at budget 1.0 until it is fine-tuned.
        tokens: How many tokens to calibrate on. The default grows with the model's width.
        tokenizer: In place of the source's own.
        device: Where to calibrate. An accelerator by default, if there is one.
        dtype: What to calibrate in. It does not affect the saved weights.
        device_map: In place of `device`, for a model that does not fit on one.
        trust_remote_code: Whether the source's tokenizer may run its own code.
        seed: For sampled text and labels.
        push_to_hub: A repo to push `out` to. The right to write to it is checked before the work starts.
        private: Create that repo private, and refuse one that is public.
        revision: The branch to push to.
    """
    started = time.monotonic()
    if out is not None:
        check_free(Path(out))
    elif push_to_hub is not None:
        raise MoDError("push_to_hub needs an output folder. Give one, or call push_to_hub on the result.")
    repository = destination(push_to_hub, private, revision)
    if not calibrate:
        asked = {"data": data, "budget": None if budget == 1 else budget, "tokens": tokens, "dtype": dtype}
        asked |= {"device": device, "device-map": device_map}
        if unused := [name for name, value in asked.items() if value is not None]:
            raise MoDError(f"--{unused[0]} has no effect with --no-calibrate. Give it to `hf-mod finetune` instead.")
    pick_dtype(dtype, pick_device(device))
    check_text(data, column, tokens)
    origin = Source(source)
    config = _configure(origin, budget, preset, capacity, routing or {}, calibrate)
    config.hold_budget = bool(hold_budget)
    if tokenizer is None:
        tokenizer = find_tokenizer(source, trust_remote_code)
    text = None
    if data is not None:
        text = load_windows(
            data, column, load_tokenizer(source, tokenizer), config, window_length(config), FEWEST_TOKENS
        )
    if config.gate != "none" and not config.bypass_rank:
        note("The paper preset starts far from the dense model. It is meant for long training; retrofit is not.")
    if repository is not None:
        repository.open()

    with nullcontext() if out is None else staged(Path(out)) as folder, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        step = Step("convert", {"preset": preset, **(routing or {}), "calibrate": calibrate, "seed": seed})
        step.settings |= {"capacity": config.capacity, "trust_remote_code": trust_remote_code}
        step.settings |= {"hold_budget": config.hold_budget}
        if calibrate:
            step.set_data(data)
            dense = origin.load(device, dtype, device_map)
            model = attach_routing(dense, config)
            windows, held_out = calibration_windows(model, text, tokenizer, tokens, seed)
            fit_routing(model, windows, folder, seed)
            step.settings |= {"budget": config.budget, "column": column}
            step.settings |= {"tokens": windows.numel(), "dtype": dtype_name(dense.dtype)}
            step.checks["logit_difference"] = _compare(model, dense, windows[:1, :64])
            step.results = measure(model, windows[:CHECK_WINDOWS] if held_out is None else held_out)
            step.results["held_out"] = held_out is not None
            state = routing_state(model)
            del dense, model
            gc.collect()
        else:
            state = fresh_routing_state(config)
        if out is None or folder is None:
            model = attach_routing(origin.load(None if origin.model else "cpu", "auto"), config)
            model.load_state_dict(state, strict=False)
            model._conversion = step, origin.location, tokenizer  # what `push_to_hub` would read from a folder
            return model.requires_grad_(True)
        step.checks["identical_tensors"] = write_checkpoint(
            folder, backbone_tensors(origin), state, config, origin.generation_config()
        )
        if tokenizer is None:
            note("The source has no tokenizer, so none is saved. Commands that read text will need one.")
        else:
            tokenizer.save_pretrained(folder)
        load_model(folder, "cpu", "auto")  # refuses a checkpoint with anything missing
        parent = Parent(origin.location)
        parent.copy_licences(folder)
        step.origin, step.seconds = parent.metadata(), time.monotonic() - started
        record(folder, step, parent=None)
        write_card(folder, Path(out).name)
    if repository is not None:
        upload(Path(out), repository, retry_advice(out, repository))
    return load_model(out, "cpu", "auto")


def check_text(data: Data | None, column: str | None, tokens: int | None) -> None:
    if tokens is not None:
        check_count("--tokens", tokens, FEWEST_TOKENS)
    if data is not None:
        check_data(data, column=column)
    elif column is not None:
        raise MoDError("--column has no effect without --data.")


def _configure(
    source: Source,
    budget: float | None,
    preset: str,
    capacity: Capacity | None,
    routing: dict[str, Any],
    calibrate: bool,
) -> MoDConfig:
    check_routing_names(routing)
    check_amount(budget, capacity)
    amount = {"budget": budget} if calibrate else {"budget": 1.0, "budgets": [1.0]}
    return MoDConfig(
        text_config=source.config, preset=preset, capacity=capacity, source=source.name, **amount, **routing
    )


def calibration_windows(
    model: MoDForCausalLM, text: Windows | None, tokenizer: Any, tokens: int | None, seed: int
) -> tuple[Tensor, Tensor | None]:
    """Windows to calibrate on, spread over the text, and a few others to check on if there are any to spare."""
    wanted, length = tokens or default_tokens(model.config), window_length(model.config)
    if text is None:
        length = min(length, wanted)
        count = math.ceil(wanted / length)
        windows = sample_windows(model, tokenizer, count + min(count, CHECK_WINDOWS), length, seed)
        return windows[:count], windows[count:]
    count = math.ceil(wanted / len(text[0]))
    if len(text) < count:
        note(f"The text has {len(text) * len(text[0]):,} tokens. Calibration does better with {wanted:,}.")
    used = spaced(range(len(text)), count)
    spare = spaced(sorted(set(range(len(text))) - set(used)), CHECK_WINDOWS)
    return torch.stack([text[i] for i in used]), torch.stack([text[i] for i in spare]) if spare else None


@torch.no_grad()
def _compare(model: MoDForCausalLM, dense: PreTrainedModel, ids: Tensor) -> float:
    """How far the logits at budget 1.0 are from those of the source's own forward pass."""
    ids = ids.to(model.model.budget_table.thresholds.device)
    ours, theirs = model(ids, budget=1.0).logits.float(), dense(ids).logits.float()
    tolerance = max(1e-3, 8 * torch.finfo(dense.dtype).eps)
    if not (ours - theirs).norm() <= tolerance * theirs.norm():
        raise MoDError("With routing off, the converted model differs from its source. Please report this model.")
    return float((ours - theirs).abs().max())
