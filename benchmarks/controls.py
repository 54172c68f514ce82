"""Ways to save the same FLOPs without learned routing. Each is trained by hf-mod's own loop, with its routers fixed."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.checkpoint.devices import DTYPES
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.text import load_examples, load_windows, window_length
from hf_mod.convert.calibration import fit_units
from hf_mod.convert.sampling import calibration_windows
from hf_mod.convert.source import attach_routing, cast_weights
from hf_mod.convert.stream import Stream
from hf_mod.data.samples import Samples
from hf_mod.evaluate import measure
from hf_mod.finetune.batches import Batches
from hf_mod.finetune.choices import gather
from hf_mod.finetune.loop import Loop
from hf_mod.finetune.metrics import Metrics
from hf_mod.finetune.processes import Processes
from hf_mod.finetune.settings import resolve
from hf_mod.finetune.student import Student
from hf_mod.model.flops import Costs
from hf_mod.model.routers import Affine

BUDGET = 0.75


class _Overruled(Affine):
    """A router whose scores are replaced."""

    def __init__(self, router: Affine, scores: Callable[[Tensor], Tensor]) -> None:
        super().__init__(router.weight.shape[1], 1)
        self.weight, self.bias, self.scores = router.weight, router.bias, scores

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(super().forward(x))


def _routed(dense: Any, scores: Callable[[Tensor], Tensor], **routing: Any) -> MoDForCausalLM:
    model = attach_routing(dense, MoDConfig(text_config=dense.config, routing_loss_weight=0.0, **routing))
    for route in model.model.routes.values():
        route.router = _Overruled(route.router, scores)
    model.set_engine("torch")  # the others read a router's weights, and never call it
    return model.requires_grad_(False)


def _never(scores: Tensor) -> Tensor:
    return torch.full_like(scores, -100.0)


def _calibrated(model: MoDForCausalLM, windows: Tensor, **rules: Any) -> MoDForCausalLM:
    """The usual fits, without the thresholds of other budgets."""
    capacities, own = fit_units(model, windows, None, 0, **rules)
    assert own is not None
    table = model.model.budget_table
    table.capacities = capacities.to(table.capacities)
    table.thresholds[model.config.budgets.index(BUDGET)] = own.thresholds
    return model


def random_routing(dense: Any, windows: Tensor) -> MoDForCausalLM:
    """Our capacities and bypasses, but the tokens are drawn at random."""
    return _calibrated(_routed(dense, torch.randn_like), windows)


def static_units(dense: Any, windows: Tensor) -> MoDForCausalLM:
    """Our bypass in place of the units that do the least damage for each FLOP, as many as stay within the saving."""

    def all_or_nothing(config: MoDConfig, log_damage: Tensor) -> Tensor:
        costs = Costs(config)
        saved = torch.tensor([costs.at_capacity(unit, None) - costs.at_capacity(unit, 0.0) for unit in costs.units])
        order = (log_damage.exp().mean(1) / saved).argsort()
        replaced = order[saved[order].cumsum(0) <= (1 - BUDGET) * costs.dense]
        return torch.ones(len(config.budgets), len(saved)).index_fill(1, replaced, 0.0)

    return _calibrated(_routed(dense, _never), windows, allocate=all_or_nothing, place=lambda *_: 0.0)


@torch.no_grad()
def static_blocks(dense: Any, windows: Tensor) -> MoDForCausalLM:
    """ShortGPT's rule (Men et al., 2024): drop the blocks whose output is most like their input, by mean cosine."""
    stream, likeness = Stream(_routed(dense, _never).model, windows), []
    units = stream.units()
    for halves in zip(units[::2], units[1::2], strict=True):
        before = stream.x.clone()
        for unit in halves:
            stream.advance(unit, None)
        likeness.append(torch.cosine_similarity(before, stream.x).mean())
    dropped = torch.stack(likeness).topk(max(1, int((1 - BUDGET) * len(likeness)))).indices.tolist()
    routing = {"units": "block", "routed_layers": dropped, "bypass_rank": 0, "keep_kv": False}
    lowest = MoDConfig(text_config=dense.config, budget=1.0, **routing).budgets[0]
    return _routed(dense, _never, budget=lowest, **routing)


def run_control(
    build: Callable[[Any, Tensor], MoDForCausalLM], name: str, train: Path, test: Path, /, **options: Any
) -> dict[str, Any]:
    """The figures after training with `finetune`'s options."""
    torch.manual_seed(0)
    tokenizer, dense = AutoTokenizer.from_pretrained(name), load_model(name, None, "float32")
    config = MoDConfig(text_config=dense.config)
    length, settings = window_length(config), replace(resolve(gather(None, options)), save_every=0, eval_every=0)
    text = load_windows(train, None, tokenizer, config, length)
    model = build(dense, calibration_windows(attach_routing(dense, config), text, None, None, 0)[0])

    for part in (model.model.backbone, model.lm_head):
        cast_weights(part, DTYPES[settings.dtype or "float32"])
    examples = load_examples(train, None, tokenizer, config, length, settings.packing, settings.loss_on)
    with tempfile.TemporaryDirectory() as folder:
        processes, student = Processes(settings, folder), Student(model, None, settings)
        loop = Loop(student, Batches(examples, settings.eval_windows, settings.seed), settings, processes)
        loop.steering.moves.requires_grad_(False)
        if not loop.run(Metrics(Path(folder, "metrics.jsonl"), processes, settings, 0), lambda: None):
            raise KeyboardInterrupt
    student.learning(False)
    cast_weights(model, torch.float32)
    original = load_model(name, None, "float32")
    windows = Samples.plain(load_windows(test, None, tokenizer, config, length).evenly(32))
    return measure(model, windows.without_prompts(), original)
