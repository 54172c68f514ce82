"""Continuing a prompt with a routed model."""

from typing import Any

import torch
from transformers import TextStreamer

from hf_mod.checkpoint.arguments import Capacity, check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace
from hf_mod.quantize import check_method, quantized

__all__ = ["generate"]


def generate(
    model: Name | MoDForCausalLM,
    prompt: str,
    *,
    budget: float | None = None,
    capacity: Capacity | None = None,
    hold_budget: bool | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    repetition_penalty: float | None = None,
    chat: bool | None = None,
    stream: bool = False,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    seed: int = 0,
    engine: str | None = None,
) -> dict[str, Any]:
    """Returns the new "text", its number of "tokens", the "realised_budget" of the passes that wrote it, the "engine"
    that ran them, and as "fallback" the reason if "auto" had to take the plain path.

    A `temperature` of 0 is greedy. `chat` puts the prompt in the tokenizer's chat template; by default, if it has one.
    `stream` prints the text as it comes.
    """
    check_count("--max-new-tokens", max_new_tokens)
    check_method(quantize)
    if not 0 <= temperature < float("inf"):
        raise MoDError(f"--temperature must be 0 or more, not {temperature}.")
    if repetition_penalty is not None and not repetition_penalty > 0:
        raise MoDError(f"--repetition-penalty must be above 0, not {repetition_penalty}.")
    config, tokenizer = routed_config(model, budget, capacity), load_tokenizer(model, tokenizer)
    if chat and not tokenizer.chat_template:
        raise MoDError("This model's tokenizer has no chat template. Leave out --chat.")
    chat = bool(tokenizer.chat_template) if chat is None else chat
    if chat:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    else:
        ids = tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
    if not prompt or not ids.numel():
        raise MoDError("The prompt is empty. Give some text to continue.")
    if ids.shape[1] + max_new_tokens > config.max_position_embeddings:
        raise MoDError(
            f"The prompt's {ids.shape[1]} tokens and {max_new_tokens} new ones are more than the "
            f"{config.max_position_embeddings} that this model reads. Shorten it, or lower --max-new-tokens."
        )

    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    if repetition_penalty is not None:
        options["repetition_penalty"] = repetition_penalty
    if stream:
        options["streamer"] = TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True)
    trace = Trace()
    opened = routed_model(model, budget, device, dtype, hold_budget, capacity, engine)
    with opened as routed, torch.no_grad(), torch.random.fork_rng():
        routed = routed if quantize is None else quantized(routed, quantize)
        torch.manual_seed(seed)
        ids = ids.to(routed.device)
        options |= {"max_new_tokens": max_new_tokens, "pad_token_id": tokenizer.eos_token_id}
        whole = routed.generate(ids, attention_mask=torch.ones_like(ids), trace=trace, **options)
        reports = trace.reports()
    new = whole[0, ids.shape[1] :]
    return {
        "text": tokenizer.decode(new, skip_special_tokens=True),
        "tokens": len(new),
        "realised_budget": float(sum(r.flops.sum() for r in reports) / sum(r.dense_flops.sum() for r in reports)),
        "engine": trace.engine,
        "fallback": trace.fallback,
    }
