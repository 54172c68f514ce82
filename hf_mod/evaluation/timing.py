"""Timing `generate()` on real text, with several sides taking turns."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from hf_mod.model.kv_cache import cache_bytes
from hf_mod.model.report import RoutingReport
from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets
from hf_mod.terminal.progress import progress

PHASES = "prefill", "decode"
Side = Callable[[Tensor], dict[str, Any]]  # times one passage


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


def time_generation(
    generate: Callable[..., Any], passage: Tensor, prompt_tokens: int, traced: bool = False
) -> dict[str, Any]:
    """Milliseconds to the first token, and for each later one, if any. If `traced`, also a routed model's "trace"."""
    follow, prompt = _Follow(passage), passage[:, :prompt_tokens]
    trace = {"trace": Trace()} if traced else {}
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
        **trace,
    )
    first, *later = follow.times
    return {
        "prefill": 1000 * (first - start),
        **({"decode": 1000 * (later[-1] - first) / len(later)} if later else {}),
        "cache_bytes": cache_bytes(output.cache),
        **trace,
    }


def take_turns(sides: Mapping[str, Side], passages: Sequence[Tensor]) -> dict[str, list[dict[str, Any]]]:
    """Each side's figures for each passage. Another side goes first each time."""
    names, samples = list(sides), {name: list[dict[str, Any]]() for name in sides}
    with progress("Timing", len(names) * len(passages)) as advance:
        for run, passage in enumerate(passages):
            for name in names[run % len(names) :] + names[: run % len(names)]:
                samples[name].append(sides[name](passage))
                advance()
    return samples


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def speedup(slow: Sequence[dict[str, Any]], fast: Sequence[dict[str, Any]], phase: str) -> dict[str, float]:
    """It is taken within each run, where both sides had the same text and the same machine."""
    return spread([a[phase] / b[phase] for a, b in zip(slow, fast, strict=True)])


def reports_of(runs: Sequence[dict[str, Any]], phase: str) -> list[RoutingReport]:
    part = slice(1) if phase == "prefill" else slice(1, None)
    return [each.report() for run in runs for each in run["trace"].passes[part]]


def realised(
    routed: Sequence[dict[str, Any]], dense: Sequence[dict[str, Any]], phase: str, head_flops: float
) -> dict[str, float | None]:
    """The budgets that the `routed` side's passes realised, and its speed-up if time followed the whole model's FLOPs.

    The `dense` side's own FLOPs are the measure for that, since it too leaves out what no logit needs.
    """
    ours, theirs = reports_of(routed, phase), reports_of(dense, phase)
    fewer, more = (
        sum(float(r.flops.sum()) + r.deepening_flops + head_flops * len(r.flops) for r in side)
        for side in (ours, theirs)
    )
    return realised_budgets(ours) | {"ideal_speedup": more / fewer}
