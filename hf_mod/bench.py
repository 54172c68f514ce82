"""Timing a routed model against the stock dense one, and against itself with routing off."""

import copy
import statistics
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hf_mod.arguments.checks import Capacity, check_count
from hf_mod.arguments.signatures import checked
from hf_mod.chat.look_ups import as_look_up
from hf_mod.chat.skimming import FELL_BACK, SKIMMED, TOO_SHORT, tally
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import check_vocabulary, load_tokenizer, load_windows
from hf_mod.checkpoint.views import stock_twin
from hf_mod.data import Data, Tokens, check_data, describe_data
from hf_mod.engines.cpu import engine as cpu_engine
from hf_mod.engines.plan import UnsupportedError
from hf_mod.evaluation.memory import peak_bytes, weight_bytes
from hf_mod.evaluation.timing import PHASES, Side, realised, reports_of, speedup, spread, take_turns, time_generation
from hf_mod.model.configuration_mod import AUTO, PromptBudget
from hf_mod.model.errors import MoDError
from hf_mod.model.kv_dtypes import kv_dtype_of
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.passes import skims
from hf_mod.model.question_pass import why_not_covered
from hf_mod.model.trace import Trace
from hf_mod.quantize import check_method, quantized

__all__ = ["bench"]

# Each is the first side's time over the second's.
RATIOS = {
    "speedup": ("stock", "routed"),
    "speedup_from_routing": ("dense", "routed"),
    "speedup_from_tuning": ("stock", "dense"),
    "speedup_over_float32": ("stock_float32", "routed"),
    "speedup_from_tuning_over_float32": ("stock_float32", "dense"),
    "share_of_memory_limit": ("memory", "dense"),
}
MOST_RUNS, LARGEST_BATCH = 1000, 4096
MEMORY_STEPS = 3  # memory is traced apart from the timing, over the prompt and the first few steps


@checked
def bench(
    model: Name | MoDForCausalLM,
    data: Data | None = None,
    *,
    column: str | None = None,
    budget: float | None = None,
    prompt_budget: PromptBudget | None = None,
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
    engine: str | None = None,
    kv_dtype: str | None = None,
    stock: bool = True,
    stock_float32: bool = True,
) -> dict[str, Any]:
    """Time "prefill", up to the first token, and "decode" on real text: `data`, or else Python's own documentation.

    The sides take turns on each of `runs` different passages: `stock` Transformers, this package with routing off
    ("dense"), and "routed". On a CPU there are two more: "memory" only reads the weights, and for a model in half
    precision, `stock_float32` adds the stock model in float32. Where only the prompt is routed, "routed" would decode
    as "dense" does, and so stops at the first token.
    Decode is the ordinary `generate()`, made to follow the passage. The realised budgets are those of the timed passes.
    By default a prompt has 512 tokens and 128 are decoded, or fewer if the model's context is short.
    At prompt budget "auto", a prompt has 1,536 tokens by default, and is a look-up: the passage with a fact in it, and
    a question on that. "skimming" then counts the timed prompts that were skimmed, and those that were not.
    `quantize` applies to this package's two sides; "stock" stays as it is.
    """
    check_method(quantize)
    config = routed_config(model, budget, capacity, prompt_budget)
    if config.is_quantized:
        raise MoDError(
            "Stock Transformers cannot run quantised weights. "
            f"Time the original checkpoint with --quantize {config.quantization or 'int8'}."
        )
    limit, skimming = config.max_position_embeddings, skims(config, budget, prompt_budget)
    prompt_tokens = min(1536 if skimming else 512, limit * 3 // 4) if prompt_tokens is None else prompt_tokens
    new_tokens = max(1, min(128, limit - prompt_tokens - 1)) if new_tokens is None else new_tokens
    check_count("--prompt-tokens", prompt_tokens)
    check_count("--new-tokens", new_tokens)
    check_count("--batch-size", batch_size, most=LARGEST_BATCH)
    check_count("--runs", runs, most=MOST_RUNS)
    if (length := prompt_tokens + new_tokens + 1) > limit:
        raise MoDError(f"The prompt and the new tokens come to {length}, and this model reads {limit}. Use fewer.")
    tokenizer = load_tokenizer(model, tokenizer)
    passages = load_passages(data, column, tokenizer, config, length, (runs + 1) * batch_size)
    if skimming:
        passages = torch.stack([as_look_up(passage, prompt_tokens, tokenizer) for passage in passages])
        check_vocabulary(int(passages.max()), config)

    loaded = routed_model(model, budget, device, dtype, hold_budget, capacity, engine, prompt_budget, kv_dtype)
    if loaded.config.prompt_budget == AUTO and not skimming:  # below budget 1.0, prompts follow the budget
        loaded.set_prompt_budget(None)
    loaded.generation_config = GenerationConfig()  # the checkpoint's own could ask for beams, or for another cache
    ours = loaded if quantize is None else quantized(loaded, quantize)
    twin = stock_twin(loaded)
    models = ({"stock": twin} if stock else {}) | {"dense": ours, "routed": ours}
    if stock_float32 and ours.device.type == "cpu" and loaded.dtype != torch.float32:
        models["stock_float32"] = copy.deepcopy(twin).float()
    sides = {name: side(each, prompt_tokens, dense=name == "dense") for name, each in models.items()}
    warm_up, *timed = passages.to(ours.device).split(batch_size)
    for time_passage in sides.values():
        time_passage(warm_up[:, : prompt_tokens + 4])
    turns, untimed = dict(sides), {}
    if ours.device.type == "cpu" and can_read_memory():
        turns["memory"] = partial(memory_limit, ours)
    if ours.config.budget == 1 and ours.config.prompt_budget not in (None, 1, AUTO):
        turns["routed"] = lambda passage: sides["routed"](passage[:, : prompt_tokens + 1])
        untimed["routed"] = [sides["routed"](warm_up)]  # for the size of its cache
    samples = take_turns(turns, timed)
    whole = samples | untimed
    routers, passes = (ours.model.routes, ours.model.prompt_routes, ours.model.question_router), Trace()
    passes.passes = [each for name in ("routed", "dense") for run in samples[name] for each in run["trace"].passes]
    return {
        **{phase: summarise(samples, phase, ours) for phase in PHASES},
        "cache_bytes": {name: int(statistics.mean(run["cache_bytes"] for run in whole[name])) for name in models},
        **_memory(models, sides, timed[0][:, : prompt_tokens + MEMORY_STEPS]),
        "routing_weight_bytes": sum(weight_bytes(each) for each in routers if each is not None),
        "engine": passes.engine,
        "fallback": passes.fallback,
        "budget": ours.config.target_budget(ours.config.budget),
        "prompt_budget": ours.config.prompt_budget,
        "skimming": _skimming(ours, samples["routed"]) if skimming else None,
        "data": "Python's documentation" if data is None else describe_data(data),
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "batch_size": batch_size,
        "runs": runs,
        "device": ours.device.type,
        "dtype": dtype_name(ours.dtype),
        "kv_dtype": dtype_name(kv_dtype_of(ours.model)),
        "quantize": quantize,
        "threads": torch.get_num_threads(),
    }


def _skimming(model: MoDForCausalLM, runs: list[dict[str, Any]]) -> dict[str, int] | None:
    reason = why_not_covered(model.model)
    unread = f"not skimmed, because {reason}" if reason else TOO_SHORT
    return tally(
        unread if not prompt.any() else FELL_BACK if report.decisions[:, row].all() else SKIMMED
        for report in reports_of(runs, "prefill")
        for row, prompt in enumerate(report.prompt)
    )


def side(model: PreTrainedModel, prompt_tokens: int, dense: bool = False) -> Side:
    """Times a stock or a routed model on a passage. `dense` turns routing off."""
    off = {"budget": 1.0} | ({"prompt_budget": 1.0} if getattr(model.config, "prompt_budget", None) else {})
    generate = partial(model.generate, **off) if dense else model.generate
    return partial(time_generation, generate, prompt_tokens=prompt_tokens, traced=isinstance(model, MoDForCausalLM))


def can_read_memory() -> bool:
    """The reading is a compiled kernel too."""
    if cpu_engine.unavailable():
        return False
    from hf_mod.engines.cpu.bandwidth import read_seconds  # Numba takes a second to import

    try:
        read_seconds([torch.zeros(1, device="cpu")])
    except UnsupportedError:
        return False
    return True


def memory_limit(model: MoDForCausalLM, passage: Tensor) -> dict[str, float]:
    """The side that only reads the weights of one dense decode step: the layers' and the head's."""
    from hf_mod.engines.cpu.bandwidth import read_seconds  # Numba takes a second to import

    layers = getattr(model.model.backbone, model.model.family.layers)
    weights = (*layers.parameters(), *model.lm_head.parameters())
    return {"decode": 1000 * read_seconds(w for w in weights if w.is_cpu and type(w) is torch.nn.Parameter)}


def summarise(samples: dict[str, list[dict[str, Any]]], phase: str, model: MoDForCausalLM) -> dict[str, Any]:
    """Times and ratios, as far as their sides were timed. Routing is only ever compared with the same engine."""
    timed = {name: runs for name, runs in samples.items() if phase in runs[0]}
    ratios = {name: pair for name, pair in RATIOS.items() if set(pair) <= set(timed)}
    return {
        **{f"{name}_ms": spread([run[phase] for run in runs]) for name, runs in timed.items()},
        **{name: speedup(timed[slow], timed[fast], phase) for name, (slow, fast) in ratios.items()},
        **(realised(timed["routed"], timed["dense"], phase, model.model.costs.head) if "routed" in timed else {}),
    }


def _memory(models: dict[str, Any], sides: dict[str, Side], opening: Tensor) -> dict[str, dict[str, Any]]:
    weights = {name: weight_bytes(model) for name, model in models.items()}
    working = {name: peak_bytes(partial(sides[name], opening), opening.device) for name in models}
    peaks = {name: None if peak is None else weights[name] + peak for name, peak in working.items()}
    return {"weight_bytes": weights, "peak_bytes": peaks}


def load_passages(
    data: Data | None, column: str | None, tokenizer: Any, config: Any, length: int, count: int
) -> Tensor:
    """[count, length], spread over the text. A short text is used more than once."""
    if data is None:
        if column is not None:
            raise MoDError("--column has no effect without --data.")
        windows = Tokens.from_ids(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]).windows(length)
    else:
        check_data(data, column=column)
        windows = load_windows(data, column, tokenizer, config, length)
    passages = windows.evenly(count)
    check_vocabulary(int(passages.max()), config)
    if passages.shape[1] < length:
        raise MoDError(
            f"The text has {passages.shape[1]} tokens, and one run needs {length}. "
            "Give more, or lower --prompt-tokens and --new-tokens."
        )
    return passages[torch.arange(count) % len(passages)]
