"""Quality and cost of a routed model on some text, beside the dense model's."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mod.agreement import Agreement
from hf_mod.checkpoint.arguments import LOSS_ON, PACKINGS, Capacity, check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.loading import engine_for, load_model, routed_model
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.text import load_text, load_tokenizer, window_length
from hf_mod.data import Data, Tokens, check_data, describe_data
from hf_mod.data.samples import Samples, has_answers
from hf_mod.data.tokens import even_places
from hf_mod.model.cache import cache_bytes
from hf_mod.model.errors import MoDError, check_choice
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import note, track
from hf_mod.quantize import check_method, quantized

__all__ = ["evaluate"]

LARGEST_LOSS = 700  # its exponential is still a float
LOGIT_ROWS = 128  # tokens at a time, so that a large vocabulary does not dominate memory


def evaluate(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    column: str | None = None,
    packing: str | None = None,
    loss_on: str | None = None,
    budget: float | None = None,
    prompt_budget: float | None = None,
    capacity: Capacity | None = None,
    hold_budget: bool | None = None,
    reference: Name | None = None,
    windows: int = 32,
    length: int | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    engine: str | None = None,
) -> dict[str, Any]:
    """Score evenly spaced `windows` of `length` tokens (512 by default) under causal routing.

    With a prompt budget, only answers are scored: each chat's or row's last one, or the last quarter of a window of
    plain text. The model's own prompt budget applies unless a `budget` or a `capacity` is given alone. Without one,
    `packing` is "joined" and `loss_on` is "all" by default.

    The dense side is `reference`, or else the original: the model's own backbone with routing off, or its source if
    the backbone has been trained. It is never quantised. A model that was trained from scratch has no original, so
    without a `reference` its comparisons are None. A top-k model's figures include "causal_prediction".
    """
    check_count("The number of windows", windows)
    check_method(quantize)
    config = routed_config(model, budget, capacity)
    if prompt_budget is None and budget is None and capacity is None:
        prompt_budget = config.prompt_budget
    config.check_prompt_budget(prompt_budget)
    prompts = prompt_budget is not None
    loss_on = ("answers" if prompts else "all") if loss_on is None else loss_on
    check_choice("--loss-on", loss_on, LOSS_ON)
    if packing is not None:
        check_choice("--packing", packing, PACKINGS)
    if prompts and loss_on == "all":
        raise MoDError("With a prompt budget, only answers can be scored. Leave out --loss-on all, or give --budget.")
    check_data(data, column=column)
    found = find_dense(model.name_or_path or None if isinstance(model, MoDForCausalLM) else model, config, reference)
    length = window_length(config, length)
    text = load_text(data, column, load_tokenizer(model, tokenizer), config)
    packing = packing or ("apart" if prompts and has_answers(text) else "joined")
    chosen = _windows(text, length, windows, packing, loss_on, prompts)
    routed = routed_model(model, budget, device, dtype, hold_budget, capacity, engine)
    routed.set_prompt_budget(prompt_budget)
    exact = engine_for(routed, routed.model.engine) == "cpu"  # then the reference needs float32's accuracy too
    dense = None if found is None else load_model(found, routed.device, torch.float32 if exact else routed.dtype)
    if quantize is not None:
        dense, routed = routed if dense is None and not config.from_scratch else dense, quantized(routed, quantize)
    if reference is None and isinstance(dense, MoDForCausalLM):  # an adapter's base, or the unquantised model
        dense.set_budget(1.0)
    figures = measure(routed, chosen, dense)
    if prompt_budget not in (None, 1) and figures["realised_prompt_budget"] is None:
        note(f"No prompt is longer than the {config.prompt_tail} tokens that always run dense, so none was routed.")
    name = None if found is None else public_name(found)
    figures |= {"data": describe_data(data), "packing": packing, "loss_on": loss_on}
    return figures | {"reference": name, "quantize": quantize}


def _windows(text: Tokens, length: int, count: int, packing: str, loss_on: str, prompts: bool) -> Samples:
    """With `prompts`, joined windows are cut into a prompt and an answer whatever they hold."""
    apart = packing == "apart"
    packed = text.packed(length, apart=apart, answers_only=loss_on == "answers" and (apart or not prompts))
    chosen = [packed[index] for index in even_places(len(packed), count)]
    return Samples.from_examples(chosen) if prompts else Samples.as_marked(chosen)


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
        kinds[document.kinds[0]].update(_score(model, document, other, as_dense, agreement))
    sums: Any = Counter()
    for part in kinds.values():
        sums.update(part)
    if not all(part["loss"] + part["dense_loss"] <= LARGEST_LOSS * part["predicted"] for part in kinds.values()):
        raise MoDError(
            f"The model's perplexity is not finite in {dtype_name(model.dtype)}. Check its weights or dtype."
        )
    if not sums["predicted"]:
        raise MoDError("The windows that were picked hold no answer to score. Use more windows, or --loss-on all.")
    count, predicted, head = len(samples), sums["predicted"], model.model.costs.head * sums["tokens"]
    by_kind = {kind: _quality(part) for kind, part in kinds.items() if part["predicted"]}
    return {
        **_quality(sums),
        "budget": config.target_budget(config.budget),
        "prompt_budget": config.prompt_budget if samples.prompt.any() else None,
        "hold_budget": config.hold_budget,
        "model_flop_share": (sums["flops"] + head) / (sums["dense_flops"] + head),
        "flops_per_token": (sums["flops"] + head) / sums["tokens"],
        "cache_bytes": sums["cache"] // count,
        "dense_cache_bytes": None if other is None else sums["dense_cache"] // count,
        "causal_prediction": agreement and agreement.figures(sums["loss"] / predicted, sums["topk_loss"] / predicted),
        "windows": count,
        "length": samples.length,
        "dtype": dtype_name(model.dtype),
        **({"kinds": by_kind} if len(by_kind) > 1 else {}),
    }


def _quality(sums: Any) -> dict[str, Any]:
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


def _score(
    model: MoDForCausalLM,
    document: Samples,
    other: PreTrainedModel | None,
    as_dense: Callable[[], AbstractContextManager[Any]],
    agreement: Agreement | None,
) -> Counter[str]:
    """The sums over one document. `other` is the dense side: the model itself, another one, or none."""
    sums: Any = Counter()
    ids, places = document.ids.to(model.device), document.scored[0, 1:].nonzero()[:, 0].to(model.device)
    prompt = int(document.prompt.sum()) or None
    routed = _decode(model, ids, use_cache=True, output_routing=True, prompt_length=prompt)
    report, ours = routed.routing, _predictor(model, routed, places)
    sums.update(tokens=document.length, predicted=len(places), cache=cache_bytes(routed.cache))
    for name, flops in (("flops", report.flops), ("dense_flops", report.dense_flops)):
        sums.update(
            {name: float(flops.sum()), name.replace("flops", "prompt_flops"): float(flops[report.prompt].sum())}
        )
    if other is not None:
        with as_dense():
            if isinstance(other, MoDForCausalLM):
                dense = _decode(other, ids, use_cache=True, budget=1.0 if other is model else None)
            else:  # a stock model's head may do more than multiply
                dense = other(ids, use_cache=True, logits_to_keep=places)
        theirs = _predictor(other, dense, places)
        sums.update(dense_cache=cache_bytes(dense.cache))
    if agreement is not None:
        ahead = _decode(model, ids, routing="topk", output_routing=True)
        agreement.add(report, ahead.routing)
    for start in range(0, len(places), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        predicted, targets = ours(rows), ids[0, places[rows] + 1, None]
        sums.update(loss=-float(predicted.gather(1, targets).sum()))
        if agreement is not None:
            sums.update(topk_loss=-float(_predictor(model, ahead, places)(rows).gather(1, targets).sum()))
        if other is not None:
            expected = theirs(rows)
            sums.update(
                dense_loss=-float(expected.gather(1, targets).sum()),
                kl=float((expected.exp() * (expected - predicted)).sum()),
                agreed=int((predicted.argmax(-1) == expected.argmax(-1)).sum()),
            )
    return sums


def _decode(model: MoDForCausalLM, ids: Tensor, **options: Any) -> Any:
    """Unlike a call of the decoder, this keeps an engine's float32."""
    return model.model.decode(model.model.batch(ids), **options)


def _predictor(model: PreTrainedModel, output: Any, places: Tensor) -> Callable[[slice], Tensor]:
    """Gives log-probabilities at some of the places, from a routed model's decoder or from a whole stock model."""
    if isinstance(model, MoDForCausalLM):
        return lambda rows: model.head(output.last_hidden_state[0, places[rows]]).float().log_softmax(-1)
    return lambda rows: output.logits[0, rows].float().log_softmax(-1)
