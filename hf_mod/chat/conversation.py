"""A conversation whose cache is kept from turn to turn."""

import time
from dataclasses import replace
from typing import Any

from hf_mod.chat.answering import Decoding, described, opening
from hf_mod.data.turns import shared_length
from hf_mod.model.kv_cache import prepare_cache
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.trace import Trace


class Conversation:
    """Each answer is the one that the whole conversation would get without a cache."""

    def __init__(self, model: MoDForCausalLM, tokenizer: Any, decoding: Decoding, system: str | None = None) -> None:
        self.model, self.tokenizer, self.decoding, self.system = model, tokenizer, decoding, system
        self.clear()

    def clear(self) -> None:
        self.messages = opening(self.system)
        self.forget_cache()

    def forget_cache(self) -> None:
        """For after a change of budget."""
        self._cache, self._cached = prepare_cache(self.model.config, None), list[int]()

    def say(self, text: str, streamer: Any = None) -> dict[str, Any]:
        """The result of `generate`, with "cached_tokens" and "seconds". A turn that fails is left out."""
        messages, started, trace = [*self.messages, {"role": "user", "content": text}], time.monotonic(), Trace()
        ids = self.decoding.encode(messages, self.tokenizer, self.model.config)
        cache, prompt = self._cache, ids[0].tolist()
        # A template need not write an earlier answer in the tokens that the model chose.
        if (surplus := cache.get_seq_length() - shared_length(self._cached, prompt[:-1])) > 0:
            cache.crop(-surplus)
        self.forget_cache()  # until the turn is whole
        decoding = replace(self.decoding, seed=self.decoding.seed + len(messages) // 2)
        new = decoding.write(self.model, self.tokenizer, ids, streamer, cache=cache, trace=trace)
        seconds, result = time.monotonic() - started, described(self.model, self.tokenizer, ids, new, trace)
        self._cache, self._cached = cache, prompt + new.tolist()
        self.messages = [*messages, {"role": "assistant", "content": result["text"]}]
        return result | {"cached_tokens": len(prompt) - trace.passes[0].report().flops.shape[1], "seconds": seconds}
