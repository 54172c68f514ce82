"""What a forward pass returns."""

from dataclasses import dataclass

from torch import Tensor
from transformers import Cache
from transformers.utils import ModelOutput

from .report import RoutingReport


@dataclass
class MoDModelOutput(ModelOutput):
    """`routing_loss` is there in training, and `routing` with `output_routing=True`.

    A mixture of experts has its balancing loss as `aux_loss`, in training or with `output_router_logits=True`. The
    latter also gives `router_logits`: for each layer that any token reached, [those tokens, experts].
    """

    last_hidden_state: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    routing_loss: Tensor | None = None
    routing: RoutingReport | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None


@dataclass
class MoDCausalLMOutput(ModelOutput):
    """In training, `loss` is `lm_loss + routing_loss`. In `eval()` it is `lm_loss`. Any `aux_loss` is added too, times
    the backbone's `router_aux_loss_coef`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    lm_loss: Tensor | None = None
    routing_loss: Tensor | None = None
    routing: RoutingReport | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
