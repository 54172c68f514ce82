"""Question routing within an ordinary forward pass: each row is read by itself, in place in the batch's KV cache."""

import copy
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Cache

from .batch import Batch
from .cached_text import CachedText
from .decoder import Decoder
from .dynamic_cache import Skim
from .engine import Engine, ForwardPass
from .longrope import original_context
from .outputs import MoDModelOutput
from .passes import run_pass
from .prompts import prompt_lengths
from .question_router import CHUNK
from .reading import Reading, dense_flops, may_be_skimmed
from .report import RoutingReport
from .slot_table import TableLayer
from .trace import Pass, Trace


def why_not_covered(decoder: Decoder) -> str | None:
    """Why no prompt of this model is skimmed."""
    if original_context(decoder.config) is not None:
        return "LongRoPE's angles change with the text's length"
    if not decoder.question_router.gate.radius:
        return "its gate is shut: it could not be skimmed safely, or its backbone has changed since"
    return None


def question_pass(
    decoder: Decoder, forward: ForwardPass, prompt_length: Any, last_only: bool, **options: Any
) -> tuple[MoDModelOutput, Engine] | None:
    """The pass's result, or None to leave it to an engine. `prompt_length` is None unless the prompt may be skimmed.

    A skimmed text depends on its question. So whatever comes after it, but for a decode step, first reads it again.
    """
    batch, cache, name = forward.batch, forward.cache, options.get("engine") or decoder.engine
    skim = None if cache is None else cache.layers[0].skim
    if skim is None and (prompt_length is None or batch.length < decoder.config.shortest_skim):
        return None
    if skim is not None and skim.follows and batch.length == 1 and not forward.settings and batch.embeds is None:
        return _decode_step(decoder, forward, skim, name, options)
    whole = prompt_length is not None and _is_whole_prompt(batch, prompt_length)
    reason = _why_dense(forward, skim, whole, last_only) or why_not_covered(decoder)
    if reason is None:
        return _prompt(decoder, forward, skim, name, options)
    if prompt_length is not None:
        warn_dense(decoder, batch.length, reason)
    if skim is not None and cache is not None:
        with torch.no_grad():
            _finish(decoder, batch, cache, skim, name)
    return None


def warn_dense(decoder: Decoder, length: int, reason: str) -> None:
    if length >= decoder.config.shortest_skim:
        warnings.warn(f'prompt_budget="auto" runs this prompt at full depth, because {reason}.', stacklevel=3)


def _is_whole_prompt(batch: Batch, prompt_length: Any) -> bool:
    lengths = batch.flatten((batch.column_order[:, -1:] + 1).expand(-1, batch.length))
    return bool((batch.column_order[:, -1] >= 0).all() and (lengths == prompt_lengths(prompt_length, batch)).all())


def _why_dense(forward: ForwardPass, skim: Skim | None, whole: bool, last_only: bool) -> str | None:
    batch = forward.batch
    reasons = {
        "there is no KV cache": forward.cache is None,
        "the pass does not hold the prompt's end, or holds more": not whole,
        "more is asked for than the last token's logits": not last_only or forward.wants_states,
        "its cache has tokens that question routing has not seen": bool(batch.past) and skim is None,
        "gradients are on": torch.is_grad_enabled() or torch.compiler.is_compiling(),
        "it comes as embeddings, or with token types": batch.embeds is not None or batch.token_types is not None,
        "it has positions of its own": not torch.equal(batch.positions, batch.order),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _text(decoder: Decoder, batch: Batch, cache: Cache, skim: Skim, row: int, engine: str) -> CachedText:
    columns = (batch.column_order[row, : skim.ids.shape[1]] >= 0).nonzero()[:, 0]
    layers = [TableLayer(*(each[row, None] for each in layer.buffers())) for layer in cache.layers]
    return CachedText(decoder, Cache(layers=layers), skim.ids[row, columns].tolist(), columns.int(), engine)


def _reserve(decoder: Decoder, batch: Batch, cache: Cache) -> None:
    """A cache that has been reordered or copied has no buffers for `_text` until then."""
    for layer in cache.layers:
        layer.reserve(batch, decoder.costs.shape, layer.kv_dtype)


def _exact(batch: Batch, skim: Skim | None, row: int) -> int:
    """How many of a row's cached tokens are as the dense model has them."""
    cached, reading = int((batch.column_order[row, : batch.past] >= 0).sum()), skim and skim.readings[row]
    return min(cached, reading.exact) if reading and reading.is_open else cached


def _prompt(
    decoder: Decoder, forward: ForwardPass, old: Skim | None, name: str, options: dict[str, Any]
) -> tuple[MoDModelOutput, Engine]:
    batch, cache = forward.batch, forward.cache
    assert cache is not None
    assert batch.ids is not None
    for layer in cache.layers:
        layer.commit(batch, layer.reserve(batch, decoder.costs.shape, layer.kv_dtype))
    skim = Skim(batch.ids.clone() if old is None else torch.cat([old.ids, batch.ids], 1), [], follows=True)
    try:
        engine, fallback = _read_rows(decoder, batch, cache, skim, old, name)
    except BaseException:  # the cache must not count tokens that it has no keys for
        cache.crop(-batch.length)
        raise
    cache.layers[0].skim = skim if any(reading.is_open for reading in skim.readings) else None
    report = partial(_prompt_report, decoder, batch, list(map(copy.copy, skim.readings)), engine.name)
    if (trace := options.get("trace")) is not None:
        trace.passes.append(Pass(engine.name, fallback, report))
    hidden = decoder.final_norm(torch.cat([reading.hidden for reading in skim.readings]))[:, None]
    return MoDModelOutput(hidden, cache, routing=report() if options.get("output_routing") else None), engine


def _read_rows(
    decoder: Decoder, batch: Batch, cache: Cache, skim: Skim, old: Skim | None, name: str
) -> tuple[Engine, str | None]:
    """Give `skim` each row's reading. It returns the last pass's engine, and why if that fell back."""
    assert batch.ids is not None
    for row in range(batch.rows):
        if row and not batch.past and all(torch.equal(*x[row - 1 : row + 1]) for x in (batch.ids, batch.column_order)):
            for buffer in (each for layer in cache.layers for each in layer.buffers()):  # as beams start
                buffer[row] = buffer[row - 1]
            skim.readings.append(copy.copy(skim.readings[-1]))
            continue
        text, start = _text(decoder, batch, cache, skim, row, name), _exact(batch, old, row)
        skim.readings.append(reading := Reading(decoder, start, text.ids))
        if not (may_skim := may_be_skimmed(decoder.config, text.ids, start)):
            warn_dense(decoder, reading.length - start, "its system prompt or first turn is long")
        list(reading.read(text, may_skim))
    assert text.ran_on is not None
    return text.ran_on


def _decode_step(
    decoder: Decoder, forward: ForwardPass, skim: Skim, name: str, options: dict[str, Any]
) -> tuple[MoDModelOutput, Engine]:
    batch, cache = forward.batch, forward.cache
    assert cache is not None
    assert batch.ids is not None
    flops = 0.0
    for row, token in zip(batch.tokens.cells.tolist(), batch.flatten(batch.ids).tolist(), strict=True):
        if not (reading := skim.readings[row]).skimmed.any():
            continue
        answer = skim.ids[row, batch.column_order[row, :-1] >= reading.length]
        if len(chunks := reading.demands([*answer.tolist(), token])):
            before = reading.flops.sum()
            _reserve(decoder, batch, cache)
            with torch.no_grad():
                reading.deepen_on_demand(_text(decoder, batch, cache, skim, row, name), chunks)
            flops += float(reading.flops.sum() - before)
    output, engine = run_pass(decoder, forward, **options)
    cache.layers[0].skim = skim._replace(ids=torch.cat([skim.ids, batch.ids], 1))
    trace: Trace | None = options.get("trace")
    if trace is not None:
        trace.passes[-1] = trace.passes[-1]._replace(report=partial(_with_deepening, trace.passes[-1].report, flops))
    if output.routing is not None:
        output.routing.deepening_flops = flops
    return output, engine


def _with_deepening(report: Any, flops: float) -> RoutingReport:
    (own := report()).deepening_flops = flops
    return own


def _finish(decoder: Decoder, batch: Batch, cache: Cache, skim: Skim, name: str) -> None:
    """Make the cached tokens what the dense model would have made them."""
    _reserve(decoder, batch, cache)
    for row in range(batch.rows):
        text = _text(decoder, batch, cache, skim, row, name)
        if (start := _exact(batch, skim, row)) < len(text.ids):
            list(Reading(decoder, start, text.ids).read(text, may_skim=False))
    cache.layers[0].skim = None


def _prompt_report(decoder: Decoder, batch: Batch, readings: list[Reading], engine: str) -> RoutingReport:
    """What a row has spent on cached tokens that it read again counts for its first new one."""
    units, real = decoder.costs.units, (batch.column_order[:, batch.past :] >= 0).cpu()
    flops, dense = torch.zeros(2, *real.shape, dtype=torch.float64)
    deep, prompt = real.clone(), torch.zeros_like(real)
    for row, reading in enumerate(readings):
        columns = np.arange(reading.length - int(real[row].sum()), reading.length)
        own = reading.flops[columns]
        own[0] += reading.flops[: columns[0]].sum()
        flops[row, real[row]] = torch.from_numpy(own)
        dense[row, real[row]] = torch.from_numpy(dense_flops(decoder, columns, range(reading.upper.stop), 1))
        deep[row, real[row]] = torch.from_numpy(~reading.skimmed[columns // CHUNK])
        prompt[row] = real[row] & reading.gated
    decisions = torch.stack([real if unit.layer < decoder.config.skim_layers else deep for unit in units])
    unscored = torch.full(decisions.shape, torch.nan)
    return RoutingReport(
        units=tuple(unit.name for unit in units),
        scores=unscored,
        margins=unscored,
        projection_flops=unscored[0],
        decisions=decisions,
        shares=decisions.double(),
        flops=flops,
        dense_flops=dense,
        executed_flops=flops,
        prompt=prompt,
        engine=engine,
    )
