"""Quality and cost of a routed model on some text, beside the dense model's."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_mod.agreement import Agreement
from hf_mod.checkpoint.arguments import Capacity, check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.loading import engine_for, load_model, routed_model
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.text import load_examples, load_tokenizer, window_length
from hf_mod.data import Data, Example, check_data, describe_data
from hf_mod.data.tokens import even_places
from hf_mod.model.cache import cache_bytes
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import track
from hf_mod.quantize import check_method, quantized

__all__ = ["evaluate"]

LARGEST_LOSS = 700  # its exponential is still a float
LOGIT_ROWS = 128  # tokens at a time, so that a large vocabulary does not dominate memory


def evaluate(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    column: str | None = None,
    packing: str = "joined",
    loss_on: str = "all",
    budget: float | None = None,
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

    The dense side is `reference`, or else the original: the model's own backbone with routing off, or its source if
    the backbone has been trained. It is never quantised. A model that was trained from scratch has no original, so
    without a `reference` its comparisons are None. A top-k model's figures include "causal_prediction".
    """
    check_count("The number of windows", windows)
    check_method(quantize)
    config = routed_config(model, budget, capacity)
    check_data(data, column=column)
    found = find_dense(model.name_or_path or None if isinstance(model, MoDForCausalLM) else model, config, reference)
    length = window_length(config, length)
    text = load_examples(data, column, load_tokenizer(model, tokenizer), config, length, packing, loss_on)
    chosen = [text[index] for index in even_places(len(text), windows)]
    routed = routed_model(model, budget, device, dtype, hold_budget, capacity, engine)
    exact = engine_for(routed, routed.model.engine) == "cpu"  # then the reference needs float32's accuracy too
    dense = None if found is None else load_model(found, routed.device, torch.float32 if exact else routed.dtype)
    if quantize is not None:
        dense, routed = routed if dense is None and not config.from_scratch else dense, quantized(routed, quantize)
    if reference is None and isinstance(dense, MoDForCausalLM):  # an adapter's base, or the unquantised model
        dense.set_budget(1.0)
    figures = measure(routed, chosen, dense)
    name = None if found is None else public_name(found)
    figures |= {"data": describe_data(data), "packing": packing, "loss_on": loss_on}
    return figures | {"reference": name, "quantize": quantize}


def _documents(windows: Tensor | Sequence[Example]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each one's ids, and the places whose next token counts."""
    for window in windows:
        if isinstance(window, Tensor):
            yield window, torch.arange(len(window) - 1)
        else:
            starts = (window.positions[window.real] == 0).nonzero()[1:, 0].tolist()
            parts = (field[window.real].tensor_split(starts) for field in (window.ids, window.targets))
            yield from ((ids, targets[1:].nonzero()[:, 0]) for ids, targets in zip(*parts, strict=True))


@torch.no_grad()
def measure(
    model: MoDForCausalLM,
    windows: Tensor | Sequence[Example],
    reference: PreTrainedModel | None = None,
    as_dense: Callable[[], AbstractContextManager[Any]] = nullcontext,
    show: bool = True,
) -> dict[str, Any]:
    """The figures for `windows` of a model in `eval()`. `as_dense` takes its adapters off for its own dense pass."""
    sums: Any = Counter()
    config = model.config
    other, off = (model, {"budget": 1.0}) if reference is None else (reference, {})
    in_pieces = isinstance(other, MoDForCausalLM)  # a stock model's head may do more than multiply
    compared = reference is not None or not config.from_scratch
    agreement = Agreement(model) if config.selection == "topk" and config.budget != 1 else None
    for document, places in track(list(_documents(windows)), "Scoring", show):
        ids, places = document[None].to(model.device), places.to(model.device)
        routed = _decode(model, ids, use_cache=True, output_routing=True)
        sums.update(tokens=len(document), predicted=len(places), cache=cache_bytes(routed.cache))
        sums.update(flops=float(routed.routing.flops.sum()), dense_flops=float(routed.routing.dense_flops.sum()))
        if compared:
            with as_dense():
                dense = _decode(other, ids, use_cache=True, **off) if in_pieces else other(ids, use_cache=True)
            sums.update(dense_cache=cache_bytes(dense.cache))
        if agreement is not None:
            ahead = _decode(model, ids, routing="topk", output_routing=True)
            agreement.add(routed.routing, ahead.routing)
        for rows in places.split(LOGIT_ROWS) if len(places) else ():
            ours, targets = _predictions(model, routed, rows), ids[0, rows + 1, None]
            sums.update(loss=-float(ours.gather(1, targets).sum()))
            if agreement is not None:
                sums.update(topk_loss=-float(_predictions(model, ahead, rows).gather(1, targets).sum()))
            if compared:
                theirs = _predictions(other, dense, rows)
                sums.update(
                    dense_loss=-float(theirs.gather(1, targets).sum()),
                    kl=float((theirs.exp() * (theirs - ours)).sum()),
                    agreed=int((ours.argmax(-1) == theirs.argmax(-1)).sum()),
                )
    if not sums["loss"] + sums["dense_loss"] <= LARGEST_LOSS * sums["predicted"]:
        raise MoDError(
            f"The model's perplexity is not finite in {dtype_name(model.dtype)}. Check its weights or dtype."
        )
    if not sums["predicted"]:
        raise MoDError("The windows that were picked hold no answer to score. Use more windows, or --loss-on all.")
    count, length = len(windows), len(windows[0] if isinstance(windows, Tensor) else windows[0].ids)
    predicted, head = sums["predicted"], model.model.costs.head * sums["tokens"]
    loss = sums["loss"] / predicted
    comparisons = {
        "dense_perplexity": math.exp(sums["dense_loss"] / predicted),
        "perplexity_ratio": math.exp((sums["loss"] - sums["dense_loss"]) / predicted),
        "kl": sums["kl"] / predicted,
        "top1_agreement": sums["agreed"] / predicted,
        "dense_cache_bytes": sums["dense_cache"] // count,
    }
    return {
        "perplexity": math.exp(loss),
        "loss": loss,
        **(comparisons if compared else dict.fromkeys(comparisons)),
        "budget": config.target_budget(config.budget),
        "hold_budget": config.hold_budget,
        "realised_budget": sums["flops"] / sums["dense_flops"],
        "model_flop_share": (sums["flops"] + head) / (sums["dense_flops"] + head),
        "flops_per_token": (sums["flops"] + head) / sums["tokens"],
        "cache_bytes": sums["cache"] // count,
        "causal_prediction": agreement and agreement.figures(loss, sums["topk_loss"] / predicted),
        "windows": count,
        "length": length,
        "dtype": dtype_name(model.dtype),
    }


def _decode(model: MoDForCausalLM, ids: Tensor, **options: Any) -> Any:
    """Unlike a call of the decoder, this keeps an engine's float32."""
    return model.model.decode(model.model.batch(ids), **options)


def _predictions(model: PreTrainedModel, output: Any, rows: Tensor) -> Tensor:
    """Log-probabilities at these places, from a routed model's decoder or from a whole stock model."""
    routed = isinstance(model, MoDForCausalLM)
    logits = model.head(output.last_hidden_state[0, rows]) if routed else output.logits[0, rows]
    return logits.float().log_softmax(-1)
