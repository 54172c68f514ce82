"""The CPU engine as the model sees it."""

import torch
from torch import Tensor, nn

from hf_mod.engines import plan as plans
from hf_mod.engines.plan import Plan
from hf_mod.model.decoder import Decoder
from hf_mod.model.engine import ForwardPass, Result


class CpuEngine:
    name = "cpu"
    device_type: str | None = "cpu"

    def refusal(self, decoder: Decoder, forward: ForwardPass, named: bool) -> str | None:
        plan = plans.plan_for(decoder, forward, "cpu")
        if isinstance(plan, str):
            return plan
        if "cpu refusal" not in plan.derived:
            plan.derived["cpu refusal"] = _unreadable(plan)
        given = forward.batch.embeds if forward.stream is None else forward.stream
        if given is not None and given.shape[-1] != plan.shape.width:
            return f"the input has a width of {given.shape[-1]}, and the model of {plan.shape.width}"
        return plan.derived["cpu refusal"]

    def run(self, decoder: Decoder, forward: ForwardPass) -> Result:
        from hf_mod.engines.cpu.forward import run

        return run(decoder, plans.checked_plan(decoder), forward)

    def matmul(self, module: nn.Module, x: Tensor) -> Tensor | None:
        if not x.is_cpu or x.dtype not in plans.FLOATS or plans.interception(x.device):
            return None
        try:
            matrix = plans.lower_matrix(module)
        except plans.UnsupportedError:
            return None
        if type(matrix.weight) is not Tensor or not matrix.weight.is_cpu or matrix.inputs != x.shape[1]:
            return None
        from hf_mod.engines.cpu import forward

        return forward.matmul(matrix, x)

    def forget(self, decoder: Decoder) -> None:
        plans.forget(decoder)


def _unreadable(plan: Plan) -> str | None:
    routings = *plan.routing.values(), *plan.prompt_routing.values()
    scorers = (matrix for routing in routings for matrix in (routing.router, *(routing.predictor or ())))
    tensors = (tensor for matrix in scorers for tensor in (matrix.weight, matrix.bias))
    if any(tensor is None or tensor.dtype != torch.float32 or not tensor.is_contiguous() for tensor in tensors):
        return "a router is not stored in float32"
    return None
