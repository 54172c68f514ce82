"""The loss: match the dense model's predictions while spending the budget."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_mod.modeling_mod import MoDForCausalLM

LOGIT_ROWS = 256  # tokens at a time, so that a large vocabulary does not dominate memory


class Losses(NamedTuple):
    total: Tensor
    kl: Tensor
    budget: Tensor  # as realised


class Distillation(nn.Module):
    """The backbone is frozen, so the teacher is the student itself with routing off."""

    def __init__(self, model: MoDForCausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, price: float) -> Losses:
        """`price` is what the whole dense decoder's FLOPs cost, in nats per token."""
        with torch.no_grad():
            teacher = self.model.model(ids, budget=1.0).last_hidden_state
        student = self.model.model(ids, output_routing=True)
        kl = self._divergence(student.last_hidden_state.flatten(0, 1), teacher.flatten(0, 1))
        budget = (student.routing.flops.sum() / student.routing.dense_flops.sum()).float()
        return Losses(kl + student.routing_loss + price * budget, kl.detach(), budget.detach())

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Mean KL from the teacher's predictions. Each few tokens' logits give their gradient, and are freed."""
        total, gradients = torch.zeros((), device=student.device), []
        for ours, theirs in zip(student.detach().split(LOGIT_ROWS), teacher.split(LOGIT_ROWS), strict=True):
            logits = self.model._logits(ours.requires_grad_())
            with torch.no_grad():
                log_q, log_p = logits.float().log_softmax(-1), self.model._logits(theirs).float().log_softmax(-1)
                p = log_p.exp()
                total += torch.dot(p.flatten(), log_p.sub_(log_q).flatten())
                slope = log_q.exp_().sub_(p)
            gradients.append(torch.autograd.grad(logits, ours, slope.to(logits.dtype))[0])
        carrier = (student.float() * torch.cat(gradients)).sum()
        return (total + (carrier - carrier.detach())) / len(student)
