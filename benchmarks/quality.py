"""Quality for the FLOPs: our recipe, its controls, other domains and other models.

Each checkpoint and each measurement is kept in --out, and training resumes, so the script can be stopped and started
again. Once "converted" and "best" exist, copies with different parts can share --out. The report has what is finished.
"""

import argparse
import inspect
import json
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import controls
from quality_report import report

from hf_mod.checkpoint.recipe import replace_file
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.convert import convert
from hf_mod.evaluate import evaluate
from hf_mod.finetune import finetune
from hf_mod.generate import generate
from hf_mod.model_cards import record_evaluation

STEPS = {"equal": 128, "best": 585, "mixed": 256, "gpt2": 156, "instruct": 64}  # of 512 tokens
NO_BYPASS = {"train": "lora", "routers_first": 0.0}  # a control that has no bypass to train gets LoRA
HELD_OUT_PROBLEMS = 500
CODE = "argparse", "asyncio.base_events", "dataclasses", "difflib", "http.client", "logging", "tarfile", "threading"
QUESTIONS = (
    "What is the capital of Australia?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Tom has 3 boxes with 4 apples in each. How many apples does he have?",
)


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out
        self.out.mkdir(parents=True, exist_ok=True)
        conditions = {name: str(value) for name, value in vars(options).items() if name not in ("parts", "out")}
        if self._kept("options", lambda: conditions) != conditions:
            sys.exit(f"error: {self.out} holds a study with other options. Choose another --out.")
        problems = options.maths.read_bytes().splitlines(keepends=True)
        held_out = min(HELD_OUT_PROBLEMS, len(problems) // 4)
        self.maths_train = self._file("gsm8k.first.jsonl", b"".join(problems[:-held_out]))
        self.texts = {
            "prose": options.test,
            "maths": self._file("gsm8k.held-out.jsonl", b"".join(problems[-held_out:])),
            "code": self._file(
                "python-library.txt", "".join(inspect.getsource(import_module(m)) for m in CODE).encode()
            ),
        }

    def _file(self, name: str, content: bytes) -> Path:
        if not (self.out / name).exists():
            replace_file(self.out / name, content)
        return self.out / name

    def _kept(self, name: str, compute: Callable[[], Any]) -> Any:
        file = self.out / f"{name}.json"
        if not file.exists():
            replace_file(file, json.dumps(compute(), indent=2).encode())
        return json.loads(file.read_bytes())

    def _converted(self, name: str, source: str, **options: Any) -> Path:
        if not (self.out / name).exists():
            convert(source, self.out / name, **{"data": self.options.train, "dtype": "float32"} | options)
        return self.out / name

    def _training(self, length: str, **options: Any) -> dict[str, Any]:
        steps = max(1, round(STEPS[length] * self.options.scale))
        return {"steps": steps, "dtype": self.options.dtype} | options

    def _tuned(self, name: str, start: Path, length: str, **options: Any) -> Path:
        if not (self.out / name).exists():
            options = self._training(length, **{"data": self.options.train} | options)
            finetune(start, self.out / name, resume=(self.out / f"{name}.training").exists(), **options)
        return self.out / name

    def _score(
        self, model: Path, text: str = "prose", budget: float = 0.75, hold: bool = False, **options: Any
    ) -> dict[str, Any]:
        name = f"{model.name}.{text}.{budget:g}{'.held' * hold}"
        options |= {"budget": budget, "hold_budget": hold, "dtype": "float32"}
        return self._kept(name, lambda: record_evaluation(model, self.texts[text], **options))

    def _control(self, name: str, build: Any, **options: Any) -> None:
        given = self.options.model, self.options.train, self.options.test
        self._kept(
            f"{name}.prose.0.75", lambda: controls.run_control(build, *given, **self._training("equal", **options))
        )

    def converted(self) -> Path:
        self._score(model := self._converted("converted", self.options.model))
        return model

    def best(self) -> Path:
        self._score(model := self._tuned("best", self.converted(), "best"))
        return model

    def budgets(self) -> None:
        self._score(self.best(), budget=0.625)
        for budget in (0.5, 0.875):
            self._score(self.best(), budget=budget)
            self._score(self.converted(), budget=budget)

    def ours(self) -> None:
        self._score(self._tuned("ours", self.converted(), "equal"))

    def random(self) -> None:
        self._control("random", controls.random_routing)

    def blocks(self) -> None:
        self._control("blocks", controls.static_blocks, **NO_BYPASS)

    def units(self) -> None:
        self._control("units", controls.static_units)

    def paper(self) -> None:
        start = self._converted(
            "paper-converted", self.options.model, preset="paper", budget=0.75, routing={"routing_loss_weight": 0.1}
        )
        self._score(self._tuned("paper", start, "equal", **NO_BYPASS), reference=self.options.model)

    def mixed(self) -> None:
        data = [self.options.train, self.maths_train]
        model = self._tuned("mixed", self.converted(), "mixed", data=data, packing="joined", loss_on="all")
        for text in ("maths", "prose"):
            self._score(model, text)

    def hold(self) -> None:
        """Thresholds are scored at two budgets, and interpolated to the one that holding realised."""
        for text in self.texts:
            held, plain = self._score(self.best(), text, hold=True), self._score(self.best(), text)
            gap = held["realised_budget"] - plain["realised_budget"]
            near: Any = {"budget": round(0.75 + math.copysign(max(abs(gap), 0.01), gap), 3), "dtype": "float32"}
            other = self._kept(f"near-{text}", partial(evaluate, self.best(), self.texts[text], **near))
            share = gap / (other["realised_budget"] - plain["realised_budget"])
            equal = plain["perplexity"] * (other["perplexity"] / plain["perplexity"]) ** share
            cost = {"held": held, "plain": plain, "cost": held["perplexity"] / equal - 1}
            replace_file(self.out / f"hold-{text}.json", json.dumps(cost, indent=2).encode())

    def gpt2(self) -> None:
        self._score(start := self._converted("gpt2-converted", self.options.gpt2))
        self._score(self._tuned("gpt2", start, "gpt2"))

    def instruct(self) -> None:
        """With no data: the model samples its own text, through its chat template."""
        start = self._converted("instruct-converted", self.options.instruct, data=None, tokens=12_288)
        model = self._tuned("instruct", start, "instruct", data=None)

        def answers() -> dict[str, Any]:
            return {q: [generate(model, q, budget=budget) for budget in (1.0, 0.75)] for q in QUESTIONS}

        self._kept("answers", answers)


PARTS = [name for name in vars(Study) if not name.startswith("_")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} or report; all by default")
    parser.add_argument("--train", type=Path, required=True, help="wiki.valid.raw")
    parser.add_argument("--test", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--maths", type=Path, required=True, help="GSM8K problems as JSON Lines")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--instruct", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", help="for training; the rest is in float32")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every number of steps")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "report"}:
        parser.error(f"{min(unknown)} is not a part")
    reuse_freed_memory()
    study = Study(options)
    for part in options.parts or PARTS:
        if part != "report":
            getattr(study, part)()
    report(options.out)


if __name__ == "__main__":
    main()
