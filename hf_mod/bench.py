"""Timing a routed model against the stock dense one, and against itself with routing off."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from hf_mod.checkpoint.arguments import Capacity, check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import load_tokenizer, load_windows
from hf_mod.data import Data, Tokens, check_data, describe_data
from hf_mod.memory import peak_bytes, weight_bytes
from hf_mod.model.cache import cache_bytes
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import progress
from hf_mod.quantize import check_method, quantized

__all__ = ["bench"]

SIDES = "stock", "dense", "routed"
MEMORY_STEPS = 3  # memory is traced apart from the timing, over the prompt and the first few steps


def bench(
    model: Name | MoDForCausalLM,
    data: Data | None = None,
    *,
    column: str | None = None,
    budget: float | None = None,
    capacity: Capacity | None = None,
    hold_budget: bool | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    batch_size: int = 1,
    runs: int = 7,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> dict[str, Any]:
    """Time prefill and decode on real text: `data`, or else Python's own documentation.

    Three sides take turns on each of `runs` different passages: "stock" Transformers, this package at budget 1.0
    ("dense"), and "routed". Decode is the ordinary `generate()`, made to follow the passage.
    By default a prompt has 512 tokens and 128 are decoded, or fewer if the model's context is short.
    `quantize` applies to this package's two sides; "stock" stays as it is.
    """
    check_method(quantize)
    config = routed_config(model, budget, capacity)
    limit = config.max_position_embeddings
    prompt_tokens = min(512, limit * 3 // 4) if prompt_tokens is None else prompt_tokens
    new_tokens = max(1, min(128, limit - prompt_tokens - 1)) if new_tokens is None else new_tokens
    counts = {"--prompt-tokens": prompt_tokens, "--new-tokens": new_tokens, "--batch-size": batch_size, "--runs": runs}
    for name, value in counts.items():
        check_count(name, value)
    if (length := prompt_tokens + new_tokens + 1) > limit:
        raise MoDError(f"The prompt and the new tokens come to {length}, and this model reads {limit}. Use fewer.")
    passages = _passages(data, column, load_tokenizer(model, tokenizer), config, length, (runs + 1) * batch_size)

    with routed_model(model, budget, device, dtype, hold_budget, capacity) as routed:
        stock, routed = stock_twin(routed), routed if quantize is None else quantized(routed, quantize)
        generators = dict(
            zip(SIDES, (stock.generate, partial(routed.generate, budget=1.0), routed.generate), strict=True)
        )
        warm_up, *timed = passages.to(routed.device).split(batch_size)
        samples: dict[str, list[dict[str, float]]] = {side: [] for side in SIDES}
        with progress("Timing", len(SIDES) * runs) as advance:
            for generate in generators.values():
                time_generation(generate, warm_up[:, : prompt_tokens + 4], prompt_tokens)
            for run, passage in enumerate(timed):
                for side in SIDES[run % 3 :] + SIDES[: run % 3]:
                    samples[side].append(time_generation(generators[side], passage, prompt_tokens))
                    advance()
        costs = _costs(routed, timed, prompt_tokens)
        weights = dict(zip(SIDES, map(weight_bytes, (stock, routed, routed)), strict=True))
        opening = timed[0][:, : prompt_tokens + MEMORY_STEPS]
        working = {
            side: peak_bytes(partial(time_generation, generate, opening, prompt_tokens), routed.device)
            for side, generate in generators.items()
        }
        return {
            **{phase: _summarise(samples, phase) | costs[phase] for phase in ("prefill", "decode")},
            "cache_bytes": {side: int(statistics.mean(s["cache_bytes"] for s in samples[side])) for side in SIDES},
            "weight_bytes": weights,
            "peak_bytes": {side: None if peak is None else weights[side] + peak for side, peak in working.items()},
            "budget": routed.config.target_budget(routed.config.budget),
            "data": "Python's documentation" if data is None else describe_data(data),
            "prompt_tokens": prompt_tokens,
            "new_tokens": new_tokens,
            "batch_size": batch_size,
            "runs": runs,
            "device": routed.device.type,
            "dtype": dtype_name(routed.dtype),
            "quantize": quantize,
            "threads": torch.get_num_threads(),
        }


def _passages(data: Data | None, column: str | None, tokenizer: Any, config: Any, length: int, count: int) -> Tensor:
    """[count, length], spread over the text. A short text is used more than once."""
    if data is None:
        if column is not None:
            raise MoDError("--column has no effect without --data.")
        windows = Tokens.from_ids(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]).windows(length)
    else:
        check_data(data, column=column)
        windows = load_windows(data, column, tokenizer, config, length)
    passages = windows.evenly(count)
    if passages.shape[1] < length:
        raise MoDError(
            f"The text has {passages.shape[1]} tokens, and one run needs {length}. "
            "Give more, or lower --prompt-tokens and --new-tokens."
        )
    return passages[torch.arange(count) % len(passages)]


def stock_twin(model: MoDForCausalLM) -> PreTrainedModel:
    """Transformers' own model for the backbone, sharing its weights."""
    backbone = model.model.backbone
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(copy.deepcopy(backbone.config), trust_remote_code=False)
    setattr(stock, stock.base_model_prefix, backbone)
    stock.lm_head, stock.generation_config = model.lm_head, model.generation_config
    return stock.eval()


class _Follow(LogitsProcessor):
    """Makes `generate` write the passage, and notes when each step ends. A model left to loop skips at another rate."""

    def __init__(self, passage: Tensor) -> None:
        self.passage, self.times = passage, list[float]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(_now(scores.device))
        return scores.scatter_(1, self.passage[:, input_ids.shape[1], None], torch.inf)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_generation(generate: Callable[..., Any], passage: Tensor, prompt_tokens: int) -> dict[str, float]:
    """Milliseconds for the prompt, and for each later step."""
    follow, prompt = _Follow(passage), passage[:, :prompt_tokens]
    start = _now(passage.device)
    output = generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=passage.shape[1] - prompt_tokens,
        logits_processor=LogitsProcessorList([follow]),
        do_sample=False,
        num_beams=1,
        use_cache=True,
        eos_token_id=None,
        pad_token_id=0,
        return_dict_in_generate=True,
    )
    first, *_, last = follow.times
    return {
        "prefill": 1000 * (first - start),
        "decode": 1000 * (last - first) / (len(follow.times) - 1),
        "cache_bytes": cache_bytes(output.cache),
    }


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _summarise(samples: dict[str, list[dict[str, float]]], phase: str) -> dict[str, Any]:
    """A speed-up is taken within each run, where both sides had the same text and the same machine."""
    times = {side: [sample[phase] for sample in samples[side]] for side in SIDES}

    def ratios(slow: str, fast: str) -> dict[str, float]:
        return spread([a / b for a, b in zip(times[slow], times[fast], strict=True)])

    return {
        **{f"{side}_ms": spread(times[side]) for side in SIDES},
        "speedup": ratios("stock", "routed"),
        "speedup_from_routing": ratios("dense", "routed"),
        "speedup_from_tuning": ratios("stock", "dense"),
    }


@torch.no_grad()
def _costs(model: MoDForCausalLM, passages: list[Tensor], prompt_tokens: int) -> dict[str, dict[str, float]]:
    """For each phase, the realised budget, and the speed-up if time followed the whole model's FLOPs."""
    routed: Any = Counter()
    dense: Any = Counter()
    heads: Any = Counter()
    for ids in torch.cat(passages)[:, :-1].split(1):
        report = model.model(ids, use_cache=False, output_routing=True).routing
        for sums, flops in ((routed, report.flops[0]), (dense, report.dense_flops[0])):
            sums.update(prefill=float(flops[:prompt_tokens].sum()), decode=float(flops[prompt_tokens:].sum()))
        heads.update(prefill=model.model.costs.head, decode=model.model.costs.head * (ids.shape[1] - prompt_tokens))
    return {
        phase: {
            "realised_budget": routed[phase] / dense[phase],
            "ideal_speedup": (dense[phase] + heads[phase]) / (routed[phase] + heads[phase]),
        }
        for phase in dense
    }
