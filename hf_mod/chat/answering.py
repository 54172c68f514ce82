"""One answer from a model that is ready: what `generate`, `chat` and `compare` have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mod.arguments.checks import check_count, check_flag, check_seed, check_string
from hf_mod.chat.skimming import outcome
from hf_mod.chat.template import ChatTemplate, Message
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.runtime.detokenizer import Detokenizer
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import Sampler, SamplingParams, as_list, check_setting
from hf_mod.runtime.sequence import Completion, Sequence

TOP_K = 50  # Transformers' `generate()` takes this for a checkpoint that names none


def uses_template(tokenizer: Any, chat: bool | None) -> bool:
    check_flag("--chat", chat)
    if chat and not tokenizer.chat_template:
        raise MoDError("This model's tokenizer has no chat template. Leave out --chat.")
    return bool(tokenizer.chat_template) if chat is None else chat


def check_prompt(name: str, text: Any) -> None:
    """Unlike a name, a prompt may hold null characters, as text from a PDF often does."""
    check_string(name, text.replace("\0", " ") if isinstance(text, str) else text)


def opening(system: str | None) -> list[Message]:
    if system is not None:
        check_prompt("--system", system)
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
        check_seed("--seed", self.seed)
        check_setting("temperature", self.temperature, "--temperature")
        if self.repetition_penalty is not None:
            check_setting("repetition_penalty", self.repetition_penalty, "--repetition-penalty")

    def encode(self, prompt: str | list[Message], tokenizer: Any, config: PreTrainedConfig) -> list[int]:
        """Messages go into the chat template. A prompt must leave room for the answer."""
        if isinstance(prompt, str):
            ids = tokenizer(prompt, verbose=False)["input_ids"]
        else:
            ids = ChatTemplate(tokenizer).encode(prompt)
        if not (prompt if isinstance(prompt, str) else prompt[-1]["content"]) or not ids:
            raise MoDError("The prompt is empty. Give some text to continue.")
        if len(ids) + self.max_new_tokens > config.max_position_embeddings:
            raise MoDError(
                f"The prompt's {len(ids)} tokens and {self.max_new_tokens} new ones are more than the "
                f"{config.max_position_embeddings} that this model reads. Shorten it, or lower --max-new-tokens."
            )
        return ids

    def answer(
        self,
        runtime: Runtime,
        ids: list[int],
        continues: bool = False,
        write: Callable[[str], None] | None = None,
        **budgets: Any,
    ) -> Sequence:
        """`write` gets the text as it comes. The answer `continues` the prompt's own text, or is a chat's reply."""
        on_output = None if write is None else lambda output: write(output.text)
        params = self._params(runtime.model, runtime.tokenizer, continues)
        return runtime.complete(runtime.sequence(ids, params, continues=continues, on_output=on_output, **budgets))

    @torch.no_grad()
    def stock_answer(
        self, model: PreTrainedModel, tokenizer: Any, ids: list[int], continues: bool = False
    ) -> Completion:
        """From a model of any architecture, by its own forward pass. Tokens and text are chosen as in the runtime."""
        defaults, params = model.generation_config, self._params(model, tokenizer, continues)
        detokenizer = Detokenizer(
            tokenizer, as_list(defaults.stop_strings), include_stop=True, after=ids if continues else ()
        )
        answer, cache = (
            Completion(ids, self.max_new_tokens, Sampler(model, defaults, params, len(ids)), detokenizer),
            None,
        )
        while answer.finish_reason is None:
            new = torch.tensor([ids if cache is None else answer.token_ids[-1:]], device=model.device)
            output = model(new, cache=cache, use_cache=True, logits_to_keep=1)
            cache = output.cache
            answer.extend(output.logits[0, -1])
        return answer

    def _params(self, model: PreTrainedModel, tokenizer: Any, continues: bool) -> SamplingParams:
        ends = ChatTemplate(tokenizer).end_tokens(not continues, model.config.vocab_size)
        top_k = TOP_K if model.generation_config.top_k is None else None
        return SamplingParams(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            top_k=top_k,
            stop_token_ids=ends,
            include_stop=True,
        )


def described(model: MoDForCausalLM, answer: Sequence) -> dict[str, Any]:
    """An answer and its cost, as `hf_mod.generate.generate` returns them."""
    return {
        "text": answer.text,
        "tokens": len(answer.answer_ids),
        "prompt_tokens": answer.prompt_length,
        "routed_prompt_tokens": answer.routed_tokens,
        "prompt_budget": model.config.prompt_budget,
        "skimming": outcome(answer),
        **answer.realised_budgets,
        "engine": answer.engine,
        "fallback": answer.fallback,
    }
