"""The loss: match the dense model's predictions, or the text, while spending the budget."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hf_mod.calibration.stream import batch_of
from hf_mod.data.samples import TEXT, Samples
from hf_mod.finetune.batches import Totals
from hf_mod.finetune.budget_controller import BudgetController
from hf_mod.finetune.student import Student
from hf_mod.model.engine_registry import REFERENCE
from hf_mod.model.modeling_mod import MoDForCausalLM

LOGIT_ROWS, FEWEST_LOGITS = 128, 1 << 21  # at a time, so that a large vocabulary does not dominate memory


class Losses(NamedTuple):
    """Each is these windows' part of the step's figure: the parts add up over accumulation and processes."""

    total: Tensor
    fit: Tensor  # the mixture of the next two
    kl: Tensor
    lm: Tensor
    routing: Tensor
    balancing: Tensor
    flops: Tensor  # of the tokens that the step's budget is for
    dense_flops: Tensor
    computed_flops: Tensor  # of all tokens


class Objective(nn.Module):
    """All that a step computes, in the one module that DDP or FSDP wraps.

    Synthetic text is only ever distilled: much of it is the model's own writing, and none is there to be learnt.
    """

    def __init__(self, student: Student, controller: BudgetController, lm_weight: float, mixed: bool = False) -> None:
        super().__init__()
        self.student, self.controller, self.lm_weight, self.mixed = student, controller, lm_weight, mixed
        self.distils = lm_weight < 1 or mixed
        # Only the backbone can balance its experts. If it is frozen, that loss would be noise to the routers.
        trained = bool(student.backbone_parameters())
        self.balancing_weight = getattr(student.model.config.text_config, "router_aux_loss_coef", 0.0) * trained

    def forward(self, windows: Samples, totals: Totals, turn: int, done: float = 1.0) -> Losses:
        """`turn` and `done` say which of the controller's budgets to run at."""
        decoder, device = self.student.model.model, self.controller.moves.device
        real, asked, labels = (field.to(device) for field in (windows.real, windows.scored[:, 1:], windows.ids[:, 1:]))
        teacher = taught = None
        if self.distils:
            with torch.no_grad(), self.student.dense() as teacher:
                dense = teacher.model.decode(batch_of(teacher.model, windows), use_cache=False, budget=1.0)
            assert dense.last_hidden_state is not None
            taught = dense.last_hidden_state[:, :-1][asked]
        own = torch.tensor([kind == TEXT or not self.mixed for kind in windows.kinds], device=device)
        lm_weights = (self.lm_weight * own)[:, None].expand_as(asked)[asked]

        prompt, options = self.controller.levels[turn].prompt, self.controller.options(turn, done)
        options |= {"prompt_mask": windows.prompt} if prompt else {}
        output = decoder.decode(batch_of(decoder, windows), **options, output_routing=True, engine="torch")
        hidden, report, targets = output.last_hidden_state[:, :-1][asked], output.routing, max(totals.targets, 1)
        fit, kl, lm = self._fit(hidden, labels[asked], lm_weights, teacher, taught)
        flops, dense_flops = (each * (report.prompt if prompt else real) for each in (report.flops, report.dense_flops))
        routing = output.routing_loss.sum() / totals.tokens * self.controller.loss_share(turn)
        spent = (flops.sum(1) / dense_flops.sum(1).clamp(min=1) * real.sum(1)).sum() / totals.tokens
        balancing = torch.zeros_like(routing)
        if output.aux_loss is not None:
            balancing = self.balancing_weight * output.aux_loss * real.sum() / totals.tokens
        total = fit / targets + routing + balancing + self.controller.charge(spent.float(), turn)
        computed = report.dense_flops if decoder.config.trains_masked else report.flops
        figures = fit / targets, kl / targets, lm / targets, routing, balancing, flops.sum(), dense_flops.sum()
        return Losses(total, *(figure.detach() for figure in (*figures, computed.sum())))

    def _fit(
        self, hidden: Tensor, labels: Tensor, lm_weights: Tensor, teacher: MoDForCausalLM | None, taught: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The mixed loss, KL and cross-entropy, summed. Logits are made and differentiated a chunk at a time."""
        model = self.student.model
        head = [parameter for parameter in model.lm_head.parameters() if parameter.requires_grad]
        slopes = [torch.zeros_like(tensor) for tensor in (hidden, *head)]
        kl, lm = torch.zeros(2, len(hidden), device=hidden.device)
        size = max(LOGIT_ROWS, FEWEST_LOGITS // model.config.vocab_size)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            with torch.enable_grad():
                ours = hidden[rows].detach().requires_grad_()
                logits = model.head(ours, REFERENCE)
            with torch.no_grad():
                log_q, wanted, weights = logits.float().log_softmax(-1), labels[rows, None], lm_weights[rows, None]
                lm[rows] = -log_q.gather(1, wanted)[:, 0]
                slope = log_q.exp()
                if teacher is not None and taught is not None:
                    log_p = teacher.head(taught[rows]).float().log_softmax(-1)
                    p = log_p.exp()
                    slope.addcmul_(p, weights - 1)
                    kl[rows] = p.mul_(log_p.sub_(log_q)).sum(1)
                slope.scatter_add_(1, wanted, -weights)
            slopes[0][rows], *others = torch.autograd.grad(logits, [ours, *head], slope.to(logits.dtype))
            for total, part in zip(slopes[1:], others, strict=True):
                total += part
        carrier = sum((tensor.float() * slope).sum() for tensor, slope in zip((hidden, *head), slopes, strict=True))
        fit = kl.lerp(lm, lm_weights).sum()
        return fit + (carrier - carrier.detach()), kl.sum(), lm.sum()  # type: ignore[union-attr]
