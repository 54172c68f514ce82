"""Continuing a prompt with a routed model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria, TextStreamer

from hf_mod.checkpoint.arguments import Capacity, check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace
from hf_mod.quantize import check_method, quantized
from hf_mod.realised import realised_budgets

__all__ = ["generate"]

# A checkpoint's generation settings shape the text, but for these, which choose another loop, cache or kind of result.
_NOT_INHERITED = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "penalty_alpha", "dola_layers", "guidance_scale"),
    *("constraints", "force_words_ids", "prompt_lookup_num_tokens", "assistant_early_exit", "token_healing"),
    *("cache_implementation", "cache_config", "compile_config", "prefill_chunk_size", "return_dict_in_generate"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
)


def generate(
    model: Name | MoDForCausalLM,
    prompt: str,
    *,
    budget: float | None = None,
    prompt_budget: float | None = None,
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

    Of the "prompt_tokens", the "routed_prompt_tokens" followed the "prompt_budget", and spent the
    "realised_prompt_budget". The prompt's tail and the answer spent the "realised_answer_budget". Both are None if no
    token followed a prompt budget.

    A `temperature` of 0 is greedy. `chat` puts the prompt in the tokenizer's chat template; by default, if it has one.
    `stream` prints the text as it comes. Neither a model in memory nor PyTorch's random state is changed, so threads
    can share one model.
    """
    check_count("--max-new-tokens", max_new_tokens)
    check_method(quantize)
    if not 0 <= temperature < float("inf"):
        raise MoDError(f"--temperature must be 0 or more, not {temperature}.")
    if repetition_penalty is not None and not repetition_penalty > 0:
        raise MoDError(f"--repetition-penalty must be above 0, not {repetition_penalty}.")
    config, tokenizer = routed_config(model, budget, capacity, prompt_budget), load_tokenizer(model, tokenizer)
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

    routed = routed_model(model, budget, device, dtype, hold_budget, capacity, engine, prompt_budget)
    routed = routed if quantize is None else quantized(routed, quantize)
    for name in _NOT_INHERITED:
        setattr(routed.generation_config, name, None)
    ids, trace = ids.to(routed.device), Trace()
    streamer = TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True) if stream else None
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "pad_token_id": tokenizer.eos_token_id}
    options |= {"do_sample": bool(temperature), "use_cache": True, "streamer": streamer}
    if stops := routed.generation_config.stop_strings:
        options |= {"stop_strings": None, "stopping_criteria": [StopStringCriteria(tokenizer, stops)]}
    if temperature:
        generator = torch.Generator(routed.device).manual_seed(seed)
        options |= {"temperature": temperature, "custom_generate": partial(_sample, generator, streamer)}
    if repetition_penalty is not None:
        options["repetition_penalty"] = repetition_penalty
    whole = routed.generate(ids, attention_mask=torch.ones_like(ids), trace=trace, **options)
    reports = trace.reports()
    new = whole[0, ids.shape[1] :]
    return {
        "text": tokenizer.decode(new, skip_special_tokens=True),
        "tokens": len(new),
        "prompt_tokens": ids.shape[1],
        "routed_prompt_tokens": int(reports[0].prompt.sum()),
        "prompt_budget": routed.config.prompt_budget,
        **realised_budgets(reports),
        "engine": trace.engine,
        "fallback": trace.fallback,
    }


def _sample(generator: torch.Generator, streamer: Any, model: MoDForCausalLM, ids: Tensor, /, **options: Any) -> Tensor:
    """Transformers' loop draws from the global generator. Here the last logits processor draws, and the loop obeys."""

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, torch.multinomial(scores.softmax(-1), 1, generator=generator), torch.inf)

    options["logits_processor"].append(draw)
    options["generation_config"].do_sample = False
    return model._sample(ids, streamer=streamer, **options)
