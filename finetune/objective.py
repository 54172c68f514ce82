"""The loss: match the dense model's predictions, or the text, while spending the budget."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_mod.data import Example
from hf_mod.finetune.batches import Totals
from hf_mod.finetune.steering import Steering
from hf_mod.finetune.student import Student
from hf_mod.model.choice import PLAIN
from hf_mod.model.modeling_mod import MoDForCausalLM

STEERED_SHARE = 0.2  # of the budget loss. A price holds the mean, so easy windows may save more than hard ones.
LOGIT_ROWS, FEWEST_LOGITS = 128, 1 << 21  # at a time, so that a large vocabulary does not dominate memory


class Losses(NamedTuple):
    """Each is these windows' part of the step's figure: the parts add up over accumulation and processes."""

    total: Tensor
    kl: Tensor
    lm: Tensor
    routing: Tensor
    balancing: Tensor
    flops: Tensor
    dense_flops: Tensor


class Objective(nn.Module):
    """All that a step computes, in the one module that DDP or FSDP wraps."""

    def __init__(self, student: Student, steering: Steering, lm_weight: float) -> None:
        super().__init__()
        self.student, self.steering, self.lm_weight = student, steering, lm_weight
        # Only the backbone can balance its experts. If it is frozen, that loss would be noise to the routers.
        trained = bool(student.backbone_parameters())
        self.balancing_weight = getattr(student.model.config.text_config, "router_aux_loss_coef", 0.0) * trained

    def forward(self, windows: Example, totals: Totals, turn: int, done: float = 1.0) -> Losses:
        """`windows` is [rows, length]. `turn` and `done` say which of the steering's budgets to run at."""
        inputs = windows.ids, windows.real, windows.positions
        asked, labels = windows.targets[:, 1:], windows.ids[:, 1:]
        teacher = taught = None
        if self.lm_weight < 1:
            with torch.no_grad(), self.student.dense() as teacher:
                dense = teacher.model.decode(teacher.model.batch(*inputs), use_cache=False, budget=1.0)
            assert dense.last_hidden_state is not None
            taught = dense.last_hidden_state[:, :-1][asked]

        decoder = self.student.model.model
        steered = {"budget": self.steering.budget(turn, done), "threshold_offsets": self.steering.moves[turn]}
        output = decoder.decode(decoder.batch(*inputs), **steered, output_routing=True, engine="torch")
        fit, kl, lm = self._fit(output.last_hidden_state[:, :-1][asked], labels[asked], teacher, taught)
        flops, dense_flops, targets = output.routing.flops, output.routing.dense_flops, max(totals.targets, 1)
        routing = output.routing_loss.sum() / totals.tokens * (STEERED_SHARE if self.steering.steered else 1.0)
        spent = (flops.sum(1) / dense_flops.sum(1) * windows.real.sum(1)).sum() / totals.tokens
        balancing = torch.zeros_like(routing)
        if output.aux_loss is not None:
            balancing = self.balancing_weight * output.aux_loss * windows.real.sum() / totals.tokens
        total = fit / targets + routing + balancing + self.steering.charge(spent.float(), turn)
        figures = kl / targets, lm / targets, routing, balancing, flops.sum(), dense_flops.sum()
        return Losses(total, *(figure.detach() for figure in figures))

    def _fit(
        self, hidden: Tensor, labels: Tensor, teacher: MoDForCausalLM | None, taught: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The mixed loss, KL and cross-entropy, summed. Logits are made and differentiated a chunk at a time."""
        model, mix = self.student.model, self.lm_weight
        head = [parameter for parameter in model.lm_head.parameters() if parameter.requires_grad]
        slopes = [torch.zeros_like(tensor) for tensor in (hidden, *head)]
        kl, lm = torch.zeros(2, device=hidden.device)
        size = max(LOGIT_ROWS, FEWEST_LOGITS // model.config.vocab_size)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            with torch.enable_grad():
                ours = hidden[rows].detach().requires_grad_()
                logits = model.head(ours, PLAIN)
            with torch.no_grad():
                log_q, wanted = logits.float().log_softmax(-1), labels[rows, None]
                lm = lm - log_q.gather(1, wanted).sum()
                slope = log_q.exp()
                if teacher is not None and taught is not None:
                    log_p = teacher.head(taught[rows]).float().log_softmax(-1)
                    p = log_p.exp()
                    slope.sub_(p, alpha=1 - mix)
                    kl = kl + p.mul_(log_p.sub_(log_q)).sum()
                slope.scatter_add_(1, wanted, slope.new_full(wanted.shape, -mix))
            slopes[0][rows], *others = torch.autograd.grad(logits, [ours, *head], slope.to(logits.dtype))
            for total, part in zip(slopes[1:], others, strict=True):
                total += part
        carrier = sum((tensor.float() * slope).sum() for tensor, slope in zip((hidden, *head), slopes, strict=True))
        return (1 - mix) * kl + mix * lm + (carrier - carrier.detach()), kl, lm  # type: ignore[union-attr]
