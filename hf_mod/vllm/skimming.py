"""Question routing in a vLLM worker.

vLLM's scheduler knows nothing of it. It hands a prompt over in chunks, and it offers each block to later requests under
the dense model's hash. So a chunk waits until the prompt's last one has come, and a request that is given a block with
estimates first has it brought to the dense model's keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from hf_mod.model.cached_text import CachedText
from hf_mod.model.question_router import CHUNK
from hf_mod.model.reading import Reading, may_be_skimmed
from hf_mod.vllm import logger
from hf_mod.vllm.backbone import Backbone
from hf_mod.vllm.paging import PagedText, Pages, Span

LONGEST = 4  # times a step's tokens. Such a prompt runs in one step, and all other requests wait for it.
BYTES_OF_A_STATE = 16  # for each dimension of each token's: itself, and the router's copies in float32


@dataclass
class Text:
    """A request at budget 1.0.

    Attributes:
        ids: Its tokens when it was admitted, and while it has a `reading` those of its answer too.
        unchecked: How many of them came from the prefix cache, and may still hold estimates.
        waits: Whether its chunks wait for the last one.
    """

    ids: list[int]
    unchecked: int
    waits: bool
    reading: Reading | None = None


class _AgreedReading(Reading):
    """With tensor parallelism, all ranks follow the first one's gate and router."""

    def route(self, scores: Tensor) -> np.ndarray:
        return get_tp_group().broadcast_object(super().route(scores))

    def _why_unsafe(self, scouted: Tensor) -> str:
        return get_tp_group().broadcast_object(super()._why_unsafe(scouted))

    def _has_rule(self, text: CachedText) -> bool:
        return get_tp_group().broadcast_object(super()._has_rule(text))


class Skimmer:
    """It runs before each step.

    Attributes:
        exact: For each slot of the KV cache, whether it holds what its block's hash promises.
        reserve: vLLM gives its KV cache all the memory that a step does not need. This holds back what a prompt of
            several steps needs, until the first one comes.
    """

    def __init__(self, backbone: Backbone, step_tokens: int, max_model_len: int, device: torch.device) -> None:
        self.backbone, self.config, self.step_tokens = backbone, backbone.reference.config, step_tokens
        self.longest = min(LONGEST * step_tokens, max_model_len)
        size = (self.longest > step_tokens) * self.longest * self.config.hidden_size * BYTES_OF_A_STATE
        self.reserve: Tensor | None = torch.empty(size, dtype=torch.uint8, device=device)
        self.exact = torch.ones(0, dtype=torch.bool, device=device)
        self.texts: dict[str, Text] = {}

    def start(self, slots: int) -> None:
        """With a new KV cache."""
        self.exact = self.exact.new_ones(slots)

    def add(self, request: Any, skims: bool) -> None:
        """A request that was preempted during its answer goes on as the dense model."""
        ids, cached = list(request.prefill_token_ids), request.num_computed_tokens
        fresh = skims and len(ids) == request.prompt_len and len(ids) - cached <= self.longest
        self.texts[request.req_id] = Text(ids, cached, fresh and may_be_skimmed(self.config, ids, cached))

    def prepare(self, batch: Any, pages: Pages, slots: Tensor) -> list[Span] | None:
        """Do all that must precede a step. It returns the tokens that are left for the step itself, or None for all."""
        texts = {row: self.texts[name] for row, name in enumerate(batch.req_ids) if name in self.texts}
        if not any(text.unchecked or text.waits or text.reading for text in texts.values()):
            self.exact.index_fill_(0, slots, True)
            return None
        self.exact.index_fill_(0, slots, False)  # a request can be given a block that this very step is to fill
        for row, text in texts.items():
            if text.unchecked:
                self._complete(PagedText(self.backbone, pages, row, text.ids[: text.unchecked]))
                text.unchecked = 0
        starts, counts = batch.num_computed_tokens_np.tolist(), batch.num_scheduled_tokens.tolist()
        answering = any(text.reading for text in texts.values())  # reading the tokens waits for the device
        newest = batch.input_ids[batch.query_start_loc[: len(starts)]].tolist() if answering else []
        spans, exact = [], np.ones(len(starts), bool)
        for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
            end = start + count
            if row in texts and (text := texts[row]).waits:
                exact[row] = False
                if end < len(text.ids):
                    continue
                text.waits, text.reading = False, self._read(PagedText(self.backbone, pages, row, text.ids))
                start = end - 1  # it runs again, for its logits
            elif row in texts and (text := texts[row]).reading:
                exact[row] = False
                text.ids.append(newest[row])
                self._deepen(text.reading, text.ids, pages, row)
            spans.append(Span(row, start, end))
        self.exact[slots[torch.from_numpy(exact.repeat(counts)).to(slots.device)]] = True
        return spans if max(counts) > 1 and sum(end - start for _, start, end in spans) < sum(counts) else None

    def _exact(self, text: PagedText) -> np.ndarray:
        return self.exact[text.slots].cpu().numpy()

    def _complete(self, text: PagedText) -> None:
        """Give the text the dense model's keys and values."""
        if not (exact := self._exact(text)).all():
            text.run(text.span(int(exact.argmin()), len(exact)), range(len(text.layers)))
            self.exact[text.slots] = True

    def _read(self, text: PagedText) -> Reading | None:
        """None if the prompt has run at full depth. Estimates never replace what another request has made exact."""
        if len(text.ids) > self.step_tokens:
            self.reserve = None
        exact = self._exact(text)
        start = int(exact.argmin())
        if exact[start:].any() or not may_be_skimmed(self.config, text.ids, start):
            self._complete(text)
            return None
        reading = _AgreedReading(text.decoder, start, text.ids)
        list(reading.read(text))
        self.exact[text.slots[: reading.exact]] = True
        if not reading.is_open:
            logger.debug("A prompt of %d tokens ran at full depth, because %s.", reading.length, reading.refusal)
            return None
        logger.debug("A prompt of %d tokens was skimmed, but for %d.", reading.length, CHUNK * (~reading.skimmed).sum())
        reading.states = reading.states.cpu()
        return reading

    def _deepen(self, reading: Reading, ids: Sequence[int], pages: Pages, row: int) -> None:
        if len(chunks := reading.demands(ids[reading.length :])):
            text = PagedText(self.backbone, pages, row, ids[: reading.tail])
            reading.skimmed[np.flatnonzero(self._exact(text)) // CHUNK] = False
            if reading.skimmed[chunks].any():
                reading.deepen_on_demand(text, chunks)
