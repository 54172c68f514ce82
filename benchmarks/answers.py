"""How many questions about a passage a checkpoint answers rightly, beside the dense model. Decoding is greedy.

The passage is alone, or at the start, middle or end of a long prompt of other passages. Answers are marked as
`hf-mod compare` marks them. They are kept in --out as they come, and marked anew on every run.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from dense import fingerprint, original
from results import Results, markdown, stamp

from hf_mod import MoDForCausalLM
from hf_mod.calibration.sampling import spaced
from hf_mod.chat.template import ChatTemplate
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.data.turns import shared_length
from hf_mod.evaluation.marking import is_right
from hf_mod.model.trace import Trace
from hf_mod.terminal.progress import track

PLACES = "alone", "start", "middle", "end"
REQUEST = "Read the text, and answer the question briefly.\n\n{text}\n\nQuestion: {question}"


class Passage(NamedTuple):
    title: str
    text: str
    questions: list[tuple[str, str]]  # each with its reference answer


@torch.no_grad()
def answer_together(model: MoDForCausalLM, prompts: list[list[int]], new_tokens: int, rows: int) -> dict[str, Any]:
    """Each prompt's new tokens, and the FLOPs of their routed parts. What all begin with is run only once."""
    tail, device, first = model.config.prompt_tail, model.device, Trace()
    shared = prompts[0][: max(1, min(min(shared_length(each, prompts[0]), len(each) - tail) for each in prompts))]
    ids = torch.tensor([shared], device=device)
    cache = model(ids, use_cache=True, logits_to_keep=1, prompt_length=min(map(len, prompts)), trace=first).cache
    reports, new = first.reports() * len(prompts), []
    for start in range(0, len(prompts), rows):
        group, trace = prompts[start : start + rows], Trace()
        width = max(map(len, group))
        ids = torch.tensor([shared + [-1] * (width - len(each)) + each[len(shared) :] for each in group], device=device)
        cache.batch_select_indices(torch.zeros(len(group), dtype=torch.long, device=device))
        options = {"cache": cache, "prompt_length": (ids >= 0).sum(1), "trace": trace, "max_new_tokens": new_tokens}
        whole = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), do_sample=False, **options)
        cache.crop(len(shared) - cache.get_seq_length())
        new += whole[:, width:].tolist()
        reports.append(trace.passes[0].report())
    return {
        "new": new,
        "flops": sum(float(report.flops[report.prompt].sum()) for report in reports),
        "dense_flops": sum(float(report.dense_flops[report.prompt].sum()) for report in reports),
    }


class Examiner:
    def __init__(self, results: Results, file: Path, tokens: int = 2000, new_tokens: int = 40, rows: int = 6) -> None:
        self.results, self.tokens, self.new_tokens, self.rows = results, tokens, new_tokens, rows
        self.conditions = [hashlib.sha256(file.read_bytes()).hexdigest()[:16], tokens, new_tokens, REQUEST]
        self.passages = [
            Passage(*key, [(row["question"], row["answer"]) for row in group])
            for key, group in groupby(
                map(json.loads, file.read_bytes().splitlines()), lambda row: (row["title"], row["context"])
            )
        ]

    def checkpoint(
        self, folder: Path, budgets: Sequence[float], places: Sequence[str], questions: int | None = None
    ) -> list[dict[str, Any]]:
        """About that many `questions`: all those of evenly spaced passages."""
        load = cache(lambda: (routed_model(folder, 1.0, None, None), load_tokenizer(folder)))
        total = sum(len(passage.questions) for passage in self.passages)
        chosen = spaced(range(len(self.passages)), -(-(questions or total) * len(self.passages) // total))
        references = [reference for at in chosen for _, reference in self.passages[at].questions]

        def compare(budget: float, place: str) -> dict[str, Any]:
            model, tokenizer = load()
            model.set_prompt_budget(budget)
            dense = original(model)
            theirs = self._answers(f"dense-{fingerprint(dense)}", dense, tokenizer, place, chosen, None)
            ours = self._answers(f"{folder.name}.{budget:g}", model, tokenizer, place, chosen, stamp(folder))
            said, expected = ([text for passage in side for text in passage["texts"]] for side in (ours, theirs))
            right, dense_right = (list(map(is_right, texts, references)) for texts in (said, expected))
            flops, dense_flops, tokens = (sum(each[key] for each in ours) for key in ("flops", "dense_flops", "tokens"))
            return {
                **{"run": folder.name, "prompt_budget": budget, "place": place, "questions": len(references)},
                **{"right": sum(right), "dense_right": sum(dense_right)},
                "lost": sum(before and not now for now, before in zip(right, dense_right, strict=True)),
                "identical": sum(one == other for one, other in zip(said, expected, strict=True)),
                "realised": flops / dense_flops if dense_flops else 1.0,
                "prompt_tokens": tokens / len(references),
            }

        return [
            self.results.put(
                f"answers.{folder.name}.{budget:g}.{place}",
                compare(budget, place),
                [stamp(folder), chosen, *self.conditions],
            )
            for budget in budgets
            for place in places
        ]

    def _answers(
        self, run: str, model: MoDForCausalLM, tokenizer: Any, place: str, chosen: list[int], version: Any
    ) -> list[dict[str, Any]]:
        name, conditions = f"said.{run}.{place}", [version, *self.conditions]
        kept = self.results.get(name, conditions) or {}
        missing = [at for at in chosen if str(at) not in kept]
        for at in track(missing, f"Answering ({run}, {place})", bool(missing)):
            prompts = self._prompts(at, place, tokenizer)
            figures = answer_together(model, prompts, self.new_tokens, self.rows)
            texts = tokenizer.batch_decode(figures.pop("new"), skip_special_tokens=True)
            kept[str(at)] = figures | {"texts": texts, "tokens": sum(map(len, prompts))}
            self.results.put(name, kept, conditions)
        return [kept[str(at)] for at in chosen]

    def _prompts(self, at: int, place: str, tokenizer: Any) -> list[list[int]]:
        def encode(text: str, question: str) -> list[int]:
            request = REQUEST.format(text=text, question=question)
            if not tokenizer.chat_template:
                return tokenizer(request + "\nAnswer:")["input_ids"]
            turn = [{"role": "user", "content": request}]
            return ChatTemplate(tokenizer).encode(turn)

        passage, texts = self.passages[at], []
        if place != "alone":
            texts = list(self._others(at, tokenizer, self.tokens - len(encode(passage.text, passage.questions[0][0]))))
        ends = [0, *accumulate(map(len, texts))]
        middle = min(range(len(ends)), key=lambda index: abs(2 * ends[index] - ends[-1]))
        texts.insert({"middle": middle, "end": len(texts)}.get(place, 0), passage.text)
        return [encode("\n\n".join(texts), question) for question, _ in passage.questions]

    def _others(self, at: int, tokenizer: Any, room: int) -> Iterator[str]:
        """Passages of other articles. The last one is cut to fit."""
        others = [passage.text for passage in self.passages if passage.title != self.passages[at].title]
        for text in Random(at).sample(others, len(others)):
            if room <= 2:
                return
            ids = tokenizer(text, add_special_tokens=False)["input_ids"][: room - 2]  # a blank line takes up to 2
            room -= len(ids) + 2
            yield tokenizer.decode(ids)


def table(runs: Sequence[dict[str, Any]]) -> str:
    headings = "Model and passage", "Prompt tokens", "Prompt budget", "Realised", "Questions", "Dense right"
    rows = [
        [
            *(f"{run['run']}, {run['place']}", f"{run['prompt_tokens']:,.0f}", f"{run['prompt_budget']:g}"),
            *(f"{run['realised']:.3f}", run["questions"], run["dense_right"], run["right"]),
            f"{run['right'] / run['dense_right']:.1%}" if run["dense_right"] else "n/a",
            *(run["lost"], run["identical"]),
        ]
        for run in sorted(runs, key=lambda run: (run["run"], -run["prompt_budget"], PLACES.index(run["place"])))
    ]
    return markdown([*headings, "Routed right", "Share of dense", "Right only in dense", "Same text"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="folders, each with a name of its own")
    parser.add_argument(
        "--data", type=Path, required=True, help="XQuAD as JSON Lines: title, context, question, answer"
    )
    parser.add_argument("--prompt-budget", type=float, nargs="+", default=[0.625])
    parser.add_argument("--places", nargs="+", choices=PLACES, default=["alone"])
    parser.add_argument("--questions", type=int, help="about this many; all by default")
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="where the passage is not alone")
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    reuse_freed_memory()
    examiner = Examiner(
        Results(options.out), options.data, options.prompt_tokens, options.new_tokens, options.batch_size
    )
    asked = options.prompt_budget, options.places, options.questions
    print(table([run for model in options.models for run in examiner.checkpoint(model, *asked)]))


if __name__ == "__main__":
    main()
