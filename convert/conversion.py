"""The converter: check the request, calibrate, write, and check the result."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mod.checkpoint.arguments import FEWEST_TOKENS, Capacity, check_count
from hf_mod.checkpoint.devices import dtype_name, pick_device, pick_dtype
from hf_mod.checkpoint.loading import open_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.recipe import Step
from hf_mod.checkpoint.staging import check_free, staged
from hf_mod.checkpoint.text import (
    check_text,
    load_windows,
    missing_tokenizer,
    window_length,
)
from hf_mod.checkpoint.writing import routing_state
from hf_mod.convert.calibration import calibrate as fit_routing
from hf_mod.convert.checking import check_routed
from hf_mod.convert.output import Output
from hf_mod.convert.rehearsal import use_engine
from hf_mod.convert.request import configure, refuse_without_calibration
from hf_mod.convert.sampling import CHECK_WINDOWS, calibration_windows, default_tokens
from hf_mod.convert.source import Source, attach_routing, without_backbone
from hf_mod.data import Data
from hf_mod.data.samples import Samples
from hf_mod.evaluate import measure
from hf_mod.hub.upload import destination, retry_advice, upload
from hf_mod.model.choice import check_engine
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import note


def convert(
    source: Name | torch.nn.Module,
    out: Name | None = None,
    *,
    subfolder: str | None = None,
    source_revision: str | None = None,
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
    engine: str = "auto",
    trust_remote_code: bool = False,
    seed: int = 0,
    push_to_hub: str | None = None,
    private: bool = False,
    revision: str | None = None,
    load: bool = True,
) -> Any:
    """Give a dense model routers, and return the `MoDForCausalLM` in the source's dtype. The source is left unchanged.

    Args:
        source: A Hub id, a folder, or a causal language model in memory. A PEFT adapter is merged.
        out: A new folder for the checkpoint. With None, nothing is written.
        subfolder: The folder inside the source that holds the model.
        source_revision: The branch, tag or commit of a source on the Hub.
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
        engine: "auto", "torch", "cpu" or "cuda", for the passes without gradients. The result does not keep it.
        trust_remote_code: Whether the source's tokenizer may run its own code.
        seed: For sampled text and labels.
        push_to_hub: A repo to push `out` to. The right to write to it is checked before the work starts.
        private: Create that repo private, and refuse one that is public.
        revision: The branch to push to.
        load: With False, return None and leave the result in `out`, which may be larger than memory.
    """
    started = time.monotonic()
    if out is not None:
        check_free(Path(out))
    elif push_to_hub is not None:
        raise MoDError("push_to_hub needs an output folder. Give one, or call push_to_hub on the result.")
    elif not load:
        raise MoDError("load=False needs an output folder, or the result would be lost.")
    repository = destination(push_to_hub, private, revision)
    check_engine(engine)
    if not calibrate:
        lower, named = None if budget == 1 else budget, None if engine == "auto" else engine
        refuse_without_calibration(
            data=data, budget=lower, tokens=tokens, dtype=dtype, device=device, device_map=device_map, engine=named
        )
    pick_dtype(dtype, pick_device(device))
    if tokens is not None:
        check_count("--tokens", tokens, FEWEST_TOKENS)
    check_text(data, column)
    origin = Source(source, subfolder, source_revision)
    config = configure(origin, budget, preset, capacity, routing or {}, calibrate)
    config.hold_budget = bool(hold_budget)
    tokenizer = origin.tokenizer(trust_remote_code) if tokenizer is None else tokenizer
    text = None
    if data is not None:
        if tokenizer is None:
            raise missing_tokenizer(origin.model or origin.label)
        wanted = tokens or default_tokens(config)
        text = load_windows(data, column, tokenizer, config, window_length(config), to_learn=True, sample=wanted)
    if config.gate != "none" and not config.bypass_rank:
        note("The paper preset starts far from the dense model. It is meant for long training; retrofit is not.")
    if repository is not None:
        repository.open()

    step = Step("convert", {"preset": preset, **(routing or {}), "calibrate": calibrate, "seed": seed})
    step.settings |= {"capacity": config.capacity, "trust_remote_code": trust_remote_code}
    step.settings |= {"hold_budget": config.hold_budget, "subfolder": subfolder, "source_revision": source_revision}
    with nullcontext() if out is None else staged(Path(out)) as folder, torch.random.fork_rng(devices=[]):
        _open(origin, config, step, rehearse=calibrate or out is None)
        torch.default_generator.manual_seed(seed)
        if calibrate:
            step.set_data(data)
            step.settings |= {"budget": config.budget, "column": column}
            sample = partial(calibration_windows, text=text, tokenizer=tokenizer, tokens=tokens, seed=seed)
            dense = origin.load(device, dtype, device_map)
            state = _calibrated_routing(dense, config, sample, folder, seed, engine, step)
            del dense
            gc.collect()
        else:
            state = routing_state(without_backbone(config))
        output = Output(origin, config, state, tokenizer, step)
        if out is None or folder is None:
            return output.in_memory()
        output.write(folder, Path(out).name, started)
    if repository is not None:
        upload(Path(out), repository, retry_advice(out, repository))
    return open_model(out, "cpu", "auto")[0] if load else None


def _open(source: Source, config: MoDConfig, step: Step, rehearse: bool) -> None:
    """Read the source, and bring `config` in line with it. To `rehearse` is to check the result before it exists."""
    source.open()
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = source.weights.tied
    step.checks |= {"remarks": source.remarks, "source_loads_by_name": source.loads_by_name}
    step.checks |= {"adapter_merged": True} if source.adapted else {}
    if rehearse:
        step.checks["logit_difference"] = check_routed(source.expected, config, source.weights.routed())


def _calibrated_routing(
    dense: PreTrainedModel,
    config: MoDConfig,
    sample: Callable[[MoDForCausalLM], tuple[Tensor, Tensor | None]],
    scratch: Path | None,
    seed: int,
    engine: str,
    step: Step,
) -> dict[str, Tensor]:
    """Fit routing to the dense model, and note in `step` how well it does."""
    model = attach_routing(dense, config)
    use_engine(model, engine)
    windows, held_out = sample(model)
    fit_routing(model, windows, scratch, seed)
    step.settings |= {"tokens": windows.numel(), "dtype": dtype_name(dense.dtype)}
    checked = Samples.plain(windows[:CHECK_WINDOWS] if held_out is None else held_out)
    step.results = measure(model, checked.without_prompts())
    step.results["held_out"] = held_out is not None
    return routing_state(model)
