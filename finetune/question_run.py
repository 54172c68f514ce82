"""A run that trains question routing."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hf_mod.calibration.question_check import MARGIN, check_question_routing, document_length, fit_documents
from hf_mod.calibration.resource_check import Resources
from hf_mod.calibration.resource_estimate import Sizes
from hf_mod.calibration.sampling import default_tokens
from hf_mod.chat.template import ChatTemplate
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.recipe import Step
from hf_mod.checkpoint.stored import stored_tensors
from hf_mod.checkpoint.text import load_tokenizer, window_length
from hf_mod.checkpoint.writing import routing_state
from hf_mod.data import TOKEN_LIMIT
from hf_mod.finetune import engine_check, preparing, texts
from hf_mod.finetune.best_checkpoint import BestCheckpoint, Weights
from hf_mod.finetune.loop import Figures, Loop
from hf_mod.finetune.processes import Processes, shards
from hf_mod.finetune.question_data import QuestionData
from hf_mod.finetune.question_documents import Documents, write_passages
from hf_mod.finetune.question_evaluation import QuestionJudge
from hf_mod.finetune.question_loop import QuestionLoop
from hf_mod.finetune.question_routing import PREFIX, turn_off
from hf_mod.finetune.resource_estimate import question_training
from hf_mod.finetune.run import Run
from hf_mod.finetune.settings import FEWEST_HELD_OUT, Settings, flag
from hf_mod.finetune.student import Student
from hf_mod.model.configuration_mod import AUTO, MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.terminal.progress import note

FOR_BUDGETS = (
    *("packing", "loss_on", "lm_weight", "reference"),
    *("budget_range", "hold_budget", "capacity", "anneal", "max_flops"),
)


def trains_question_routing(model: Name, settings: Settings) -> bool:
    """If it is asked for, or if no budget is, and the checkpoint is set to use no other routers."""
    if settings.prompt_budget is not None or settings.amount or settings.from_scratch:
        return settings.skims
    config = preparing.stored_config(model)
    return config.skim_layers is not None and config.budget == 1 and config.prompt_budget in (None, AUTO)


class QuestionRun(Run):
    def _plan(self, settings: Settings) -> tuple[MoDConfig, Settings]:
        config = preparing.stored_config(self.model)
        config.check_prompt_budget(AUTO)
        _check(settings)
        stored = config.budget, config.prompt_budget, config.deepened_share
        share = config.deepened_share if settings.deepened_share is None else settings.deepened_share
        config.budget, config.prompt_budget, config.deepened_share = 1.0, AUTO, share
        config.check()
        if settings.adapter and stored != (1.0, AUTO, share):
            raise MoDError(
                "An adapter has no config, so its base model must be set to budget 1.0, prompt budget auto and the "
                "same --deepened-share. Leave out --adapter."
            )
        self.new_share, self.data = share != stored[2], QuestionData(settings.data, settings.column)
        length = document_length(config, window_length(config, settings.length))
        held_out = self.chosen.get("eval_windows", FEWEST_HELD_OUT)
        return config, replace(settings, prompt_budget=AUTO, deepened_share=share, length=length, eval_windows=held_out)

    def _resources(self, sizes: Sizes) -> Resources:
        return question_training(sizes, self.settings)

    def start(self, processes: Processes) -> tuple[Loop, BestCheckpoint | None]:
        settings, saved, tokenizer = self.settings, self.saved, load_tokenizer(self.model, self.tokenizer)
        limit = saved["token_limit"] if saved else settings.max_tokens or TOKEN_LIMIT
        self.data.read(tokenizer, self.config, limit)
        identity = self._identity(processes, self.data.fingerprint())

        count = (settings.steps or 0) * processes.windows_per_step
        settings = replace(settings, mix=texts.resolve_mix(settings, self.config, count))
        model, teacher, self.settings = preparing.load_models(self.model, self.config, None, settings, processes)
        for name in "budget", "prompt_budget", "deepened_share":
            setattr(model.config, name, getattr(self.config, name))
        engine_check.use(self.engine, model, teacher, replace(self.settings, data=None))
        write = partial(write_passages, model, tokenizer, self.data, settings, count)
        passages = saved["passages"] if saved else processes.from_main(write)  # another device would write others
        documents = Documents(tokenizer, self.config, self.data, passages, settings)
        shut = not model.model.question_router.gate.radius
        if shut and not saved:
            self._fit(model, documents, processes)

        ends = ChatTemplate(tokenizer).end_tokens(bool(tokenizer.chat_template), self.config.vocab_size)
        loop = QuestionLoop(Student(model, teacher, self.settings), documents, ends, self.settings, processes)
        before = saved["before"] if saved else loop.evaluate(processes.main)
        self.metadata = {"identity": identity, "token_limit": limit, "before": before, "passages": passages}
        loop.trend.note_held_out(before)
        best = BestCheckpoint(loop, self.folder, QuestionJudge(before, unchecked=shut or self.new_share))
        self._begin(loop, best, as_found=not (saved and shut))
        return loop, best

    def _fit(self, model: MoDForCausalLM, documents: Documents, processes: Processes) -> None:
        """The main process does it for all."""
        own, count = model.model.question_router, max(4, default_tokens(self.config) // documents.length)

        def fitted() -> dict[str, Tensor]:
            note("This model's gate is shut, so its question routing is first fitted again.")
            fit_documents(model.model, [documents.planted(index) for index in range(count)])
            return {name: tensor.cpu() for name, tensor in own.state_dict().items()}

        own.load_state_dict(processes.from_main(fitted))

    def _stored_dtype(self) -> torch.dtype:
        return next(each.dtype for name, each in stored_tensors(str(self.model)) if f"{PREFIX}estimator." in name)

    @torch.no_grad()
    def _settle(self, loop: QuestionLoop) -> Figures:
        """The estimator is first rounded as it will be stored."""
        model, dtype = loop.student.model, self._stored_dtype()
        for tensor in model.model.question_router.estimator.parameters():
            tensor.copy_(tensor.to(dtype))
        model.model.question_router.gate.probe.bias += MARGIN  # the check takes it off again, and it must not add up
        check = check_question_routing(model, self.tokenizer, loop.held_out.synthetic) | {
            "length": self.settings.length
        }
        gate = {name: check[name] for name in ("look_ups", "look_ups_skimmed")}
        return loop.held_out.answers(show=True) | gate | {"check": check}

    def _conclude(self, loop: QuestionLoop, kept: Weights, backbone_trained: bool, step: Step) -> dict[str, Tensor]:
        model, after = loop.student.model, dict(kept.figures)
        if check := after.pop("check", None):  # or else the weights are the stored ones, and their check stands
            step.checks["question_routing"] = check
            if check["unsafe"]:
                turn_off(model.config)
        step.checks["question_training"] = {"before": self.metadata["before"], "after": after}
        return routing_state(model, self._stored_dtype())


def _check(settings: Settings) -> None:
    if shards() > 1:
        raise MoDError("Question routing cannot be trained with sharded weights. Launch with DDP.")
    unused = [name for name in FOR_BUDGETS if getattr(settings, name) not in (getattr(Settings, name), 0)]
    if settings.budget not in (None, 1):
        raise MoDError("Question routing is trained by itself, at budget 1.0. Leave out --budget or --prompt-budget.")
    if unused:
        raise MoDError(
            f"{flag(unused[0])} has no effect on the training of question routing. Leave it out, or train other "
            "routers, as with --prompt-budget 0.625 or --budget 0.75."
        )
