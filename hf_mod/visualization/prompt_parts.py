"""A text as a routed prompt, the prompt's tail and an answer."""

from typing import Any

import torch
from transformers import GenerationConfig

from hf_mod.model.modeling_mod import MoDForCausalLM

ANSWER_TOKENS = 32  # that the model writes, if no answer is given


def own_answer(model: MoDForCausalLM, tokenizer: Any, prompt: str, limit: int) -> str:
    """The greedy continuation, as far as the whole text stays within `limit` tokens. `model` is free to change."""
    ids = tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"].to(model.device)
    start = ids.shape[1]
    if start == limit:
        return ""
    model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id, pad_token_id=0)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=min(ANSWER_TOKENS, limit - start))
    ends = range(start, whole.shape[1] + 1)
    # Decoded after the prompt, a first word keeps its space. Half a character can take more tokens once it is text.
    texts = tokenizer.decode([whole[0, :end].tolist() for end in ends], skip_special_tokens=True)
    answers = (text[len(texts[0]) :] for text in reversed(texts))
    return next(each for each in answers if len(tokenizer(prompt + each, verbose=False)["input_ids"]) <= limit)


def parts(model: MoDForCausalLM, prompt_tokens: int, tokens: int) -> list[dict[str, Any]]:
    """Each part's name, and the tokens from its "start" up to its "end". Any may be empty."""
    routed = max(0, prompt_tokens - model.config.prompt_tail)
    names = "Routed prompt", "Dense tail" if model.config.budget == 1 else "Prompt's tail", "Answer"
    edges = 0, routed, prompt_tokens, tokens
    return [{"name": name, "start": edges[at], "end": edges[at + 1]} for at, name in enumerate(names)]
