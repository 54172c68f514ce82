"""What settles which kernels a pass launches. Each kind of pass must pass its own self-check before it runs."""

from itertools import pairwise
from typing import NamedTuple

import torch

from hf_mod.engines.plan import Plan
from hf_mod.model.budgets import NONE_PASS
from hf_mod.model.decoder import Decoder
from hf_mod.model.engine import ForwardPass
from hf_mod.model.flops import Unit

MAX_STEP_TOKENS = 256
LONG = 2048  # tokens. From there a sort takes several rounds, and plain causal attention goes to PyTorch's kernels.
MIN_GATHERED = 256  # tokens. Fewer take as long as reading the weights does, so leaving some out saves nothing.
HOST_SECONDS = 6e-4  # to launch a layer that gathers
TENSOR_FLOPS = {(8, 0): 2e12, (9, 0): 4.5e12, (10, 0): 9e12}  # roughly, of one multiprocessor, by compute capability


class PassKind(NamedTuple):
    cached: bool
    paged: bool
    routed: bool
    gate: str
    bucket: int = 0  # a decode step's tokens, rounded up to a power of two. The other fields are a prefill's.
    prompted: bool = False
    gathers: bool = False
    long: bool = False
    stream: torch.dtype | None = None  # of a pass over some of the layers
    overruled: bool = False
    neighbours: frozenset[tuple[object, object]] = frozenset()  # one kernel ends a unit and starts the next


def kind_of(decoder: Decoder, plan: Plan, forward: ForwardPass) -> PassKind:
    """A pass without units asks on behalf of dense passes over some of the layers, as question routing makes them."""
    batch, cache, prompted = forward.batch, forward.cache, forward.prompt is not None
    tokens, stream = len(batch.order), None if forward.stream is None else forward.stream.dtype
    stream = stream if forward.units else plan.dtype
    paged = cache is not None and cache.layers[0].entries is not None
    kind = PassKind(cache is not None, paged, bool(forward.settings), decoder.config.gate)
    decodes = batch.past and (batch.length == 1 or batch.generated) and tokens <= MAX_STEP_TOKENS
    if decodes and stream is None and not prompted and forward.replay is None and forward.wanted is None:
        return kind._replace(bucket=1 << (tokens - 1).bit_length())
    kind = kind._replace(long=tokens >= LONG, stream=stream)
    if not (kind.routed or prompted):
        return kind
    return kind._replace(
        prompted=prompted,
        gathers=tokens >= gathers_from(decoder, plan),
        overruled=_is_overruled(forward),
        neighbours=frozenset(pairwise([None, *(_unit_kind(plan, forward, unit) for unit in forward.units), None])),
    )


def _unit_kind(plan: Plan, forward: ForwardPass, unit: Unit) -> tuple[object, ...]:
    part, prompt = plan.attention[unit.layer], forward.prompt
    routers = unit in forward.settings, prompt is not None and unit in prompt.settings, is_closed(forward, unit)
    return unit.attends and (part.rotates, part.scaling), part is plan.attention[-1], routers


def _is_overruled(forward: ForwardPass) -> bool:
    return forward.replay is not None or forward.thresholds is not None


def is_closed(forward: ForwardPass, unit: Unit) -> bool:
    """Whether the prompt's tokens skip this unit, whatever their scores."""
    setting = None if forward.prompt is None else forward.prompt.settings.get(unit)
    return setting is not None and setting.threshold >= NONE_PASS and not _is_overruled(forward)


def gathers_from(decoder: Decoder, plan: Plan) -> float:
    """The tokens from which a layer takes the GPU longer than the host needs to gather for it."""
    device = torch.cuda.get_device_properties(plan.device)
    each = 0.4e12 if plan.dtype == torch.float32 else TENSOR_FLOPS.get((device.major, device.minor), 1e12)
    layer = decoder.costs.dense / len(plan.attention)
    return max(MIN_GATHERED, HOST_SECONDS * each * device.multi_processor_count / layer)
