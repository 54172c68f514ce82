"""hf-mod against llama.cpp and OpenVINO GenAI, in turn on the same threads, at 16, 8 and 4 bits.

It needs Linux, AVX2, CMake and a C++ compiler. The peers are installed into --out, where each part's figures stay too.
A part that is named is measured anew.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from long_tasks import Tasks
from peer_report import OURS, median, plot, report
from peer_setup import Peers
from results import Results

from hf_mod.chat.template import ChatTemplate
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.data import load_tokens
from hf_mod.evaluation.timing import take_turns
from hf_mod.terminal.progress import note

NEW_TOKENS, WARM_UP_TOKENS = 32, 96
PARTS = "weights", "trial", "kl", "short", "long", "look-ups"
Settings = dict[str, Any]


class Row(NamedTuple):
    """The trial tries each of its `choices` against the first. Other settings are those of its engine's first row."""

    engine: str
    bits: int
    choices: dict[str, tuple[Any, ...]]


LLAMA_CPP = {"flash_attention": (True, False), "batch": (512, 128)}
OPENVINO = {"paged_attention": (True, False), "cache": ("u8", "f16"), "activation_group": (64, 32, 0)}
# A setting that can speed up decode at prefill's cost gets a worker too, and decode counts for the faster of the two.
FOR_DECODE = {"llama.cpp": {"flash_attention": False}}
ROWS = {
    "hf-mod 16": Row(OURS, 16, {"weights": ("original",)}),
    "hf-mod 8": Row(OURS, 8, {"weights": ("int8",)}),
    "hf-mod 4": Row(OURS, 4, {"weights": ("int4",)}),
    "llama.cpp 8": Row("llama.cpp", 8, {"weights": ("Q8_0",), **LLAMA_CPP}),
    "llama.cpp 16": Row("llama.cpp", 16, {"weights": ("F16", "BF16")}),
    "llama.cpp 4": Row("llama.cpp", 4, {"weights": ("Q4_0",)}),
    "llama.cpp 4K": Row("llama.cpp", 4, {"weights": ("Q4_K_M",)}),
    "OpenVINO 8": Row("OpenVINO", 8, {"weights": ("INT8_ASYM", "INT8_SYM"), **OPENVINO}),
    "OpenVINO 16": Row("OpenVINO", 16, {"weights": ("F16",)}),
    "OpenVINO 4": Row("OpenVINO", 4, {"weights": ("INT4_ASYM", "INT4_SYM"), "activation_group": (32, 0, 64)}),
}


class Worker:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def reply(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        return json.loads(self.process.stdout.readline() or sys.exit(f"error: {self.process.args!s} has ended."))

    def __call__(self, method: str, **arguments: Any) -> dict[str, Any]:
        print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        return self.reply()

    def generate(self, new: int, ids: Any) -> dict[str, Any]:
        """Seconds to the "first" token, for each "later" one, and for the "whole" request."""
        reply = self("generate", ids=list(map(int, ids)), new=new)
        if len(reply["answer"]) != new:
            sys.exit(f"error: {self.process.args!s} wrote {len(reply['answer'])} tokens, not {new}.")
        return reply | {"later": (reply["whole"] - reply["first"]) / max(new - 1, 1), "prompt": len(ids)}

    def limits(self, new: int, bits: int, ids: Any) -> dict[str, Any]:
        return self("limits", prompt=len(ids), new=new, bits=bits)


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.peers, self.tokenizer = options, Peers(options.out), load_tokenizer(options.model)
        self.tokens, self.trials = load_tokens(options.data, self.tokenizer), Results(options.out)
        self.results = Results(options.out / Path(options.model).name)
        self.rows = {
            name: row for name, row in ROWS.items() if row.engine in options.engines and row.bits in options.bits
        }

    def scaled(self, tokens: int) -> int:
        return max(2, round(tokens * self.options.scale))

    def passages(self, tokens: int, count: int) -> Any:
        return self.tokens.windows(self.scaled(tokens)).evenly(count)

    def untried(self, name: str) -> Settings:
        leader = next(other for other, row in ROWS.items() if row.engine == ROWS[name].engine)
        inherited = {} if name == leader else self.settings(leader)
        return inherited | {key: values[0] for key, values in ROWS[name].choices.items()}

    def settings(self, name: str) -> Settings:
        """Those of the last trial in --out, whichever model that had."""
        trial = self.trials.get(f"trial.{name}")
        return self.untried(name) if trial is None else trial["best"]

    def path(self, engine: str, weights: str) -> str:
        model = self.options.model
        return model if weights == "original" else str(self.peers.weights(model, engine, weights))

    @contextmanager
    def started(self, sides: dict[str, tuple[str, Settings]]) -> Iterator[dict[str, Worker]]:
        """A worker for each engine with its settings, which has loaded its model and warmed up."""
        with ExitStack() as stack:
            workers = {}
            for name, (engine, settings) in sides.items():
                own = {"path": self.path(engine, settings["weights"]), "threads": torch.get_num_threads()} | settings
                del own["weights"]
                python, environment = (sys.executable, None) if engine == OURS else self.peers.interpreter()
                command = python, Path(__file__).with_name("peer_worker.py"), json.dumps([engine, own])
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                workers[name] = Worker(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            for worker in workers.values():
                worker.reply()
            for worker in workers.values():
                worker.generate(3, self.tokens.ids[: self.scaled(WARM_UP_TOKENS)])
            yield workers

    def timed(self, workers: dict[str, Worker], prompts: Any, new: int) -> dict[str, list[dict[str, Any]]]:
        return take_turns({name: partial(worker.generate, new) for name, worker in workers.items()}, prompts)

    def keep(self, part: str, name: str, figures: dict[str, Any]) -> None:
        row, settings = ROWS[name], self.settings(name)
        self.results.put(f"{part}.{name}", figures | {"engine": row.engine, "bits": row.bits, "settings": settings})

    def weights(self) -> None:
        for name, row in self.rows.items():
            tried = row.choices["weights"] if self.trials.get(f"trial.{name}") is None else ()
            for weights in *tried, self.settings(name)["weights"]:
                self.path(row.engine, weights)

    def trial(self) -> None:
        """Each setting takes the value with the shortest request of 1,024 and 32 tokens, in the best of its rounds."""
        for name, (engine, _, choices) in self.rows.items():
            start = self.untried(name)
            changes = {f"{key}={value}": {key: value} for key, values in choices.items() for value in values[1:]}
            if not changes:
                continue
            sides = {"": (engine, start)} | {key: (engine, start | own) for key, own in changes.items()}
            with self.started(sides) as workers:
                runs = self.timed(workers, self.passages(1024, self.options.rounds), NEW_TOKENS)
            best = dict(start)
            times = {key: min(run["whole"] for run in own) for key, own in runs.items()}
            for key in sorted(changes, key=times.__getitem__, reverse=True):
                best |= changes[key] if times[key] < times[""] else {}
            note(f"{name}: {best}")
            self.trials.put(f"trial.{name}", {"best": best, "start": start, "runs": runs})

    def kl(self, workers: dict[str, Worker]) -> None:
        """The last eighth of each window runs token by token, so that decode and its KV cache count too."""
        windows = self.passages(512, self.options.windows)
        files = [self.results.folder / f"float32-{hash(tuple(ids.tolist())):x}.npy" for ids in windows]
        if not all(file.exists() for file in files):
            stock = load_model(self.options.model, "cpu", torch.float32).requires_grad_(False)
            for ids, file in zip(windows, files, strict=True):
                np.save(file, stock(ids[None]).logits[0].log_softmax(-1).numpy())
        for name, worker in workers.items():
            kl = [
                worker("kl", reference=str(file), ids=ids.tolist(), prompt=len(ids) * 7 // 8)["kl"]
                for ids, file in zip(windows, files, strict=True)
            ]
            self.keep("kl", name, {"kl": float(np.mean(kl)), "tokens": windows.numel()})

    def speed(self, part: str, prompts: Any, new: int, workers: dict[str, Worker]) -> None:
        """Our limits take their turns too, since the machine's speed drifts."""
        sides: dict[str, Any] = {name: partial(worker.generate, new) for name, worker in workers.items()}
        for name in (name for name in workers if name.startswith(OURS)):
            sides[f"{name}, limits"] = partial(workers[name].limits, new, ROWS[name].bits)
        timed = take_turns(sides, prompts)
        for name in filter(ROWS.__contains__, timed):
            faster = min(timed[name], timed.get(f"{name}, for decode", timed[name]), key=partial(median, key="later"))
            runs = [run | {"later": other["later"]} for run, other in zip(timed[name], faster, strict=True)]
            self.keep(part, name, {"runs": runs, "limits": timed.get(f"{name}, limits")})

    def side_by_side(self, parts: list[str]) -> None:
        """Only models of one width are in memory at once."""
        for bits in self.options.bits if {"short", "long", "kl"} & set(parts) else ():
            sides = {name: (row.engine, self.settings(name)) for name, row in self.rows.items() if row.bits == bits}
            for_decode = {
                f"{name}, for decode": (engine, own | FOR_DECODE[engine])
                for name, (engine, own) in sides.items()
                if engine in FOR_DECODE and "short" in parts
            }
            with self.started(sides | for_decode) as workers:
                if "short" in parts:
                    self.speed("short", self.passages(512, self.options.rounds), NEW_TOKENS, workers)
                workers = {name: workers[name] for name in sides}
                if "long" in parts:
                    self.speed("long", self.passages(2048, (self.options.rounds + 1) // 2), 1, workers)
                if "kl" in parts:  # last, or its logits would count as peak memory
                    self.kl(workers)

    def look_ups(self) -> None:
        """Ours runs three times, each with one more of its defaults: the engine, question routing, and drafts."""
        source = Tasks(self.tokenizer, self.options.data, self.options.questions, self.scaled(2000), 0)
        tasks = [task for task in source.real_questions(1) + source.planted() + source.functions(1) if task.reference]
        sides = {row.engine: (row.engine, self.settings(name)) for name, row in self.rows.items() if row.bits == 16}
        own = {"weights": "original", "path": self.options.routed}
        sides[OURS], sides["question routing"] = (OURS, own), (OURS, own | {"routing": True})
        sides["drafts"] = OURS, own | {"routing": True, "speculate": "auto"}
        with self.started(sides) as workers:
            prompts = [ChatTemplate(self.tokenizer).encode(task.messages) for task in tasks[: self.options.look_ups]]
            self.results.put("look-ups", {"sides": self.timed(workers, prompts, NEW_TOKENS)})


def main() -> None:
    parser, engines = argparse.ArgumentParser(description=__doc__), sorted({row.engine for row in ROWS.values()})
    parser.add_argument("model", help="a dense model")
    parser.add_argument("--data", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--routed", help="for the look-ups: the model with question routing")
    parser.add_argument("--questions", type=Path, help="for the look-ups: xquad.en.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/peers"))
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, it only reports")
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--bits", nargs="+", type=int, choices=(16, 8, 4), default=(16, 8, 4))
    parser.add_argument("--rounds", type=int, default=5, help="half as many for 2,048 tokens")
    parser.add_argument("--windows", type=int, default=2, help="of 512 tokens, for KL")
    parser.add_argument("--look-ups", type=int, help="ask only so many of the nine")
    parser.add_argument("--scale", type=float, default=1.0, help="of all prompts' lengths, for a quick trial")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options = parser.parse_args()
    if "look-ups" in options.parts and not options.routed:
        parser.error("the look-ups need --routed")
    study = Study(options)
    if "weights" in options.parts:
        study.weights()
    if "trial" in options.parts:
        study.trial()
    study.side_by_side(options.parts)
    if "look-ups" in options.parts:
        study.look_ups()
    print(report(study.results))
    if options.plot:
        plot(study.results, options.plot)


if __name__ == "__main__":
    main()
