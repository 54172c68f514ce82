"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from hf_mod.data.samples import Samples
from hf_mod.evaluate import measure
from hf_mod.finetune.batches import Batches, Totals, stack, whole_windows
from hf_mod.finetune.coordinates import Coordinates, find_coordinates
from hf_mod.finetune.metrics import Metrics
from hf_mod.finetune.objective import Objective
from hf_mod.finetune.optimiser import Optimiser
from hf_mod.finetune.processes import Processes, like, whole
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.signals import stop_requests
from hf_mod.finetune.state import ResumeError
from hf_mod.finetune.steering import Steering
from hf_mod.finetune.student import Student, precision
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.flops import Costs
from hf_mod.progress import progress

PROBE_TOKENS = 2048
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
        self.lm_weight = settings.lm_weight or 0.0
        self.per_process = settings.windows_per_process
        self.planned_steps = planned_steps(student.model.config, settings, processes)
        self.steering = Steering(student.model.model, settings.budget_range, settings.anneal)
        self.objective = processes.wrap(Objective(student, self.steering, self.lm_weight))
        self.optimiser = Optimiser(student, self.steering.moves, self._coordinates(), settings)
        student.learning()

    def run(self, metrics: Metrics, save: Callable[[], None]) -> bool:
        """Train to the end, or to a signal. Returns whether it was the end. Either way the last step is saved."""
        settings, stopped, started = self.settings, False, time.monotonic() - self.seconds
        bar = progress("Training", self.planned_steps, self.processes.main, done=self.step, timed=False)
        with stop_requests() as stop_requested, bar as advance:
            while self.done < 1 and not stopped:
                row = self._train_step()
                # Every process must end at the same step, whatever its own clock and signals say.
                own = torch.tensor([time.monotonic() - started, stop_requested()], device=self.processes.device)
                seconds, stopped = self.processes.add_up(own).tolist()
                self.seconds = seconds / self.processes.count
                if settings.eval_every and self.step % settings.eval_every == 0 and not stopped:
                    figures = self.evaluate(show=False)
                    names = (name for name in ("kl", "perplexity", "perplexity_ratio") if figures[name] is not None)
                    row |= {f"eval_{name}": figures[name] for name in names}
                    row |= {"eval_lm_loss": figures["loss"], "eval_budget": figures["realised_budget"]}
                metrics.add(row)
                if stopped or self.done >= 1 or (settings.save_every and self.step % settings.save_every == 0):
                    save()
                advance(self._status(row))  # last, because Ctrl-C may have closed the pipe that this goes to
        return not stopped and not (self.processes.count == 1 and stop_requested())

    @property
    def done(self) -> float:
        """The share of the run that is over: by steps, by the clock or by FLOPs."""
        settings = self.settings
        pairs = (self.step, settings.steps), (self.seconds / 60, settings.max_minutes), (self.flops, settings.max_flops)
        return max(spent / limit for spent, limit in pairs if limit)

    def _train_step(self) -> dict[str, Any]:
        processes, settings, turn = self.processes, self.settings, self.steering.turn(self.step)
        examples, totals = self.batches.at(self.step, processes.windows_per_step)
        own = examples[processes.index * self.per_process :][: self.per_process]
        sums = torch.zeros(6, device=processes.device)
        for start in range(0, len(own), settings.batch_size):
            windows = stack(own[start : start + settings.batch_size], processes.device)
            with processes.accumulating(self.objective, last=start + settings.batch_size == len(own)):
                noise = self._noise(processes.index * self.per_process + start) if self.student.noisy else nullcontext()
                with precision(settings, processes.device), noise:
                    losses = self.objective(windows, totals, turn, self.done)
                (losses.total * (processes.count * self.optimiser.loss_scale)).backward()
            sums += torch.stack([figure.float() for figure in losses[1:]])
        kl, lm, routing, balancing, flops, dense_flops = processes.add_up(sums).tolist()
        if not math.isfinite(kl + lm + routing + balancing):
            raise self._diverged("loss")
        routing_rate, backbone_rate = self._rates()
        norm = self.optimiser.step(routing_rate, backbone_rate)
        if norm is not None and not math.isfinite(norm):
            raise self._diverged("gradient")
        self.steering.settle(turn, flops / dense_flops)
        self.step, self.tokens = self.step + 1, self.tokens + totals.tokens
        decoder = self.student.model.model
        computed = dense_flops if decoder.config.trains_masked else flops
        self.flops += TRAINING_PASSES * (computed + totals.tokens * decoder.costs.head)
        mix = self.lm_weight
        row = {"step": self.step, "tokens": self.tokens, "flops": self.flops}
        row |= {"loss": (1 - mix) * kl + mix * lm + routing + balancing}
        row |= ({"kl": kl} if mix < 1 else {}) | ({"balancing_loss": balancing} if balancing else {})
        row |= {"lm_loss": lm, "routing_loss": routing, "target": self.steering.targets[turn]}
        row |= {"budget": flops / dense_flops, "price": self.steering.prices[turn], "learning_rate": routing_rate}
        return row | ({} if norm is None else {"gradient_norm": norm})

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

    def _coordinates(self) -> dict[str, Coordinates]:
        """From a little text, at the lowest budget, where the most units are routed."""
        steering, windows = self.steering, self.batches.windows(max(1, PROBE_TOKENS // self.batches.length))
        if self.processes.sharded:  # FSDP must see its root module called before any of the shards is
            self.student.learning()
            with torch.no_grad():
                self.objective(stack(whole_windows(windows[:1, :2]), self.processes.device), Totals(2, 1), 0)
        self.student.learning(False)
        lowest = steering.budgets[steering.targets.index(min(steering.targets))]
        return find_coordinates(self.student.model.model, windows, lowest)

    def evaluate(self, show: bool) -> dict[str, Any]:
        """Causal routing on the held-out text. A sharded model needs every process for it."""
        student = self.student
        student.learning(False)
        try:
            return measure(student.model, Samples.as_marked(self.batches.checked), student.teacher, student.dense, show)
        finally:
            student.learning()

    def _status(self, row: dict[str, Any]) -> str:
        left = self.seconds * max(0.0, 1 - self.done) / max(self.done, 1e-9)
        kl = f"KL {row['kl']:.3f}, " if "kl" in row else ""
        clock = f"{left // 3600:.0f}:{left % 3600 // 60:02.0f}:{int(left % 60):02d}"
        return f"loss {row['loss']:.3f}, {kl}budget {row['budget']:.3f} of {row['target']:g}, {clock} left"

    def _tensors(self) -> dict[str, Tensor]:
        model = self.student.model
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        table = model.model.budget_table.state_dict(prefix="model.budget_table.")
        return trained | table | {f"optimiser.{name}": tensor for name, tensor in self.optimiser.tensors().items()}

    def state(self) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        """All that training changes. Under sharding, every process must take all of the tensors."""
        counts = {"seconds": self.seconds, "tokens": self.tokens, "flops": self.flops, "prices": self.steering.prices}
        return counts | self.optimiser.counts(), ((name, whole(tensor)) for name, tensor in self._tensors().items())

    @torch.no_grad()
    def restore(self, facts: dict[str, Any], tensors: Iterator[tuple[str, Tensor]]) -> None:
        self.step, self.seconds, self.tokens = facts["step"], facts["seconds"], facts["tokens"]
        self.flops, self.steering.prices = facts.get("flops", 0.0), facts["prices"]
        self.optimiser.restore(facts)
        waiting = self._tensors()
        for name, value in tensors:
            with suppress(KeyError):
                own = waiting.pop(name)
                own.copy_(like(value, own))
        if waiting:
            raise ResumeError(f"The checkpoint lacks {min(waiting)}, so it cannot be resumed.")
        self.student.model.model.budget_table.note_capacities()
