"""The loop's loss, which never holds all logits, against the same loss written plainly."""

import pytest
import tiny
import torch
import torch.nn.functional as F

from hf_mod.data.samples import Samples
from hf_mod.finetune import objective
from hf_mod.finetune.batches import Totals
from hf_mod.finetune.budget_controller import BudgetController
from hf_mod.finetune.settings import resolve
from hf_mod.finetune.student import Student

IDS, POSITIONS = tiny.token_ids(3, 100), torch.arange(100).expand(3, -1)
WINDOWS = Samples(IDS, POSITIONS, POSITIONS >= 0, POSITIONS < 0, POSITIONS % 4 > 0, ("text", "code", "text"))
TOTALS = Totals(300, 225)


def make(name, mix, **settings):
    model = tiny.routed(name, routing_loss_weight=0.0)
    teacher = tiny.routed(name, seed=1, budget=1.0).requires_grad_(False)
    student, controller = Student(model, teacher, resolve(settings)), BudgetController(model.model, {False: None})
    student.learning()
    controller.prices = [0.0]
    return objective.Objective(student, controller, mix), [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("name", ["gemma2", "llama-biased"])
@pytest.mark.parametrize("train", ["routers", "all"])
@pytest.mark.parametrize("mix", [0.0, 0.3, 1.0])
def test_the_loss_and_its_gradient(name, train, mix, monkeypatch):
    monkeypatch.setattr(objective, "FEWEST_LOGITS", 0)
    loss, parameters = make(name, mix, train=train)
    losses, asked = loss(WINDOWS, TOTALS, 0), WINDOWS.scored[:, 1:]
    ours, theirs = (m(IDS).logits[:, :-1][asked].log_softmax(-1) for m in (loss.student.model, loss.student.teacher))
    kl, lm = F.kl_div(ours, theirs, log_target=True, reduction="batchmean"), F.nll_loss(ours, IDS[:, 1:][asked])
    expected = (1 - mix) * kl + mix * lm
    torch.testing.assert_close((losses.total, losses.lm, losses.kl), (expected, lm, kl * (mix < 1)))
    torch.testing.assert_close(torch.autograd.grad(losses.total, parameters), torch.autograd.grad(expected, parameters))


def test_only_a_few_tokens_have_logits_at_a_time(monkeypatch):
    monkeypatch.setattr(objective, "LOGIT_ROWS", 16)
    monkeypatch.setattr(objective, "FEWEST_LOGITS", 0)
    loss, rows = make("llama", 0.5, train="all")[0], []
    for model in (loss.student.model, loss.student.teacher):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[-2]))
    loss(WINDOWS, TOTALS, 0).total.backward()
    assert (max(rows), sum(rows)) == (16, 2 * TOTALS.targets)


@pytest.mark.parametrize("train", ["routers", "lora", "all"])
def test_checkpointing_recomputes_and_changes_no_gradient(train):
    gradients, calls = [], []
    for checkpointing in (False, True):
        loss, parameters = make("llama", 0.0, train=train, gradient_checkpointing=checkpointing)
        loss.student.model.model.backbone.layers[1].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(1))
        loss(WINDOWS, TOTALS, 0).total.backward()
        gradients.append([p.grad for p in (*parameters, loss.controller.moves)])
    assert len(calls) == 3
    assert gradients[0][-1].any()
    torch.testing.assert_close(*gradients)
