"""A fine-tuning run from end to end: check the request, train or go on training, recalibrate, and save."""

import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from hf_mod.arguments.checks import check_flag, check_name, check_out
from hf_mod.calibration.resource_check import held_in
from hf_mod.calibration.resource_estimate import Sizes
from hf_mod.calibration.thresholds import recalibrate, regrid
from hf_mod.checkpoint.devices import pick_device, pick_dtype
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.recipe import Step, record
from hf_mod.checkpoint.staging import check_free, staged
from hf_mod.checkpoint.text import check_text, find_tokenizer, load_examples, load_tokenizer
from hf_mod.checkpoint.writing import write_checkpoint
from hf_mod.data import TOKEN_LIMIT, Packed
from hf_mod.data.samples import Samples
from hf_mod.finetune import engine_check, preparing, question_routing, resuming, texts
from hf_mod.finetune.batches import Batches
from hf_mod.finetune.best_checkpoint import BestCheckpoint, Weights
from hf_mod.finetune.choices import gather
from hf_mod.finetune.loop import Loop, planned_steps
from hf_mod.finetune.metrics import PLOT, Metrics, plot
from hf_mod.finetune.processes import Processes, shards
from hf_mod.finetune.resource_estimate import training
from hf_mod.finetune.saving import backbone_tensors, write_adapter
from hf_mod.finetune.settings import Settings, resolve
from hf_mod.finetune.state import ResumeError, RunFolder
from hf_mod.finetune.student import Student
from hf_mod.hub.upload import destination, retry_advice, upload
from hf_mod.model.engine_registry import check_engine
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards import write_card
from hf_mod.model_cards.inheritance import Parent
from hf_mod.terminal.progress import note

RECIPE = "training.yaml"
THRESHOLD_TOKENS = 32_768  # to set the thresholds on, at most; a short run uses no more than it trains on


def finetune(
    model: Name,
    out: Name,
    *,
    recipe: Name | None = None,
    resume: bool = False,
    dry_run: bool = False,
    engine: str = "auto",
    push_to_hub: str | None = None,
    private: bool = False,
    revision: str | None = None,
    **settings: Any,
) -> None:
    """Train a converted model to imitate the dense one within its budget, or a fresh one from scratch, and save it.

    The result has the weights that did best on held-out text, which may be the starting ones. It says so then.
    Ctrl-C, SIGTERM and SIGHUP save the run in `OUT.training`, and then raise `KeyboardInterrupt`.

    Args:
        model: The folder or Hub id of a converted model. Routers that it lacks are calibrated first. With
            `from_scratch=True`, any supported model's: only its config and tokenizer are read.
        out: A new folder for the result.
        recipe: A YAML file of settings.
        resume: Go on with the unfinished run for `out`. Its settings are the defaults.
        dry_run: Only print the memory and disk to expect, and refuse what cannot fit.
        engine: "auto", "torch", "cpu" or "cuda", for the passes without gradients: the teacher's, sampling,
            calibration and evaluation. It is not one of the run's settings, so a resumed run may use another.
        push_to_hub: A repo to push `out` to. The right to write to it is checked before the work starts.
        private: Create that repo private, and refuse one that is public.
        revision: The branch to push to.
        settings: The command's other options, such as `data="notes.txt", train="lora", steps=500`. They override
            the recipe. None leaves a setting as it is.
    """
    if isinstance(model, torch.nn.Module):
        raise MoDError("finetune takes a model's folder or Hub id, and changes no model in memory. Save it first.")
    check_name("MODEL", model)
    check_out(out)
    check_flag("resume", resume)
    check_flag("dry_run", dry_run)
    out, folder = Path(out), RunFolder(Path(out))
    folder.check_idle()
    written = resume and folder.is_written()
    if not written:
        _check_free(out, folder)
    repository = destination(push_to_hub, private, revision)
    main = os.environ.get("RANK", "0") == "0"
    if written:
        note(f"The run had already written {out}.")
    else:
        run = _Run(model, out, gather(recipe, settings), resume, engine)
        if repository is not None and run.settings.adapter:
            raise MoDError("--push-to-hub takes whole checkpoints. Leave out --adapter, or use `hf upload` afterwards.")
        run.check_resources(main)
        if not dry_run:
            main = _train(run, repository)
    if dry_run:
        return
    if main and written:
        folder.remove()
    if main and repository is not None:
        upload(out, repository, retry_advice(out, repository))


def _check_free(out: Path, folder: RunFolder) -> None:
    if folder.is_written():
        raise MoDError(
            f"{out} already exists: a run finished it. Add --resume to remove what it left in {folder.path}."
        )
    check_free(out)


def _train(run: "_Run", repository: Any) -> bool:
    """Returns whether this is the main process."""
    processes = Processes(run.settings, str(run.folder.logs))
    with ExitStack() as stack:
        stack.callback(processes.release)
        if processes.main:
            if repository is not None:
                repository.open()
            stack.enter_context(run.folder.claimed())
        stack.enter_context(_with_advice(run.folder, processes.main))
        loop, best = run.start(processes)
        metrics = Metrics(run.folder.metrics, processes, run.settings, loop.step)
        if not loop.run(metrics, partial(run.save, loop), best.note if best else None):
            raise KeyboardInterrupt
        if not processes.sharded:  # the main process does the rest alone
            processes.accelerator.end_training()
        if processes.main or processes.sharded:
            run.finish(loop, best)
        if processes.main:
            run.folder.remove()
    return processes.main


@contextmanager
def _with_advice(folder: RunFolder, main: bool) -> Iterator[None]:
    """Whatever stops a run, say where it can go on from."""
    try:
        yield
    except BaseException as error:
        saved = folder.checkpoints() if folder.is_written() or not os.path.lexists(folder.out) else []
        advice = f" Step {saved[-1].name[5:]} is saved in {folder.path}: add --resume to go on." if saved else ""
        if isinstance(error, OSError | SafetensorError):
            raise MoDError(f"The run in {folder.path} had to stop: {error}.{advice}") from error
        if isinstance(error, MoDError) and not isinstance(error, ResumeError):
            raise MoDError(f"{error}{advice}") from error
        if main and advice and not isinstance(error, MoDError):
            note(advice.strip())
        raise


class _Run:
    """Making one checks all that can be checked without the weights."""

    def __init__(self, model: Name, out: Path, chosen: dict[str, Any], resume: bool, engine: str) -> None:
        self.started, self.model, self.out, self.folder = time.monotonic(), model, out, RunFolder(out)
        self.saved = resuming.saved_metadata(self.folder, resume)
        self.chosen = (self.saved["chosen"] if self.saved else self.folder.request() if resume else {}) | chosen
        settings = resolve(self.chosen)
        pick_dtype(settings.dtype, pick_device(settings.device))
        self.engine = engine
        check_engine(engine)
        if settings.train == "lora":
            engine_check.insist_on_reference(engine, "LoRA")
        self.config, self.settings = preparing.plan(model, settings)
        check_text(settings.data, settings.column)
        if settings.data is None and (settings.packing, settings.loss_on) != (Settings.packing, Settings.loss_on):
            raise MoDError("--packing and --loss-on have no effect without --data.")
        if settings.data is None and settings.mix not in (None, 1):
            raise MoDError("--mix has no effect without --data: all of the text is then synthetic.")
        self.missing = preparing.missing_sets(model, self.settings)
        self.sampled: Samples | None = None
        self.dense = find_dense(None if settings.from_scratch else model, self.config, settings.reference)
        self.tokenizer = find_tokenizer(model)
        self.metadata: dict[str, Any] = {}
        if self.saved:
            resuming.check_same_settings(self.saved, self.settings)

    def check_resources(self, show: bool) -> None:
        settings, device = self.settings, pick_device(self.settings.device)
        teacher = self.dense is not None or (settings.train == "all" and settings.has_original(self.config))
        sizes = Sizes(self.config, device, pick_dtype(settings.dtype, device))
        resources = training(sizes, settings, [] if self.saved else self.missing, teacher, shards())
        advice = "Try --gradient-checkpointing, --dtype bfloat16, a lower --length or --batch-size, or FSDP."
        resources.check(self.folder.path, advice, show=show, held=held_in(self.folder.path))

    def start(self, processes: Processes) -> tuple[Loop, BestCheckpoint | None]:
        """A run from scratch has no weights to choose from."""
        settings, saved, text = self.settings, self.saved, None
        if processes.main:
            self.folder.note_request(self.chosen)
        if processes.sharded:
            preparing.check_shardable(settings, self.missing)
            engine_check.insist_on_reference(self.engine, "sharded weights")
        windows = (planned_steps(self.config, settings, processes) or 0) * processes.windows_per_step
        limit = settings.max_tokens or max(TOKEN_LIMIT, windows * (settings.length or 0))
        limit = saved["token_limit"] if saved else limit
        if settings.data is not None:
            tokenizer = load_tokenizer(self.model, self.tokenizer)
            shape = settings.length or 0, settings.packing, settings.loss_on
            text = load_examples(settings.data, settings.column, tokenizer, self.config, *shape, limit)
            texts.check_length(text)
        identity = {"windows_per_step": processes.windows_per_step, "data": text and text.fingerprint()}
        identity |= processes.from_main(self._fingerprints)
        if saved:
            resuming.check_same(saved, identity)

        settings = replace(settings, mix=texts.resolve_mix(settings, self.config, windows))
        routed, teacher, self.settings = preparing.load_models(self.model, self.config, self.dense, settings, processes)
        engine_check.use(self.engine, routed, teacher, self.settings)
        batches = self._batches(text, teacher or routed, windows, processes)
        preparing.set_budgets(routed, self.config, self.missing, settings.seed)
        for prompt in () if saved else self.missing:  # or else the checkpoint is about to fill them
            samples = batches.spread(preparing.calibration_windows(self.config, settings), prompt, mixed=True)
            preparing.calibrate_set(routed, prompt, samples, settings.seed, processes, self.folder.path)
        loop = Loop(Student(routed, teacher, self.settings), batches, self.settings, processes)
        self.metadata = {"chosen": self.chosen, "settings": asdict(self.settings), "identity": identity}
        before = saved["before"] if saved else None if settings.from_scratch else loop.evaluate(processes.main)
        self.metadata |= {"token_limit": limit, "before": before}
        best = None if before is None else BestCheckpoint(loop, self.folder, before)
        if best is not None and not (saved and self.missing):  # the model is still as the run found it
            best.note_start()
        if saved:
            loop.restore(saved, self.folder.tensors())
        self.started -= loop.seconds
        return loop, best

    def _batches(self, text: Packed | None, writer: MoDForCausalLM, windows: int, processes: Processes) -> Batches:
        settings = self.settings
        held_out = settings.eval_windows or 0
        arranged = partial(Batches, held_out=held_out, seed=settings.seed, prompts=settings.prompts)
        if text is not None and True in settings.prompts:
            arranged(text).checked.with_prompts_over(self.config.prompt_tail + 1)
        if self.saved:
            self.sampled = texts.saved_samples(self.folder.tensors())
        else:
            to_calibrate = preparing.calibration_windows(self.config, settings) if self.missing else 0
            self.sampled = texts.write_samples(writer, self.tokenizer, settings, windows, to_calibrate, processes)
        if text is None:
            assert self.sampled is not None
            if True in settings.prompts:
                self.sampled.with_prompts_over(self.config.prompt_tail + 1)
            return arranged(self.sampled)
        mix = settings.mix or 0.0
        if processes.main and (rounds := (1 - mix) * windows / len(text)) > 2:
            note(f"The run goes through its text {rounds:.0f} times. More text would teach it more.")
        return arranged(text, synthetic=self.sampled, mix=mix)

    def _fingerprints(self) -> dict[str, Any]:
        model = resuming.model_fingerprint(self.model, weights=not self.settings.from_scratch)
        return {"model": model, "teacher": self.dense and resuming.model_fingerprint(self.dense)}

    def save(self, loop: Loop) -> None:
        counts, tensors = loop.state()
        tensors = chain(tensors, texts.as_tensors(self.sampled))
        if loop.processes.main:
            self.folder.save(loop.step, self.metadata | counts, tensors)
        elif loop.processes.sharded:
            deque(tensors, 0)
        loop.processes.accelerator.wait_for_everyone()  # a launcher kills the rest when one process ends

    def _settle(self, loop: Loop) -> dict[str, Any]:
        """Set the thresholds of the trained routers again, and measure."""
        decoder, main = loop.student.model.model, loop.processes.main
        count = max(1, max(4096, min(loop.tokens, THRESHOLD_TOKENS)) // loop.batches.length)
        loop.student.learning(False)
        for prompt in self.settings.prompts:
            if len(decoder.routing(prompt)[1].budgets(decoder.config)) > 1:  # or else it is a dense model
                samples = loop.batches.spread(count, prompt)
                recalibrate(decoder, samples, prompt, loop.controller.targets(prompt), main)
        return loop.evaluate(main)

    def finish(self, loop: Loop, best: BestCheckpoint | None) -> None:
        """Choose the weights, set their thresholds again, and write `out`."""
        settings, student, processes, model = self.settings, loop.student, loop.processes, loop.student.model
        settle = partial(self._settle, loop)
        kept, remarks = best.choose(settle) if best else (Weights(loop.step, settle()), [])
        for remark in remarks if processes.main else ():
            note(remark)
        for prompt in settings.prompts if settings.adapter else ():  # it has no config of its own
            regrid(model.model, self.config.prompt_budgets if prompt else self.config.budgets, prompt)
        trained = settings.train != "routers" and bool(kept.step or settings.adapter)
        if trained and model.config.skim_layers is not None:
            question_routing.drop(model.config)
            remarks = [*remarks, question_routing.DROPPED]
        step = self._describe(loop, kept, trained)
        step.checks |= {"kept_step": kept.step, "remarks": remarks}
        model.config.backbone_trained |= trained and not settings.from_scratch
        backbone = backbone_tensors(student, self.model, settings, trained)
        if not processes.main:
            deque(backbone if trained and settings.train == "all" else (), 0)
            processes.accelerator.end_training()
            return
        with staged(self.out) as folder:
            if settings.adapter:
                write_adapter(folder, student, self.model)
            else:
                routing = question_routing.routing_to_save(model, self.model)
                written = write_checkpoint(folder, backbone, routing, model.config, model.generation_config)
                step.checks |= {} if trained else {"identical_tensors": written}
            if processes.sharded:
                processes.accelerator.end_training()
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
            (folder / RECIPE).write_text(settings.as_yaml(), "utf-8")
            plot(Path(shutil.copy(self.folder.metrics, folder)), folder / PLOT)
            if self.folder.logs.is_dir():
                shutil.copytree(self.folder.logs, folder / self.folder.logs.name)
            step.seconds = time.monotonic() - self.started
            record(folder, step, parent=None if settings.from_scratch else self.model)
            if not settings.from_scratch:
                Parent(self.model).copy_card(folder)
            write_card(folder, self.out.name)

    def _describe(self, loop: Loop, kept: Weights, backbone_trained: bool) -> Step:
        settings = self.settings
        public = {name: value for name, value in asdict(settings).items() if name not in ("data", "device")}
        public |= {"reference": settings.reference and public_name(settings.reference)}
        public |= {"steps": loop.step, "planned_steps": settings.steps, "tokens": loop.tokens, "flops": loop.flops}
        public |= {"config": public_name(self.model)} if settings.from_scratch else {}
        step = Step("finetune", public | {"processes": loop.processes.count})
        step.set_data(settings.data)
        original = self.dense
        # Training has changed the weights that served as the teacher, so the result names where they came from.
        if original is None and backbone_trained and settings.has_original(self.config):
            original = self.model if self.config.backbone_trained else self.config.source or self.model
        step.results = kept.figures | {"held_out": bool(loop.batches.held_out)}
        step.results["reference"] = public_name(original) if original else None
        step.checks["backbone_trained"] = self.config.backbone_trained or backbone_trained
        step.checks["before"] = None if settings.from_scratch else self.metadata["before"]
        return step
