"""The engine's self-check against the PyTorch reference, on the user's own model and device."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.engines.cuda.check_passes import Piece, passes, scripts
from hf_mod.engines.cuda.pass_kind import PassKind
from hf_mod.engines.plan import Plan
from hf_mod.model.decoder import Decoder
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.engine_registry import REFERENCE

# Of hidden states, keys, values and scores, relative to their size. One token may be off by `OUTLIER` times as much.
TOLERANCE, OUTLIER = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.15}, 4
ATTENTION_TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.01, torch.bfloat16: 0.03}
CLEAR = 0.01  # a margin that is nearer to its threshold may be rounded to either side
TIMINGS = 2

Run = Callable[[ForwardPass], Result]


class Verdict(NamedTuple):
    wrong: str | None = None  # why the engine must not run
    slow: str | None = None  # why "auto" does not take it


class SelfCheck:
    """For passes of this `kind`, which `run` takes. They are routed as `like` is."""

    def __init__(self, decoder: Decoder, plan: Plan, kind: PassKind, like: ForwardPass, run: Run) -> None:
        self.decoder, self.plan, self.kind, self.like = decoder, plan, kind, like
        self.run, self.reference = run, partial(REFERENCE.run, decoder)

    def verdict(self) -> Verdict:
        if fault := next(self._faults(), None):
            return Verdict(wrong=f"on this device its {fault}")
        own, other = (min(self._seconds(run) for _ in range(TIMINGS)) for run in (self.run, self.reference))
        if own < other:
            return Verdict()
        return Verdict(
            slow=f"on this device it took {1e3 * own:.1f} ms where the PyTorch reference took {1e3 * other:.1f}"
        )

    def _faults(self) -> Iterator[str]:
        from hf_mod.engines.cuda.check_attention import attention_errors

        for error in attention_errors(self.plan, self.kind):
            if not error <= ATTENTION_TOLERANCE[self.plan.dtype]:
                yield f"attention differs from the formula by {error:.1%}"
        for script in scripts(self.kind):  # each side has its own KV cache, and so reads what it has written itself
            for ours, theirs in zip(self._passes(script), self._passes(script), strict=True):
                yield from self._compare(ours, theirs)

    def _passes(self, script: list[Piece]) -> Iterator[ForwardPass]:
        for forward in passes(self.decoder, self.plan, self.kind, self.like, script):
            if self.kind.bucket and not forward.batch.past:  # a prompt is another kind of pass
                self.reference(replace(forward, settings={}, thresholds=None))
            else:
                yield forward

    def _compare(self, forward: ForwardPass, twin: ForwardPass) -> Iterator[str]:
        """Rounding can flip a threshold, so the reference follows our decisions, and our margins must explain them."""
        ours, tolerance = self.run(forward), TOLERANCE[self.plan.dtype]
        decisions, first = ours.decisions(), forward.batch.first
        theirs = self.reference(replace(twin, replay={unit: each.keep for unit, each in decisions.items()} or None))
        wanted = torch.ones_like(first) if forward.wanted is None else forward.wanted
        pairs = (ours.hidden[wanted], theirs.hidden[wanted]), *zip(_stored(forward), _stored(twin), strict=True)
        errors = [_rms(own.float() - other, 1) / _rms(other, 1) for own, other in pairs]
        if decisions:
            scores, margins, keeps = map(torch.stack, zip(*decisions.values(), strict=True))
            expected = torch.stack([each.margin for each in map(theirs.decisions().__getitem__, decisions)])
            errors.append(_rms(margins - expected, 0) / _rms(scores).clamp(min=1))
            if forward.thresholds is not None:
                margins = margins - forward.thresholds[list(map(forward.units.index, decisions))]
            needed = torch.stack([wanted | (unit.layer < len(self.plan.attention) - 1) for unit in decisions])
            if ((keeps != ((margins > 0) | first) & needed) & (margins.abs() > CLEAR)).any():
                yield "decisions do not follow from its scores"
        for error in errors:
            if not (_rms(error) <= tolerance and error.max() <= OUTLIER * tolerance):
                yield f"results differ from the PyTorch reference's by up to {float(error.max()):.1%}"

    def _seconds(self, run: Run) -> float:
        seconds = 0.0
        for forward in self._passes(scripts(self.kind)[-1]):
            forward.batch.order[0].item()  # waits for the device
            start = time.perf_counter()
            run(forward).hidden[0, 0].item()
            seconds += time.perf_counter() - start
        return seconds


def _stored(forward: ForwardPass) -> list[Tensor]:
    """The keys and the values in the pass's last layer, [tokens, heads * head_dim], as the reference finds them."""
    if forward.cache is None:
        return []
    keys, values, order, _ = forward.cache.layers[forward.units[-1].layer].read(forward.batch, None)
    return [each.transpose(1, 2)[order >= 0].flatten(1) for each in (keys, values)]


def _rms(values: Tensor, axis: int | None = None) -> Tensor:
    return values.float().square().mean(axis).sqrt().clamp(min=1e-12)
