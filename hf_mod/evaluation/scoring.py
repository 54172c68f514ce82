"""Scoring a routed model on windows of text, beside the dense one."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from hf_mod.checkpoint.devices import dtype_name
from hf_mod.data.samples import Samples
from hf_mod.evaluation.agreement import Agreement
from hf_mod.model.errors import MoDError
from hf_mod.model.kv_cache import cache_bytes
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.terminal.progress import track

LARGEST_LOSS = 700  # its exponential is still a float
LOGIT_ROWS = 128  # tokens at a time, so that a large vocabulary does not dominate memory

Predictor = Callable[[int], Tensor]  # the log-probabilities at `LOGIT_ROWS` scored places, from this one on


class Dense(NamedTuple):
    """The dense model's pass over one document."""

    predict: Predictor
    cache: Cache


@torch.no_grad()
def measure(
    model: MoDForCausalLM,
    samples: Samples,
    reference: PreTrainedModel | None = None,
    as_dense: Callable[[], AbstractContextManager[Any]] = nullcontext,
    show: bool = True,
) -> dict[str, Any]:
    """The figures of a model in `eval()` on the scored tokens of `samples`, whose prompts follow its prompt budget.

    If they hold several kinds of text, "kinds" has the main figures of each. `as_dense` takes the model's adapters off
    for its own dense pass.
    """
    config, kinds = model.config, defaultdict[str, Any](Counter)
    other = reference if reference is not None or config.from_scratch else model
    agreement = Agreement(model) if config.selection == "topk" and config.budget != 1 else None
    for document in track(list(samples.documents()), "Scoring", show):
        with as_dense():
            dense = None if other is None else dense_pass(other, document, routing_off=other is model)
        kinds[document.kinds[0]].update(score(model, document, dense, agreement))
    sums: Any = Counter()
    for part in kinds.values():
        sums.update(part)
    check_sums(model, sums, *kinds.values())
    count, predicted, head = len(samples), sums["predicted"], model.model.costs.head * sums["tokens"]
    by_kind = {kind: quality(part) for kind, part in kinds.items() if part["predicted"]}
    return {
        **quality(sums),
        "budget": config.target_budget(config.budget),
        "prompt_budget": config.prompt_budget if samples.prompt.any() else None,
        "hold_budget": config.hold_budget,
        "model_flop_share": (sums["flops"] + head) / (sums["dense_flops"] + head),
        "flops_per_token": (sums["flops"] + head) / sums["tokens"],
        "cache_bytes": sums["cache"] // count,
        "dense_cache_bytes": None if other is None else sums["dense_cache"] // count,
        "causal_prediction": agreement and agreement.figures(sums["loss"] / predicted, sums["topk_loss"] / predicted),
        "method": method(samples),
        "windows": count,
        "length": samples.length,
        "dtype": dtype_name(model.dtype),
        **({"kinds": by_kind} if len(by_kind) > 1 else {}),
    }


def check_sums(model: MoDForCausalLM, sums: Any, *parts: Any) -> None:
    if not all(part["loss"] + part["dense_loss"] <= LARGEST_LOSS * part["predicted"] for part in (sums, *parts)):
        raise MoDError(
            f"The model's perplexity is not finite in {dtype_name(model.dtype)}. Check its weights or dtype."
        )
    if not sums["predicted"]:
        raise MoDError("The windows that were picked hold no answer to score. Use more windows, or --loss-on all.")


def method(samples: Samples) -> str:
    """How the text is packed and which tokens are scored. Perplexities compare only where this is the same."""
    documents, scored = int((samples.real & (samples.positions == 0)).sum()), int(samples.scored.sum())
    packing = f"The windows hold {documents} documents, which are kept apart."
    if documents == len(samples):
        packing = "Each window is one stretch of text, with any documents in it joined."
    which = "the answers alone"
    if samples.prompt.any():
        which = "the last answer of each chat or row, or the last quarter of plain text"
    elif scored == samples.tokens - documents:
        which = "all but each document's first"
    return f"{packing} {scored:,} tokens are scored: {which}."


def quality(sums: Any) -> dict[str, Any]:
    predicted, prompt_flops = sums["predicted"], sums["dense_prompt_flops"]
    comparisons = {
        "dense_perplexity": math.exp(sums["dense_loss"] / predicted),
        "perplexity_ratio": math.exp((sums["loss"] - sums["dense_loss"]) / predicted),
        "kl": sums["kl"] / predicted,
        "top1_agreement": sums["agreed"] / predicted,
    }
    return {
        "perplexity": math.exp(sums["loss"] / predicted),
        "loss": sums["loss"] / predicted,
        **(comparisons if "dense_cache" in sums else dict.fromkeys(comparisons)),
        "realised_budget": sums["flops"] / sums["dense_flops"],
        "realised_prompt_budget": sums["prompt_flops"] / prompt_flops if prompt_flops else None,
        "scored_tokens": predicted,
    }


def _places(document: Samples, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its ids, and the places whose predictions are scored."""
    return document.ids.to(device), document.scored[0, 1:].nonzero()[:, 0].to(device)


def dense_pass(model: PreTrainedModel, document: Samples, routing_off: bool, reused: bool = False) -> Dense:
    """If it is to be `reused`, it keeps its predictions."""
    ids, places = _places(document, getattr(model, "device", document.ids.device))
    if isinstance(model, MoDForCausalLM):
        output = _decode(model, ids, use_cache=True, budget=1.0 if routing_off else None)
    else:  # a stock model's head may do more than multiply
        output = model(ids, use_cache=True, logits_to_keep=places)
    predict = _predictor(model, output, places)
    return Dense(cache(predict) if reused else predict, output.cache)


def score(
    model: MoDForCausalLM, document: Samples, dense: Dense | None, agreement: Agreement | None = None
) -> Counter[str]:
    """The sums over one document."""
    sums: Any = Counter()
    ids, places = _places(document, model.device)
    prompt = int(document.prompt.sum()) or None
    routed = _decode(model, ids, use_cache=True, output_routing=True, prompt_length=prompt)
    report, ours = routed.routing, _predictor(model, routed, places)
    sums.update(tokens=document.length, predicted=len(places), cache=cache_bytes(routed.cache))
    for name, flops in (("flops", report.flops), ("dense_flops", report.dense_flops)):
        sums.update(
            {name: float(flops.sum()), name.replace("flops", "prompt_flops"): float(flops[report.prompt].sum())}
        )
    if dense is not None:  # it may have been widened for its accuracy, which is no saving of ours
        sums.update(dense_cache=cache_bytes(dense.cache, model.model.backbone_dtype()))
    if agreement is not None:
        ahead = _decode(model, ids, routing="topk", output_routing=True)
        agreement.add(report, ahead.routing)
    for start in range(0, len(places), LOGIT_ROWS):
        predicted, targets = ours(start), ids[0, places[start : start + LOGIT_ROWS] + 1, None]
        sums.update(loss=-float(predicted.gather(1, targets).sum()))
        if agreement is not None:
            sums.update(topk_loss=-float(_predictor(model, ahead, places)(start).gather(1, targets).sum()))
        if dense is not None:
            expected = dense.predict(start).to(predicted.device)
            sums.update(
                dense_loss=-float(expected.gather(1, targets).sum()),
                kl=float((expected.exp() * (expected - predicted)).sum()),
                agreed=int((predicted.argmax(-1) == expected.argmax(-1)).sum()),
            )
    return sums


def _decode(model: MoDForCausalLM, ids: Tensor, **options: Any) -> Any:
    """Unlike a call of the decoder, this keeps an engine's float32."""
    return model.model.decode(model.model.batch(ids), **options)


def _predictor(model: PreTrainedModel, output: Any, places: Tensor) -> Predictor:
    """From a routed model's decoder, or from a whole stock model."""
    if isinstance(model, MoDForCausalLM):
        states = output.last_hidden_state[0, places]
        return lambda start: model.head(states[start : start + LOGIT_ROWS]).float().log_softmax(-1)
    return lambda start: output.logits[0, start : start + LOGIT_ROWS].float().log_softmax(-1)
