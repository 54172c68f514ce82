"""From the requests that the scheduler has chosen to each one's next logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from hf_mod.batching.job import Job
from hf_mod.engines.pages import PagedLayer
from hf_mod.model.batch import Batch
from hf_mod.model.budgets import ALL_PASS, Setting
from hf_mod.model.engine import ForwardPass
from hf_mod.model.engine_registry import choose
from hf_mod.model.kv_cache import prepare_cache
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.passes import want_only
from hf_mod.model.prompts import Prompt

UNCUT = Setting(1.0, 0.0)  # for a unit whose tokens bring their own thresholds


class Row(NamedTuple):
    """One request's part of a step: its tokens from `start` to `end`."""

    job: Job
    ids: list[int]  # all that it has so far
    start: int
    end: int
    blocks: list[int]  # of the paged cache


def why_alone(model: MoDForCausalLM) -> str | None:
    """Why this model's requests cannot share a pass, or None if they can."""
    config = model.config
    ropes = str(getattr(config.text_config, "rope_parameters", None))
    reasons = {
        "skipped tokens leave no keys and values": not config.keep_kv,
        "each text holds its own budget": config.hold_budget,
        "the routers have gates, or no-op experts": config.gate != "none" or config.units == ["experts"],
        "RoPE's angles change with the text's length": "'longrope'" in ropes or "'dynamic'" in ropes,
        "the model is spread over several devices": len({p.device for p in model.parameters()}) > 1,
        "the cuda engine reads no paged cache": model.model.engine == "cuda",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def alone(model: MoDForCausalLM, row: Row) -> Tensor:
    """[1, vocabulary], from an ordinary pass with the request's own cache."""
    job = row.job
    if not row.start:
        job.cache = prepare_cache(model.config, None)
    inputs = model.prepare_inputs_for_generation(
        torch.tensor([row.ids[: row.end]], device=model.device),
        next_sequence_length=row.end - row.start,
        is_first_iteration=not row.start,
        cache=job.cache,
        prompt_length=job.prompt_length if job.routed else None,
    )
    options = {"budget": job.budget, "prompt_budget": job.prompt_budget}
    return model(**inputs | options | {"logits_to_keep": 1, "use_cache": True, "trace": job.trace}).logits[:, -1]


class Together:
    """Runs requests in one pass. Within a block of Transformers' cache, the order is layer, K or V, head and token."""

    def __init__(self, model: MoDForCausalLM, paged: Any, page: int) -> None:
        shape, self.model, self.page = model.model.costs.shape, model, page
        pool, span = paged.cache_tensor.view(paged.dtype).view(-1, shape.head_dim), shape.kv_heads * page
        self.block_slots = 2 * len(shape.windows) * span
        pools = ((pool[start:], pool[start + span :]) for start in range(0, self.block_slots, 2 * span))
        self.cache = Cache(layers=[PagedLayer(each, shape.kv_heads, page) for each in pools])

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """[rows, vocabulary]"""
        decoder, request = self.model.model, self._request(rows)
        engine, fallback = choose(decoder.engine, decoder, request)
        counts = [row.end - row.start for row in rows]
        if engine.name != "cpu" and len(rows) > 1 and max(counts) > 1:  # the PyTorch reference would pad to the longest
            at = counts.index(max(counts))
            return torch.cat([self(part) for part in (rows[:at], rows[at : at + 1], rows[at + 1 :]) if part])
        result = engine.run(decoder, request)
        if any(row.job.trace is not None for row in rows):
            decisions, everyone = result.decisions(), torch.ones_like(request.batch.first)
            keeps = torch.stack([decisions[u].keep if u in decisions else everyone for u in decoder.costs.units])
            for row, own in zip(rows, keeps.split(counts, 1), strict=True):
                row.job.note(row.start, own.clone(), engine.name, fallback, result.spared)
        return self.model.head(result.hidden[np.cumsum(counts) - 1], engine)

    def _batch(self, rows: Sequence[Row]) -> Batch:
        """As a padded batch, in which each row's cached tokens and its new ones both end at the right."""
        past, length = max(row.start for row in rows), max(row.end - row.start for row in rows)
        slots, ids = np.full((len(rows), past + length), -1, np.int32), np.zeros((len(rows), length), np.int64)
        for line, (_, tokens, start, end, blocks) in enumerate(rows):
            own = (np.array(blocks)[:, None] * self.block_slots + np.arange(self.page)).ravel()
            slots[line, past - start : past], slots[line, start - end :] = own[:start], own[start:end]
            ids[line, start - end :] = tokens[start:end]
        device = self.model.device
        entries = torch.from_numpy(slots).to(device)
        for layer in self.cache.layers:
            layer.entries = entries
        batch = Batch(len(rows), length, past, entries >= 0, None, device)
        batch.ids = torch.from_numpy(ids).to(device)
        return batch

    def _request(self, rows: Sequence[Row]) -> ForwardPass:
        decoder, batch = self.model.model, self._batch(rows)
        settings = {unit: UNCUT for row in rows if row.end > row.job.routed for unit in row.job.settings}
        for_prompts = {unit: UNCUT for row in rows if row.start < row.job.routed for unit in row.job.prompt_settings}
        request = ForwardPass(batch, decoder.units(settings | for_prompts), settings, self.cache)
        if settings or for_prompts:
            lines = batch.tokens.cells // batch.length
            in_prompt = batch.order < lines.new_tensor([row.job.routed for row in rows])[lines]
            request.prompt = Prompt(in_prompt, for_prompts, 1.0)
            columns = {unit: column for column, unit in enumerate(decoder.costs.units)}
            table = F.pad(torch.stack([row.job.thresholds for row in rows]), (0, 1), value=ALL_PASS).to(lines.device)
            table = table[..., [columns.get(unit, -1) for unit in request.units]]
            request.thresholds = table[lines, in_prompt.long()].T
        if batch.length > 1:
            want_only(decoder, request, slice(-1, None))
        return request
