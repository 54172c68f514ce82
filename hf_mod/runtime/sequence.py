"""One request, from its prompt to the end of its answer."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mod.model.reading import Reading, may_be_skimmed
from hf_mod.runtime.detokenizer import Detokenizer
from hf_mod.runtime.realised import Spending, realised_budgets
from hf_mod.runtime.routing import Routing
from hf_mod.runtime.sampler import Logprob, Sampler, logprobs_of
from hf_mod.runtime.speculative import Drafter, Guess


class Output(NamedTuple):
    """A new token. A request that is cancelled or fails ends with one that has none."""

    token: int | None
    text: str = ""
    logprob: Logprob | None = None
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: BaseException | None = None


class Completion:
    """A prompt and its answer so far, wherever the logits come from. Without a detokenizer it has no text."""

    def __init__(self, prompt: list[int], max_tokens: int, sampler: Sampler, detokenizer: Detokenizer | None) -> None:
        self.token_ids, self.prompt_length, self.max_tokens = list(prompt), len(prompt), max_tokens
        self.sampler, self.params, self.detokenizer = sampler, sampler.params, detokenizer
        self.text = ""
        self.finish_reason: str | None = None

    @property
    def answer_ids(self) -> list[int]:
        return self.token_ids[self.prompt_length :]

    def extend(self, logits: Tensor) -> Output:
        """Choose the next token from these logits, [vocabulary]."""
        if not self.max_tokens:  # only the prompt's log-probabilities were wanted
            self.finish_reason = "length"
            return Output(None, finish_reason=self.finish_reason)
        token, top, text = self.sampler(self.token_ids, logits), self.params.logprobs, ""
        self.token_ids.append(token)
        count, ends = len(self.token_ids) - self.prompt_length, token in self.sampler.ends
        reason = "stop" if ends else "length" if count == self.max_tokens else None
        if self.detokenizer is not None:
            text = self.detokenizer.add(None if ends else token, bool(reason), count >= self.params.min_tokens)
            reason = "stop" if self.detokenizer.stopped else reason
        self.text, self.finish_reason = self.text + text, reason
        return Output(token, text, None if top is None else logprobs_of(logits[None], [token], top)[0], reason)


class Sequence(Completion):
    """A completion in the runtime.

    Attributes:
        computed: How many of its tokens have their keys and values in the pool.
        blocks: Its block table: the pool's blocks that hold them, in order.
        hashes: Those of its full blocks, as far as they have been needed.
        draft: Tokens that may follow, which its next pass checks. They come from its `drafter`, if it has one.
        reading: Its prompt's question routing. `unread` has the pieces of that work, while any are left.
        restarted: Whether it lost its blocks during the answer to such a prompt, which has then run at full depth.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        overtaken: How often later requests have gone first, since it last had its turn.
        shares: For its tokens so far, in pieces of [tokens, routed units]: how much of each unit each ran.
        prompt_logprobs: If they were asked for, those of the prompt's tokens from the second on.
        engine: The engine that ran its last pass. `fallback` says why, if "auto" had to take the PyTorch reference.
    """

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        detokenizer: Detokenizer | None,
        routing: Routing,
        cache_salt: str | None = None,
        on_output: Callable[[Output], None] | None = None,
    ) -> None:
        super().__init__(prompt, max_tokens, sampler, detokenizer)
        self.routing, self.cache_salt, self.on_output = routing, cache_salt, on_output
        self.arrival = self.computed = self.cached_tokens = self.overtaken = self.accounted = 0
        self.restarted = False
        self.drafter: Drafter | None = None
        self.reading: Reading | None = None
        self.unread: Iterator[None] | None = None
        self.draft: list[int] = []
        self.blocks: list[int] = []
        self.hashes: list[bytes] = []
        self.shares: list[np.ndarray] = []
        self.prompt_logprobs: list[Logprob] = []
        self.created = time.perf_counter()
        self.admitted: float | None = None
        self.engine: str | None = None
        self.fallback: str | None = None
        self.error: BaseException | None = None

    @property
    def remaining(self) -> int:
        """The tokens that have to run before the next one can be chosen."""
        return len(self.token_ids) - self.computed

    def propose(self) -> list[Guess]:
        """Guesses that stay within the answer, and on one side of LongRoPE's switch.

        They stop before a token that would have more of a skimmed prompt deepened than this step does anyway.
        """
        if self.drafter is None or self.engine not in ("cpu", "cuda"):  # the reference pads each row to the longest
            return []
        end, switch = self.prompt_length + self.max_tokens - 1, self.routing.rope_switch
        end = end if switch is None or self.long_rope else min(end, switch)
        guesses = self.drafter.propose(self.token_ids, end - len(self.token_ids))
        if not (guesses and self.is_skimmed):
            return guesses
        draft = [guess.token for guess in guesses]
        for at in range(len(draft)):
            if len(chunks := self.demands(*draft[: at + 1])) and not np.isin(chunks, self.demands()).all():
                return guesses[:at]
        return guesses

    def demands(self, *drafted: int) -> np.ndarray:
        """The chunks of a skimmed prompt to deepen, before the last token of its answer and these runs."""
        if self.reading is None or not self.is_skimmed:
            return np.empty(0, int)
        return self.reading.demands([*self.token_ids[self.prompt_length :], *drafted])

    @property
    def routed_tokens(self) -> int:
        """How many of its prompt's tokens have followed the prompt budget."""
        return self.routing.routed if self.reading is None else self.prompt_length - self.reading.start

    @property
    def would_skim(self) -> bool:
        fresh = self.routing.skims and self.reading is None and len(self.token_ids) == self.prompt_length
        return fresh and self.remaining >= self.routing.decoder.config.shortest_skim and self._may_be_skimmed

    @cached_property
    def _may_be_skimmed(self) -> bool:
        return may_be_skimmed(self.routing.decoder.config, self.token_ids[: self.prompt_length])

    @property
    def is_skimmed(self) -> bool:
        """Whether its blocks hold estimates, or tokens that ran over them, so that only its first may be shared."""
        return self.reading is not None and self.reading.is_open and not self.restarted

    @property
    def long_rope(self) -> bool:
        """Whether the text has outgrown LongRoPE's short context, which changes every key."""
        switch = self.routing.rope_switch
        return switch is not None and len(self.token_ids) > switch

    @property
    def scores_prompt(self) -> bool:
        """Whether the logits of its prompt's tokens are still to come."""
        return self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    @cached_property
    def spending(self) -> Spending:
        """The FLOPs of each token of a finished request. One from the prefix cache counts as when it ran."""
        if self.reading is not None:
            return self.routing.spending_of(self.accounted, self.reading, self.restarted)
        return self.routing.spending(self.accounted, self.shares)

    @property
    def realised_budgets(self) -> dict[str, float | None]:
        if self.routing.is_dense and self.reading is None:  # a report takes as long as half a decode step
            ones = torch.ones(self.accounted)
            return realised_budgets([Spending(ones, ones, torch.arange(self.accounted) < self.routing.routed)])
        return realised_budgets([self.spending])
