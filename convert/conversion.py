"""The converter: check the request, calibrate, write, and check the result."""

import gc
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from hf_mod.calibration.mixing import MIX, check_mix
from hf_mod.calibration.resource_check import held_in
from hf_mod.calibration.resource_estimate import Sizes, conversion
from hf_mod.calibration.sampling import default_tokens
from hf_mod.calibration.workspace import beside, folder_beside, temporary
from hf_mod.checkpoint.arguments import FEWEST_TOKENS, Capacity, check_count
from hf_mod.checkpoint.devices import pick_device, pick_dtype
from hf_mod.checkpoint.loading import open_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.recipe import Step
from hf_mod.checkpoint.source.model import Source
from hf_mod.checkpoint.source.parity import check_routed
from hf_mod.checkpoint.staging import check_free, staged
from hf_mod.checkpoint.text import (
    check_enough,
    check_text,
    load_text,
    missing_tokenizer,
    window_length,
)
from hf_mod.checkpoint.wrapping import without_backbone
from hf_mod.checkpoint.writing import routing_state
from hf_mod.convert.job import Job
from hf_mod.convert.options import configure, refuse_without_calibration
from hf_mod.convert.output import Output
from hf_mod.data import Data
from hf_mod.hub.upload import destination, retry_advice, upload
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.engine_registry import check_engine
from hf_mod.model.errors import MoDError
from hf_mod.terminal.progress import note


def convert(
    source: Name | torch.nn.Module,
    out: Name | None = None,
    *,
    subfolder: str | None = None,
    source_revision: str | None = None,
    data: Data | None = None,
    column: str | None = None,
    budget: float | None = None,
    prompt_budget: float | None = None,
    hold_budget: bool = False,
    preset: str = "retrofit",
    capacity: Capacity | None = None,
    routing: dict[str, Any] | None = None,
    calibrate: bool = True,
    tokens: int | None = None,
    length: int | None = None,
    mix: float | None = None,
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
    dry_run: bool = False,
) -> Any:
    """Give a dense model routers, and return the `MoDForCausalLM` in the source's dtype. The source is left unchanged.

    Args:
        source: A Hub id, a folder, or a causal language model in memory. A PEFT adapter is merged.
        out: A new folder for the checkpoint. With None, nothing is written. An interrupted calibration leaves its
            progress in `OUT.calibration`, and the same call goes on from there.
        subfolder: The folder inside the source that holds the model.
        source_revision: The branch, tag or commit of a source on the Hub.
        data: Text to calibrate on. With None, only synthetic text is used, which is made without a network.
        column: The column of `data` that holds the text.
        budget: Decoder FLOPs as a share of the dense decoder's. 0.75 by default, or 1.0 beside a `prompt_budget`.
        prompt_budget: The same for a prompt's tokens, which get routers of their own.
        hold_budget: Make the model move its thresholds within each text, so that any text keeps the budget.
        preset: "retrofit" or "paper".
        capacity: For the paper preset, in place of a budget. 0.125 by default. A list has one for each routed layer.
        routing: Other `MoDConfig` fields, such as `{"keep_kv": False}`.
        calibrate: With False, only copy the weights. The result runs at budget 1.0 until it is fine-tuned.
        tokens: How many tokens to calibrate on. The default grows with the model's width.
        length: The tokens in a window of that text. 512 by default.
        mix: The share of synthetic text in it. 0.6 by default.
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
        dry_run: Only print the memory and disk to expect, refuse what cannot fit, and return None.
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
            data=data, budget=lower, prompt_budget=prompt_budget, tokens=tokens, length=length, mix=mix
        )
        refuse_without_calibration(dtype=dtype, device=device, device_map=device_map, engine=named)
    pick_dtype(dtype, pick_device(device))
    if tokens is not None:
        check_count("--tokens", tokens, FEWEST_TOKENS)
    check_text(data, column)
    check_mix(MIX if mix is None else mix, data is not None)
    if data is None and mix not in (None, 1):
        raise MoDError("--mix has no effect without --data: all of the text is then varied.")
    origin = Source(source, subfolder, source_revision)
    config = configure(origin, budget, prompt_budget, preset, capacity, routing or {}, calibrate)
    if hold_budget and not config.has_routes:
        raise MoDError("--hold-budget holds --budget, which is 1.0 here. Give a lower one, or leave it out.")
    config.hold_budget = bool(hold_budget)
    tokens, length = tokens or default_tokens(config), window_length(config, length)
    mix = 1.0 if data is None else MIX if mix is None else mix
    _check_resources(origin, config, out, (tokens if calibrate else None, length, mix), device, dtype, device_map)
    if dry_run:
        return None
    tokenizer = origin.tokenizer(trust_remote_code) if tokenizer is None else tokenizer
    text = None
    if data is not None:
        if tokenizer is None:
            raise missing_tokenizer(origin.model or origin.label)
        text = load_text(data, column, tokenizer, config, sample=tokens)
        check_enough(len(text))
    if config.gate != "none" and not config.bypass_rank:
        note("The paper preset starts far from the dense model. It is meant for long training; retrofit is not.")
    if repository is not None:
        repository.open()

    step = Step("convert", {"preset": preset, **(routing or {}), "calibrate": calibrate, "seed": seed})
    step.settings |= {"capacity": config.capacity, "trust_remote_code": trust_remote_code}
    step.settings |= {"hold_budget": config.hold_budget, "subfolder": subfolder, "source_revision": source_revision}
    staging = nullcontext() if out is None else staged(Path(out))
    with staging as folder, torch.random.fork_rng(devices=[]):
        _open(origin, config, step, rehearse=calibrate or out is None)
        torch.default_generator.manual_seed(seed)
        if calibrate:
            step.set_data(data)
            step.settings |= {"budget": config.budget, "prompt_budget": prompt_budget, "column": column}
            job = Job(text, tokenizer, tokens, length, mix, seed)
            with temporary(None) if out is None else beside(Path(out)) as work:
                state = job.run(
                    origin.load(device, dtype, device_map), origin.expected.logits, config, engine, work, step
                )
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


def _check_resources(
    source: Source, config: MoDConfig, out: Name | None, text: tuple[Any, ...], device: Any, dtype: Any, device_map: Any
) -> None:
    """`text` has the tokens, their windows' length and the mix."""
    device = pick_device(device) if device or source.model is None else source.model.device
    resources = conversion(Sizes(config, device, pick_dtype(dtype, device)), *text)
    folder = Path(tempfile.gettempdir()) if out is None else folder_beside(Path(out))
    advice = "Try --dtype bfloat16, --device-map auto or fewer --tokens. --no-calibrate needs little."
    unsure = device_map is not None or source.model is not None  # it has more devices, or holds its weights already
    resources.check(folder, advice, spread=unsure, held=0 if out is None else held_in(folder))


def _open(source: Source, config: MoDConfig, step: Step, rehearse: bool) -> None:
    """Read the source, and bring `config` in line with it. To `rehearse` is to check the result before it exists."""
    source.open()
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = source.weights.tied
    step.checks |= {"remarks": source.remarks, "source_loads_by_name": source.loads_by_name}
    step.checks |= {"adapter_merged": True} if source.adapted else {}
    if rehearse:
        step.checks["logit_difference"] = check_routed(source.expected, config, source.weights.routed())
