"""The engine's self-check against the PyTorch reference, on the user's own model and device."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.model.decoder import Decoder
from hf_mod.model.dynamic_cache import prepare_cache
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.model.engine_registry import REFERENCE
from hf_mod.model.flops import Unit

# Of the last hidden states and of the scores, relative to their size.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
LENGTH = 200  # tokens in a row of a check: more than a tile of queries or keys, and no multiple of one
TIMINGS = 3

Run = Callable[[ForwardPass], Result]


class Verdict(NamedTuple):
    wrong: str | None = None  # why the engine must not run
    slow: str | None = None  # why "auto" does not take it


class SelfCheck:
    """A pass over random tokens that is routed as `like` is: a prefill, or a decode `step` after one."""

    def __init__(self, decoder: Decoder, like: ForwardPass, rows: int, step: bool) -> None:
        config, draw = decoder.config, torch.Generator().manual_seed(0)
        length = min(max(8, LENGTH // rows) if step else LENGTH, config.max_position_embeddings)
        ids = torch.randint(config.vocab_size, (rows, length), generator=draw, device="cpu").to(like.batch.order.device)
        self.decoder, self.like, self.ids = decoder, like, ids
        self.cache = prepare_cache(config, None) if step else None
        if step:
            REFERENCE.run(decoder, ForwardPass(decoder.batch(ids[:, :-1]), decoder.units({}), {}, self.cache))
            self.ids = ids[:, -1:]

    def verdict(self, run: Run) -> Verdict:
        def reference(forward: ForwardPass) -> Result:
            return REFERENCE.run(self.decoder, forward)

        self._once(run)  # compiles and captures, so that what is compared is what will run
        ours = self._once(run)[0]
        decisions = ours.decisions()
        theirs = self._once(reference, {unit: decision.keep for unit, decision in decisions.items()} or None)[0]
        errors = [_error(ours.hidden, theirs.hidden)]
        if decisions:
            own_margins, margins = (
                torch.stack([each[unit].margin for unit in decisions]) for each in (decisions, theirs.decisions())
            )
            errors.append(_error(own_margins, margins, torch.stack([each.score for each in decisions.values()])))
        for error in errors:
            if not error <= TOLERANCE[ours.hidden.dtype]:
                return Verdict(wrong=f"on this device its results differ from the PyTorch reference's by {error:.1%}")
        own, other = (min(self._once(engine)[1] for _ in range(TIMINGS)) for engine in (run, reference))
        if own < other:
            return Verdict()
        return Verdict(
            slow=f"on this device it took {1e3 * own:.1f} ms where the PyTorch reference took {1e3 * other:.1f}"
        )

    def _once(self, run: Run, replay: dict[Unit, Tensor] | None = None) -> tuple[Result, float]:
        batch, settings, prompt = self.decoder.batch(self.ids, cache=self.cache), self.like.settings, self.like.prompt
        if prompt is not None:
            prompt = prompt._replace(tokens=batch.order < batch.length * 7 // 8)
        units = self.decoder.units(settings if prompt is None else settings | prompt.settings)
        start = time.perf_counter()
        result = run(ForwardPass(batch, units, settings, self.cache, replay=replay, prompt=prompt))
        result.hidden[0, 0].item()  # waits for the device
        seconds = time.perf_counter() - start
        if self.cache is not None:
            self.cache.crop(-1)
        return result, seconds


def _error(ours: Tensor, theirs: Tensor, size: Tensor | None = None) -> float:
    """Relative to `theirs`, or to a `size` of at least 1."""
    scale = _rms(theirs).clamp(min=1e-12) if size is None else _rms(size).clamp(min=1)
    return float(_rms(ours.float() - theirs.float()) / scale)


def _rms(values: Tensor) -> Tensor:
    return values.float().square().mean().sqrt()
