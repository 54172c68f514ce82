"""The engine's trial against the plain path, on the user's own model and device."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_mod.model.cache import prepare_cache
from hf_mod.model.choice import PLAIN
from hf_mod.model.engine import Request, Result

# Of the last hidden states and of the scores, relative to their size. Rounding alone gives about a fifth of this.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
CONTEXT = 24  # tokens before a trial step
TIMINGS = 3


class Verdict(NamedTuple):
    wrong: str | None = None  # why the engine must not run
    slow: str | None = None  # why "auto" does not take it


def trial(run: Callable[[Request], Result], decoder: Any, like: Request, rows: int, length: int) -> Verdict:
    """Compare `run` with the plain path on random tokens, routed as in `like`. A `length` of 1 is a decode step."""
    device, config = like.batch.order.device, decoder.config
    past = min(CONTEXT, config.max_position_embeddings - 1) if length == 1 else 0
    draw = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (rows, past + length), generator=draw, device="cpu").to(device)
    units, cache = decoder.units(like.settings), prepare_cache(config, None) if past else None

    def request(tokens: Tensor) -> Request:
        return Request(decoder.batch(tokens, cache=cache), units, like.settings, cache)

    def plain(asked: Request) -> Result:
        return PLAIN.run(decoder, asked)

    def once(engine: Callable[[Request], Result], replay: Any = None) -> tuple[Result, float]:
        asked = replace(request(ids[:, past:]), replay=replay)
        start = time.perf_counter()
        result = engine(asked)
        result.hidden[0, 0].item()  # waits for the device
        seconds = time.perf_counter() - start
        if cache is not None:
            cache.crop(-1)
        return result, seconds

    if past:
        plain(request(ids[:, :past]))
    once(run)  # compiles and captures, so that what is compared is what will run
    ours = once(run)[0]
    decisions = ours.decisions()
    theirs = once(plain, {unit: decision.keep for unit, decision in decisions.items()} or None)[0]
    errors = [_error(ours.hidden, theirs.hidden)]
    if decisions:
        scores = [torch.stack([each[unit].score for unit in decisions]) for each in (decisions, theirs.decisions())]
        errors.append(_error(*scores, least=1.0))
    for error in errors:
        if not error <= TOLERANCE[ours.hidden.dtype]:
            return Verdict(wrong=f"on this device its results differ from the plain path's by {error:.1%}")
    own, other = (min(once(engine)[1] for _ in range(TIMINGS)) for engine in (run, plain))
    if own < other:
        return Verdict()
    return Verdict(slow=f"on this device it took {1e3 * own:.1f} ms where the plain path took {1e3 * other:.1f}")


def _error(ours: Tensor, theirs: Tensor, least: float = 1e-12) -> float:
    ours, theirs = ours.float(), theirs.float()
    return float((ours - theirs).square().mean().sqrt() / theirs.square().mean().sqrt().clamp(min=least))
