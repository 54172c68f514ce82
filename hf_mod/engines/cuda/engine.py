"""Which forward passes the CUDA engine takes, and whether as a prefill or a decode step. Triton is imported late."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_mod.engines import plan as plans
from hf_mod.engines.cuda.check import SelfCheck, Verdict
from hf_mod.engines.cuda.pass_kind import PassKind, kind_of
from hf_mod.engines.plan import Plan
from hf_mod.model.decoder import Decoder
from hf_mod.model.engine import ForwardPass, Result
from hf_mod.terminal.progress import note

MIN_TRITON = 3, 6
MAX_WIDTH, MAX_HEAD_DIM = 16384, 256  # one program holds a token's whole vector


@dataclass
class _Derived:
    """What the engine keeps for one plan."""

    unsupported: str | None
    lock: threading.RLock = field(default_factory=threading.RLock)
    steps: dict[tuple[int, bool, str], Any] = field(default_factory=dict)
    verdicts: dict[PassKind, Verdict] = field(default_factory=dict)


class CudaEngine:
    name = "cuda"
    device_type: str | None = "cuda"

    def refusal(self, decoder: Decoder, forward: ForwardPass, named: bool) -> str | None:
        reason = self._refusal(decoder, forward, named)
        if reason and not (named or torch.is_grad_enabled()):  # training is the PyTorch reference's own job
            _announce_fallback(reason)
        return reason

    def _refusal(self, decoder: Decoder, forward: ForwardPass, named: bool) -> str | None:
        plan = plans.plan_for(decoder, forward, str(self.device_type))
        if isinstance(plan, str):
            return plan
        if (
            reason := _unsupported_pass(decoder.config, plan, forward)
            or self.unavailable(plan.device)
            or _derived(plan).unsupported
        ):
            return reason
        verdict = self.verdict(decoder, plan, forward)
        return verdict.wrong or (None if named else verdict.slow)

    def unavailable(self, device: torch.device) -> str | None:
        if torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured around it"
        return _unavailable(device)

    def verdict(self, decoder: Decoder, plan: Plan, forward: ForwardPass) -> Verdict:
        """Each kind of pass has its own kernels, and so its own self-check."""
        derived, kind = _derived(plan), kind_of(decoder, plan, forward)
        with derived.lock:
            if kind not in derived.verdicts:
                try:
                    with _on(plan.device):
                        check = SelfCheck(decoder, plan, kind, forward, partial(self._run, decoder, plan, kind))
                        derived.verdicts[kind] = check.verdict()
                except torch.OutOfMemoryError:
                    return Verdict(wrong="there was no memory for its check against the PyTorch reference")
                except Exception as error:  # Triton needs a C compiler, a driver and enough shared memory
                    derived.verdicts[kind] = Verdict(wrong=f"it failed on this device ({plans.last_line(error)})")
            return derived.verdicts[kind]

    def run(self, decoder: Decoder, forward: ForwardPass) -> Result:
        plan = plans.checked_plan(decoder)
        return self._run(decoder, plan, kind_of(decoder, plan, forward), forward)

    def _run(self, decoder: Decoder, plan: Plan, kind: PassKind, forward: ForwardPass) -> Result:
        from hf_mod.engines.cuda.prefill import Prefill
        from hf_mod.engines.cuda.step import Step

        derived = _derived(plan)
        with derived.lock, _on(plan.device):
            x = decoder.embed(forward.batch) if forward.stream is None else forward.stream
            if not kind.bucket:
                return Prefill(plan, forward, x, kind.gate, kind.gathers).run()
            if (key := (kind.bucket, kind.routed, kind.gate)) not in derived.steps:
                with torch.inference_mode(False):  # later steps may run outside it
                    # Without `derived` there is no cycle, so the weights are freed with the plan.
                    derived.steps[key] = Step(replace(plan, derived={}), *key)
            return derived.steps[key].run(forward, x)

    def matmul(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """cuBLAS reads a head at the speed of memory already."""
        return None

    def forget(self, decoder: Decoder) -> None:
        plans.forget(decoder)


@cache
def _announce_fallback(reason: str) -> None:
    note(f"The PyTorch reference runs in place of the CUDA engine: {reason}.")


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _unsupported_pass(config: Any, plan: Plan, forward: ForwardPass) -> str | None:
    if not len(forward.batch.order):
        return "the input is all padding"
    given = forward.batch.embeds if forward.stream is None else forward.stream
    if given is not None and given.shape[-1] != plan.shape.width:
        return f"the input has a width of {given.shape[-1]}, and the model of {plan.shape.width}"
    if forward.cache is not None and forward.cache.layers[0].kv_dtype not in (None, plan.dtype):
        return "it keeps the KV cache in the model's dtype only"
    if not config.keep_kv and (forward.settings or forward.cache is not None):
        return "it needs the keys and values of skipped tokens (keep_kv=True)"
    if not forward.settings and forward.prompt is None:
        return None
    if forward.hold is not None:
        return "hold_budget decides on the host, token by token"
    if config.units == ["block"]:
        return "it routes attention and MLPs, not whole blocks"
    if config.predictor_width or config.random_routing:
        return "it has no predictors and no random routing"
    return None


@cache
def _unavailable(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON:
        return f"it needs Triton {'.'.join(map(str, MIN_TRITON))} or later, not {triton.__version__}"
    return None


def _derived(plan: Plan) -> _Derived:
    return plan.derived.get(CudaEngine.name) or plan.derived.setdefault(
        CudaEngine.name, _Derived(_unsupported_model(plan))
    )


def _unsupported_model(plan: Plan) -> str | None:
    matrices = [each for part in (*plan.attention, *plan.mlp) for each in part if isinstance(each, plans.Matrix)]
    if any(matrix.bits for matrix in matrices):
        return "it has no kernels for int8 or int4 weights"
    if any(tensor is not None and tensor.dtype != plan.dtype for matrix in matrices for tensor in matrix[:2]):
        return "the backbone's weights are not all of one dtype"
    if plan.shape.width > MAX_WIDTH or plan.shape.head_dim > MAX_HEAD_DIM:
        return f"it takes widths up to {MAX_WIDTH}, and heads up to {MAX_HEAD_DIM}"
    return None
