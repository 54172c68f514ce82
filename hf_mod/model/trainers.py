"""What other trainers need of a routed pass: FSDP must see each layer called, and TRL brings a head of its own."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def within(layer: nn.Module, run: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`run(x)`, which uses parts of a stock layer. FSDP gathers a layer's weights only while the layer is called, so
    there `run` stands in for its `forward`."""
    inner = layer._modules.get("_fsdp_wrapped_module")  # FSDP1 wraps the layer, and FSDP2 changes its class
    if inner is None and not hasattr(layer, "unshard"):
        return run(x)
    attributes = vars(layer if inner is None else inner)
    own = {"forward": attributes["forward"]} if "forward" in attributes else {}
    attributes["forward"] = run
    try:
        return layer(x)
    finally:
        del attributes["forward"]
        attributes.update(own)


class _Accompany(torch.autograd.Function):
    """Passes log-probabilities on as they are. Each token's routing loss gets the weight that the trainer's loss gives
    to its prediction, whatever that is divided or scaled by, and whether the token is preferred or rejected."""

    @staticmethod
    def forward(context: Any, log_probs: Tensor, routing_loss: Tensor) -> Tensor:
        return log_probs.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.abs()


def has_fused_head(forward: Any) -> bool:
    """Whether this is the `forward` that TRL's trainers give a model. It calls the decoder, and has no routing loss."""
    if not (isinstance(forward, MethodType) and inspect.isfunction(forward.__func__)):
        return False
    return "fused_lm_head" in inspect.signature(forward.__func__, follow_wrapped=False).parameters


def with_routing_loss(forward: MethodType) -> MethodType:
    """That `forward`, but a gradient through its log-probabilities reaches the routing loss too."""
    fused = forward.__func__

    @functools.wraps(fused)
    def accompanied(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return fused(model, *args, **kwargs)
        losses: list[Tensor] = []
        output = fused(model, *args, **kwargs, token_routing_losses=losses)
        if losses and output.log_probs.requires_grad:
            counted = losses[0][:, : output.log_probs.shape[1]].to(output.log_probs) * output.label_mask
            output.log_probs = _Accompany.apply(output.log_probs, counted)
        return output

    return MethodType(accompanied, forward.__self__)
