"""Quality and cost of a routed model on some text, beside the dense model's."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .bench import stock_twin
from .cache import cache_bytes
from .data import Data, check_data, describe_data
from .errors import MoDError
from .loading import (
    Name,
    check_count,
    dtype_name,
    load_model,
    load_tokenizer,
    load_windows,
    public_name,
    read_config,
    routed_config,
    routed_model,
    window_length,
)
from .modeling_mod import MoDForCausalLM
from .progress import track
from .quantize import check_method, quantized

__all__ = ["evaluate"]

LOGIT_ROWS = 128  # tokens at a time, so that a large vocabulary does not dominate memory


def evaluate(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    column: str | None = None,
    budget: float | None = None,
    reference: Name | None = None,
    windows: int = 32,
    length: int | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> dict[str, Any]:
    """Score evenly spaced `windows` of `length` tokens (512 by default) under causal routing.

    The dense side is `reference`, or else the model's own backbone with routing off. It is never quantised.
    """
    check_count("The number of windows", windows)
    check_method(quantize)
    config = routed_config(model, budget)
    check_data(data, column=column)
    if reference is not None:
        other = read_config(reference)
        if other.get("text_config", other).get("vocab_size", config.vocab_size) != config.vocab_size:
            raise MoDError(f"{reference} has another vocabulary than the model, so the two cannot be compared.")
    text = load_windows(data, column, load_tokenizer(model, tokenizer), config, window_length(config, length))
    with routed_model(model, budget, device, dtype) as routed:
        dense = None if reference is None else load_model(reference, routed.device, routed.dtype)
        if quantize is not None:
            dense, routed = stock_twin(routed) if dense is None else dense, quantized(routed, quantize)
        figures = measure(routed, text.evenly(windows), dense)
    name = None if reference is None else public_name(reference)
    return figures | {"data": describe_data(data), "reference": name, "quantize": quantize}


@torch.no_grad()
def measure(model: MoDForCausalLM, windows: Tensor, reference: PreTrainedModel | None = None) -> dict[str, Any]:
    """The figures for `windows`, [count, length], of a model in `eval()`."""
    sums: Any = Counter()
    for ids in track(windows.to(model.device).split(1), "Scoring"):
        routed = model.model(ids, use_cache=True, output_routing=True)
        dense = model.model(ids, use_cache=True, budget=1.0) if reference is None else reference(ids, use_cache=True)
        sums.update(
            flops=float(routed.routing.flops.sum()),
            dense_flops=float(routed.routing.dense_flops.sum()),
            cache=cache_bytes(routed.cache),
            dense_cache=cache_bytes(dense.cache),
        )
        for rows in torch.arange(ids.shape[1] - 1, device=ids.device).split(LOGIT_ROWS):
            ours = model._logits(routed.last_hidden_state[0, rows]).float().log_softmax(-1)
            theirs = model._logits(dense.last_hidden_state[0, rows]) if reference is None else dense.logits[0, rows]
            theirs, targets = theirs.float().log_softmax(-1), ids[0, rows + 1, None]
            sums.update(
                loss=-float(ours.gather(1, targets).sum()),
                dense_loss=-float(theirs.gather(1, targets).sum()),
                kl=float((theirs.exp() * (theirs - ours)).sum()),
                agreed=int((ours.argmax(-1) == theirs.argmax(-1)).sum()),
            )
    if not math.isfinite(sums["loss"] + sums["dense_loss"]):
        raise MoDError(f"The model's output is not finite in {dtype_name(model.dtype)}. Check its weights or dtype.")
    count, length = windows.shape
    predicted, head = count * (length - 1), model.model.costs.head * count * length
    return {
        "perplexity": math.exp(sums["loss"] / predicted),
        "dense_perplexity": math.exp(sums["dense_loss"] / predicted),
        "perplexity_ratio": math.exp((sums["loss"] - sums["dense_loss"]) / predicted),
        "kl": sums["kl"] / predicted,
        "top1_agreement": sums["agreed"] / predicted,
        "budget": model.config.target_budget(model.config.budget),
        "realised_budget": sums["flops"] / sums["dense_flops"],
        "model_flop_share": (sums["flops"] + head) / (sums["dense_flops"] + head),
        "cache_bytes": sums["cache"] // count,
        "dense_cache_bytes": sums["dense_cache"] // count,
        "windows": count,
        "length": length,
        "dtype": dtype_name(model.dtype),
    }
