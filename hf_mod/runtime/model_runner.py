"""From a step's chunks to their logits: one flat batch, which an engine runs against the pool."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_mod.model.batch import Batch, to_device
from hf_mod.model.budget_controller import BudgetController
from hf_mod.model.budgets import ALL_PASS, Setting
from hf_mod.model.cached_text import CachedText
from hf_mod.model.engine import Engine, ForwardPass, Result
from hf_mod.model.engine_registry import REFERENCE, choose
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.prompts import Prompt
from hf_mod.model.reading import Reading
from hf_mod.runtime.kv_pool import KVPool
from hf_mod.runtime.sampler import logprobs_of
from hf_mod.runtime.scheduler import Chunk
from hf_mod.runtime.sequence import Sequence

UNCUT = Setting(1.0, 0.0)  # for a unit whose tokens bring their own thresholds
SCORED_AT_ONCE = 128  # of a prompt's tokens, whose logits each take a whole vocabulary


class ModelRunner:
    def __init__(self, model: MoDForCausalLM, pool: KVPool) -> None:
        self.model, self.decoder, self.pool = model, model.model, pool
        config = model.config
        # A threshold that lets every token through stands for budget 1.0 only where no gate scales the update.
        self._mixes_budgets = config.gate == "none" and config.units != ["experts"]

    def group(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """The chunks that can share a pass. That is usually all of them, whatever their budgets."""
        groups: dict[Any, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            routing = chunk.sequence.routing
            mixes = self._mixes_budgets and routing.held_budget is None
            budgets = None if mixes else (routing.key, routing.prompt_key, routing.held_budget)
            groups[budgets, chunk.sequence.long_rope, chunk.sequence.scores_prompt].append(chunk)
        return list(groups.values())

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """Each chunk's logits, [chunk.logits, vocabulary]. After an error, the same chunks can run again."""
        for sequence in (chunk.sequence for chunk in chunks):
            if sequence.reading is not None and len(demanded := sequence.demands()):
                sequence.reading.deepen_on_demand(self._text(sequence), demanded)
        forward, counts = self._prepare(chunks), [end - start for _, start, end in chunks]
        engine, fallback = choose(self.decoder.engine, self.decoder, forward)
        if engine is REFERENCE and len(chunks) > 1 and max(counts) > 1:  # it would pad each row to the longest
            at = counts.index(max(counts))
            parts = chunks[:at], chunks[at : at + 1], chunks[at + 1 :]
            return [logits for part in parts if part for logits in self.run(part)]
        result = engine.run(self.decoder, forward)
        if forward.hold is not None:
            forward.hold.close()
        self._note_shares(chunks, forward, result)
        for chunk, hidden in zip(chunks, _split(result.hidden, counts), strict=True):
            chunk.sequence.engine, chunk.sequence.fallback = engine.name, fallback
            if chunk.sequence.scores_prompt:
                self._score_prompt(chunk, hidden, engine)
        wanted = [chunk.logits for chunk in chunks]
        hidden = result.hidden if wanted == counts else result.hidden[_last_tokens(chunks, 0)]
        logits = self.model.head(hidden, engine) if len(hidden) else hidden
        return _split(logits, wanted)

    def read(self, sequence: Sequence) -> Tensor | None:
        """The next piece of a prompt's question routing. After the last one, the logits, [1, vocabulary]."""
        if sequence.reading is None:
            sequence.reading = Reading(self.decoder, sequence.computed, sequence.token_ids)
            sequence.unread = self._read(sequence, sequence.reading)
            self.pool.shares.numpy()[self.pool.slots(sequence, sequence.computed, sequence.prompt_length)] = 1
        assert sequence.unread is not None
        if next(sequence.unread, True) is None:
            return None
        sequence.unread = None
        hidden = self.decoder.final_norm(sequence.reading.hidden)
        return self.model.head(hidden, REFERENCE if sequence.engine == REFERENCE.name else None)

    def _read(self, sequence: Sequence, reading: Reading) -> Iterator[None]:
        yield from reading.read(text := self._text(sequence))
        assert text.ran_on is not None
        sequence.engine, sequence.fallback = text.ran_on[0].name, text.ran_on[1]

    def _text(self, sequence: Sequence) -> CachedText:
        slots = torch.from_numpy(self.pool.slots(sequence, 0, len(sequence.token_ids))).to(self.pool.device)
        return CachedText(self.decoder, self.pool.cache, sequence.token_ids, slots, self.decoder.engine)

    def _batch(self, chunks: list[Chunk]) -> Batch:
        """In the slot table, each row's cached tokens and its new ones both end at the right."""
        past, length = max(chunk.start for chunk in chunks), max(end - start for _, start, end in chunks)
        table, ids = np.full((len(chunks), past + length), -1, np.int32), np.zeros((len(chunks), length), np.int64)
        for row, (sequence, start, end) in enumerate(chunks):
            slots = self.pool.slots(sequence, 0, end)
            table[row, past - start : past], table[row, start - end :] = slots[:start], slots[start:]
            ids[row, start - end :] = sequence.token_ids[start:end] + sequence.draft
        self.pool.point_at(table, past)
        device, mask = self.pool.device, torch.from_numpy(table >= 0) if len(chunks) > 1 else None
        batch, first = Batch(len(chunks), length, past, mask, None, device), chunks[0].sequence
        batch.ids = to_device(torch.from_numpy(ids), device)
        batch.generated = all(start >= sequence.prompt_length for sequence, start, _ in chunks)
        batch.rope_length = len(first.token_ids) if first.long_rope else None
        return batch

    def _prepare(self, chunks: list[Chunk]) -> ForwardPass:
        batch, routings = self._batch(chunks), [chunk.sequence.routing for chunk in chunks]
        counts, first = [end - start for _, start, end in chunks], routings[0]
        in_prompt = np.concatenate([np.arange(start, end) < each.routing.routed for each, start, end in chunks])
        mixed = len({(each.key, each.prompt_key) for each in routings}) > 1
        settings = {unit: UNCUT for each in routings for unit in each.settings} if mixed else first.settings
        own = {unit: UNCUT for each in routings for unit in each.prompt_settings} if mixed else first.prompt_settings
        prompt = Prompt(to_device(torch.from_numpy(in_prompt), batch.device), own, 1.0) if in_prompt.any() else None
        units = self.decoder.units(settings if prompt is None else settings | own)
        forward = ForwardPass(batch, units, settings, self.pool.cache, first.budget, prompt=prompt)
        if mixed and (settings or prompt):
            columns = {unit: column for column, unit in enumerate(self.decoder.costs.units)}
            table = np.pad([each.thresholds for each in routings], [(0, 0), (0, 0), (0, 1)], constant_values=ALL_PASS)
            table = table[..., [columns.get(unit, -1) for unit in units]]
            table = table[np.repeat(range(len(chunks)), counts), in_prompt * 1]
            forward.thresholds = to_device(torch.from_numpy(table), batch.device).T
        if first.held_budget is not None:
            exempt = None if prompt is None else prompt.tokens
            forward.hold = BudgetController(
                self.decoder.costs, settings, first.held_budget, batch, forward.cache, exempt
            )
        unwanted = [chunk for chunk in chunks if chunk.end - chunk.start > max(chunk.logits, 1)]
        if unwanted and all(chunk.sequence.routing.spares for chunk in unwanted):
            forward.wanted = batch.first.clone()  # attention needs a query in each row
            forward.wanted[_last_tokens(chunks, 1)] = True
        return forward

    def _note_shares(self, chunks: list[Chunk], forward: ForwardPass, result: Result) -> None:
        """They stay with the keys and values, so that a cached prompt realises the budget that a new one would."""
        shares, slots = self.pool.shares.numpy(), np.concatenate([self.pool.slots(*chunk) for chunk in chunks])
        shares[slots] = 1
        if not (routed := forward.routed):
            return
        if result.keeps is not None:
            keeps = result.keeps[[at for at, unit in enumerate(forward.units) if unit in routed]].T
        else:
            keeps = torch.stack([decision.keep for decision in result.decisions().values()], 1).cpu().numpy()
        columns = [column for column, unit in enumerate(self.decoder.costs.units) if unit in routed]
        shares[slots[:, None], columns] = keeps.mean(2) if keeps.ndim == 3 else keeps  # of a token's picks of experts

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, engine: Engine) -> None:
        sequence, start, end = chunk
        scored, end = sequence.prompt_logprobs, min(end, sequence.prompt_length - 1)
        for first in range(max(start, len(scored)), end, SCORED_AT_ONCE):
            last = min(first + SCORED_AT_ONCE, end)
            logits = self.model.head(hidden[first - start : last - start], engine)
            scored += logprobs_of(
                logits, sequence.token_ids[first + 1 : last + 1], sequence.params.prompt_logprobs or 0
            )


def _split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """A decode step has pushed PyTorch's code out of the processor's caches, so even a split is worth sparing."""
    return [tensor] if len(sizes) == 1 else list(tensor.split_with_sizes(sizes))


def _last_tokens(chunks: list[Chunk], least: int) -> Tensor:
    """Where in the batch the tokens stand that need logits, or each chunk's `least` last ones if those are more."""
    ends = accumulate(end - start for _, start, end in chunks)
    spans = (range(end - max(chunk.logits, least), end) for chunk, end in zip(chunks, ends, strict=True))
    return torch.tensor([at for span in spans for at in span], dtype=torch.long)
