"""A conversation. Its earlier turns come from the runtime's prefix cache."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hf_mod.chat.answering import Decoding, described, opening
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.runtime.runtime import Runtime


class Conversation:
    """Each answer is the one that the whole conversation would get without a cache, at the model's budgets.

    At prompt budget "auto", only what is not cached at full depth yet can be skimmed.
    """

    def __init__(
        self,
        model: MoDForCausalLM,
        tokenizer: Any,
        decoding: Decoding,
        system: str | None = None,
        speculate: str = "auto",
    ) -> None:
        self.model, self.tokenizer, self.decoding, self.system = model, tokenizer, decoding, system
        self.speculate = speculate
        self.clear()

    def clear(self) -> None:
        self.messages = opening(self.system)
        self.runtime = Runtime(self.model, self.tokenizer, speculate=self.speculate)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Between turns. Meanwhile the runtime's thread brings a skimmed text to full depth, in the prefix cache."""
        if self.model.config.skim_layers is not None:
            self.runtime.start()
        try:
            yield
        finally:
            self.runtime.stop(finish=True)  # the piece that it is at; cancelling would empty the prefix cache

    def say(self, text: str, write: Callable[[str], None] | None = None) -> dict[str, Any]:
        """The result of `generate`, with "cached_tokens" and "seconds". A turn that fails is left out."""
        messages, started = [*self.messages, {"role": "user", "content": text}], time.monotonic()
        ids = self.decoding.encode(messages, self.tokenizer, self.model.config)
        decoding = replace(self.decoding, seed=(self.decoding.seed + len(messages) // 2) % 2**63)
        answer = decoding.answer(self.runtime, ids, write=write)
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        cost = {"cached_tokens": answer.cached_tokens, "seconds": time.monotonic() - started}
        return described(self.model, answer) | cost
