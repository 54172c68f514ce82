"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from hf_mod.data.samples import Samples, prompt_length
from hf_mod.evaluation.scoring import measure
from hf_mod.finetune.batches import Batches, Totals
from hf_mod.finetune.budget_controller import BudgetController, default_span, realised_name
from hf_mod.finetune.metrics import Metrics, Trend
from hf_mod.finetune.objective import Losses, Objective
from hf_mod.finetune.optimiser import Optimiser
from hf_mod.finetune.preconditioner import Preconditioner, fit_preconditioners
from hf_mod.finetune.processes import Processes, like, whole
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.signals import stop_requests
from hf_mod.finetune.state import ResumeError
from hf_mod.finetune.student import Student, precision
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.flops import Costs
from hf_mod.terminal.progress import progress

PROBE_TOKENS = 2048
ENOUGH_SCORED = 256  # tokens in a step, for the full rate
TRAINING_PASSES = 3  # by convention, a backward pass costs two forward ones


def training_flops(config: MoDConfig) -> float:
    """For each token, if the model spends exactly its budget."""
    costs, share = Costs(config), 1.0 if config.trains_masked else config.target_budget(config.budget)
    return TRAINING_PASSES * (share * costs.dense + costs.head)


def planned_steps(config: MoDConfig, settings: Settings, processes: Processes) -> int | None:
    """About how many steps the run will take, unless the clock ends it."""
    if settings.max_flops is None:
        return settings.steps
    step = training_flops(config) * processes.windows_per_step * (settings.length or 0)
    return math.ceil(min(settings.steps or math.inf, settings.max_flops / step))


class Loop:
    def __init__(self, student: Student, batches: Batches, settings: Settings, processes: Processes) -> None:
        self.student, self.batches, self.settings, self.processes = student, batches, settings, processes
        self.step, self.seconds, self.tokens, self.flops = 0, 0.0, 0, 0.0
        self.lm_weight, self.damps = settings.lm_weight or 0.0, not settings.from_scratch
        self.per_process, config = settings.windows_per_process, student.model.config
        self.planned_steps = planned_steps(config, settings, processes)
        first, *others = settings.prompts
        spans = {first: settings.budget_range} | {prompt: default_span(config, prompt) for prompt in others}
        self.controller = BudgetController(student.model.model, spans, settings.anneal)
        objective = Objective(student, self.controller, self.lm_weight, mixed=bool(batches.mix))
        self.objective, self.distils = processes.wrap(objective), objective.distils
        self.optimiser = Optimiser(student, self.controller.moves, self._preconditioners(), settings)
        self.trend = Trend("kl" if self.lm_weight < 1 else "lm_loss")
        student.learning()

    def run(
        self, metrics: Metrics, save: Callable[[], None], evaluated: Callable[[dict[str, Any]], None] | None = None
    ) -> bool:
        """Train to the end, or to a signal. Returns whether it was the end. Either way the last step is saved."""
        settings, stopped, started = self.settings, False, time.monotonic() - self.seconds
        bar = progress("Training", self.planned_steps, self.processes.main, done=self.step, share=lambda: self.done)
        with stop_requests() as stop_requested, bar as advance:
            while self.done < 1 and not stopped:
                row = self._train_step()
                # Every process must end at the same step, whatever its own clock and signals say.
                own = torch.tensor([time.monotonic() - started, stop_requested()], device=self.processes.device)
                seconds, stopped = self.processes.add_up(own).tolist()
                self.seconds = seconds / self.processes.count
                if settings.eval_every and self.step % settings.eval_every == 0 and not stopped:
                    row |= self._check(evaluated)
                metrics.add(row)
                if stopped or self.done >= 1 or (settings.save_every and self.step % settings.save_every == 0):
                    save()
                advance(self.trend.status())  # last, because a signal may have closed what this goes to
        return not stopped and not (self.processes.count == 1 and stop_requested())

    @property
    def done(self) -> float:
        """The share of the run that is over: by steps, by the clock or by FLOPs."""
        settings = self.settings
        pairs = (self.step, settings.steps), (self.seconds / 60, settings.max_minutes), (self.flops, settings.max_flops)
        return max(spent / limit for spent, limit in pairs if limit)

    def _check(self, evaluated: Callable[[dict[str, Any]], None] | None) -> dict[str, Any]:
        figures = self.evaluate(show=False)
        self.trend.note_held_out(figures)
        if evaluated is not None:
            evaluated(figures)
        row = {name: figures[name] for name in ("kl", "perplexity", "perplexity_ratio") if figures[name] is not None}
        row |= {"lm_loss": figures["loss"], "budget": figures[realised_name(self.settings.prompts)]}
        return {f"eval_{name}": value for name, value in row.items()}

    def _train_step(self) -> dict[str, Any]:
        processes, settings, turn = self.processes, self.settings, self.controller.turn(self.step)
        samples, totals = self.batches.at(self.step, processes.windows_per_step)
        level, first = self.controller.levels[turn], processes.index * self.per_process
        sums = torch.zeros(len(Losses._fields) - 1, device=processes.device)
        for start in range(first, first + self.per_process, settings.batch_size):
            end = start + settings.batch_size
            with processes.accumulating(self.objective, last=end == first + self.per_process):
                with precision(settings, processes.device), self._noise(start) if self.student.noisy else nullcontext():
                    losses = self.objective(samples[start:end], totals, turn, self.done)
                (losses.total * (processes.count * self.optimiser.loss_scale)).backward()
            sums += torch.stack([figure.float() for figure in losses[1:]])
        fit, kl, lm, routing, balancing, flops, dense_flops, computed = processes.add_up(sums).tolist()
        if not math.isfinite(kl + lm + routing + balancing):
            raise self._diverged("loss")
        trust = self._trust(totals, level.prompt)
        routing_rate, backbone_rate = (trust * rate for rate in self._rates())
        norm = self.optimiser.step(routing_rate, backbone_rate, trust)
        if norm is not None and not math.isfinite(norm):
            raise self._diverged("gradient")
        realised = flops / dense_flops if dense_flops else level.target  # no prompt may be longer than its tail
        self.controller.settle(turn, realised)
        self.step, self.tokens = self.step + 1, self.tokens + totals.tokens
        self.flops += TRAINING_PASSES * (computed + totals.tokens * self.student.model.model.costs.head)
        row = {"step": self.step, "tokens": self.tokens, "flops": self.flops, "loss": fit + routing + balancing}
        row |= ({"kl": kl} if self.distils else {}) | ({"balancing_loss": balancing} if balancing else {})
        row |= {"lm_loss": lm, "routing_loss": routing, "target": level.target}
        row |= {"prompt": True} if level.prompt else {}
        row |= {"budget": realised, "price": self.controller.prices[turn], "learning_rate": routing_rate}
        if turn == 0:
            self.trend.note_step(row, totals.targets)
        return row | ({} if norm is None else {"gradient_norm": norm})

    def _trust(self, totals: Totals, prompt: bool) -> float:
        """The share of its rate that a step gets, if it scores few tokens.

        Adam moves as far on the noise of five tokens as on the signal of five hundred. The noise falls with the
        square root of their number, so the rate rises with it, up to what plain text would have given.
        """
        length = self.batches.length
        plain = self.processes.windows_per_step * (length - (prompt_length(length) if prompt else 1))
        return math.sqrt(min(1.0, totals.targets / min(plain, ENOUGH_SCORED))) if self.damps else 1.0

    def _rates(self) -> tuple[float, float]:
        """For the routing and for the backbone. Each warms up from its own start, and falls to 0 at the end."""
        settings, done, optimiser = self.settings, self.done, self.optimiser
        warm_up = settings.warm_up or 0
        warm_up = max(1, min(warm_up, 1 + (self.planned_steps or 4 * warm_up) // 4))
        start = settings.routers_first or 0.0
        backbone = min((optimiser.backbone_steps + 1) / warm_up, 1) * (1 - done) / (1 - start) * (done >= start)
        routing = min((self.step + 1) / warm_up, 1) * (1 - done)
        return (settings.learning_rate or 0.0) * routing, (settings.backbone_rate or 0.0) * backbone

    def _diverged(self, what: str) -> MoDError:
        rates = "--learning-rate" if self.settings.train == "routers" else "--learning-rate or --backbone-rate"
        return MoDError(f"The {what} is not finite at step {self.step + 1}. Try a lower {rates}, or float32.")

    @contextmanager
    def _noise(self, window: int) -> Iterator[None]:
        """Dropout follows from the seed and the place in the run, so that a resumed run draws the same."""
        device = self.processes.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(hash((self.settings.seed, self.step, window)))
            yield

    def _preconditioners(self) -> dict[str, Preconditioner]:
        """From a little text, at the lowest budget, where the most units are routed."""
        found, count = dict[str, Preconditioner](), max(1, PROBE_TOKENS // self.batches.length)
        if self.processes.sharded:  # FSDP must see its root module called before any of the shards is
            self.student.learning()
            with torch.no_grad():
                self.objective(Samples.plain(self.batches.checked.ids[:1, :2]), Totals(2, 1), 0)
        self.student.learning(False)
        for prompt in self.settings.prompts:
            levels = (level for level in self.controller.levels if level.prompt == prompt)
            budget = min(levels, key=lambda level: level.target).budget
            samples = self.batches.spread(count, prompt, mixed=True)
            found |= fit_preconditioners(self.student.model.model, samples, prompt, budget)
        return found

    def evaluate(self, show: bool) -> dict[str, Any]:
        """Causal routing on the held-out text, by the routers in training. A sharded model needs every process."""
        student, prompts, config = self.student, self.settings.prompts, self.student.model.config
        own = config.budget, config.prompt_budget
        config.budget, config.prompt_budget = own[0] if False in prompts else 1.0, own[1] if True in prompts else None
        student.learning(False)
        try:
            return measure(student.model, self.batches.checked, student.teacher, student.dense, show)
        finally:
            config.budget, config.prompt_budget = own
            student.learning()

    def weights(self) -> dict[str, Tensor]:
        """The model's tensors that training changes, not copies."""
        model = self.student.model
        found: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        tables = [model.model.routing(prompt)[1] for prompt in self.settings.prompts]
        for name, module in model.model.routing_modules().items():
            found |= module.state_dict(prefix=f"model.{name}.") if module in tables else {}
        return found

    def _tensors(self) -> dict[str, Tensor]:
        return self.weights() | {f"optimiser.{name}": tensor for name, tensor in self.optimiser.tensors().items()}

    def state(self) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        """All that training changes. Under sharding, every process must take all of the tensors."""
        counts = {"seconds": self.seconds, "tokens": self.tokens, "flops": self.flops, "prices": self.controller.prices}
        counts |= {"damps": self.damps} | self.optimiser.counts()
        return counts, ((name, whole(tensor)) for name, tensor in self._tensors().items())

    def restore(self, metadata: dict[str, Any], tensors: Iterator[tuple[str, Tensor]]) -> None:
        self.step, self.seconds, self.tokens = metadata["step"], metadata["seconds"], metadata["tokens"]
        self.flops, self.controller.prices = metadata.get("flops", 0.0), metadata["prices"]
        self.damps = metadata.get("damps", False)  # a run that was saved in version 1 goes on as it began
        self.optimiser.restore(metadata)
        self.load(tensors, self._tensors())

    @torch.no_grad()
    def load(self, tensors: Iterator[tuple[str, Tensor]], into: dict[str, Tensor] | None = None) -> None:
        """Fill the `weights`, or these tensors."""
        waiting = into or self.weights()
        for name, value in tensors:
            with suppress(KeyError):
                own = waiting.pop(name)
                own.copy_(like(value, own))
        if waiting:
            raise ResumeError(f"The checkpoint lacks {min(waiting)}, so it cannot be resumed.")
        for prompt in self.settings.prompts:
            self.student.model.model.routing(prompt)[1].note_capacities()
