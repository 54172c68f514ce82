"""One answer from a model that is ready: what `generate`, `chat` and `compare` have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, StopStringCriteria, TextStreamer

from hf_mod.checkpoint.arguments import check_count
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace
from hf_mod.runtime.realised import realised_budgets

Message = dict[str, Any]

# A checkpoint's generation settings shape the text, but for these, which choose another loop, cache or kind of result.
_NOT_INHERITED = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "penalty_alpha", "dola_layers", "guidance_scale"),
    *("constraints", "force_words_ids", "prompt_lookup_num_tokens", "assistant_early_exit", "token_healing"),
    *("cache_implementation", "cache_config", "compile_config", "prefill_chunk_size", "return_dict_in_generate"),
    *("output_scores", "output_logits", "output_attentions", "output_hidden_states"),
)


class Streamer(TextStreamer):
    """Hands the text to `write` as it comes, and a line break at its end."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None], skip_prompt: bool = True) -> None:
        super().__init__(tokenizer, skip_prompt, skip_special_tokens=True)
        self.write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.write(text + "\n" * stream_end)


def uses_template(tokenizer: Any, chat: bool | None) -> bool:
    if chat and not tokenizer.chat_template:
        raise MoDError("This model's tokenizer has no chat template. Leave out --chat.")
    return bool(tokenizer.chat_template) if chat is None else chat


def opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


@dataclass(frozen=True)
class Decoding:
    """A `temperature` of 0 is greedy."""

    max_new_tokens: int
    temperature: float = 0.0
    repetition_penalty: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("--max-new-tokens", self.max_new_tokens)
        if not 0 <= self.temperature < float("inf"):
            raise MoDError(f"--temperature must be 0 or more, not {self.temperature}.")
        if self.repetition_penalty is not None and not self.repetition_penalty > 0:
            raise MoDError(f"--repetition-penalty must be above 0, not {self.repetition_penalty}.")

    def encode(self, prompt: str | list[Message], tokenizer: Any, config: PreTrainedConfig) -> Tensor:
        """[1, tokens]. Messages go into the chat template. A prompt must leave room for the answer."""
        if isinstance(prompt, str):
            ids = tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        if not (prompt if isinstance(prompt, str) else prompt[-1]["content"]) or not ids.numel():
            raise MoDError("The prompt is empty. Give some text to continue.")
        if ids.shape[1] + self.max_new_tokens > config.max_position_embeddings:
            raise MoDError(
                f"The prompt's {ids.shape[1]} tokens and {self.max_new_tokens} new ones are more than the "
                f"{config.max_position_embeddings} that this model reads. Shorten it, or lower --max-new-tokens."
            )
        return ids

    def write(
        self, model: PreTrainedModel, tokenizer: Any, ids: Tensor, streamer: Any = None, **options: Any
    ) -> Tensor:
        """The new tokens, from a routed or a stock model whose generation config is free to change."""
        for name in _NOT_INHERITED:
            setattr(model.generation_config, name, None)
        options |= {"max_new_tokens": self.max_new_tokens, "pad_token_id": tokenizer.eos_token_id}
        options |= {"do_sample": bool(self.temperature), "use_cache": True, "streamer": streamer}
        if stops := model.generation_config.stop_strings:
            options |= {"stop_strings": None, "stopping_criteria": [StopStringCriteria(tokenizer, stops)]}
        if self.temperature:
            generator = torch.Generator(model.device).manual_seed(self.seed)
            options |= {"temperature": self.temperature, "custom_generate": partial(_sample, generator, streamer)}
        if self.repetition_penalty is not None:
            options["repetition_penalty"] = self.repetition_penalty
        ids = ids.to(model.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]


def described(model: MoDForCausalLM, tokenizer: Any, ids: Tensor, new: Tensor, trace: Trace) -> dict[str, Any]:
    """An answer and its cost, as `hf_mod.generate.generate` returns them."""
    reports = trace.reports()
    return {
        "text": tokenizer.decode(new, skip_special_tokens=True),
        "tokens": len(new),
        "prompt_tokens": ids.shape[1],
        "routed_prompt_tokens": int(reports[0].prompt.sum()),
        "prompt_budget": model.config.prompt_budget,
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
