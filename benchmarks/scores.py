"""Perplexity ratio, KL and realised budget of checkpoints, on prose, code, maths and quote.

A prompt budget is scored on the last quarter of each window. A budget is scored on every token, but for quote.
Each figure and all of the dense model's work is kept in --out.
"""

import argparse
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from dense import Remembered, original
from results import Results, markdown, stamp
from texts import NAMES, Texts

from hf_mod import MoDForCausalLM
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.text import load_tokenizer, window_length
from hf_mod.checkpoint.views import view_of
from hf_mod.cli.allocator import reuse_freed_memory
from hf_mod.data.samples import Samples
from hf_mod.evaluation.scoring import measure
from hf_mod.model.trace import Trace


class Setting(NamedTuple):
    """`mode` is "prompt" or "every" (token). "own" is every token at the budget that a control was built for, and "cut"
    is the dense model on as much of the prompt as the budget buys."""

    mode: str
    budget: float


class Scorer:
    def __init__(self, results: Results, texts: Texts, windows: int = 32, length: int | None = None) -> None:
        self.results, self.texts, self.windows, self.length = results, texts, windows, length

    def checkpoint(
        self, folder: Path, settings: Sequence[Setting], names: Sequence[str] = NAMES
    ) -> list[dict[str, Any]]:
        """The model is loaded only if a figure is missing."""
        load = cache(lambda: (routed_model(folder, None, None, None), load_tokenizer(folder)))
        return self.model(folder.name, load, settings, names, stamp(folder))

    def model(
        self, run: str, load: Any, settings: Sequence[Setting], names: Sequence[str] = NAMES, version: Any = None
    ) -> list[dict[str, Any]]:
        """`load` gives a model and its tokenizer, and is called for each figure that is missing."""

        @cache
        def samples(name: str) -> Samples:
            model, tokenizer = load()
            return self.texts.samples(name, tokenizer, window_length(model.config, self.length), self.windows)

        def compute(setting: Setting, name: str) -> dict[str, Any]:
            figures = self._figures(load()[0], setting, samples(name))
            return {"run": run, "mode": setting.mode, "setting": setting.budget, "text": name} | figures

        return [
            self.results.kept(
                f"score.{run}.{setting.mode}.{setting.budget:g}.{name}",
                partial(compute, setting, name),
                [version, self.texts.digest(name), self.windows, self.length],
            )
            for setting in settings
            for name in names
        ]

    def _figures(self, model: MoDForCausalLM, setting: Setting, samples: Samples) -> dict[str, Any]:
        dense, model = original(model), view_of(model)
        reference: Any = Remembered(dense, samples.ids, self.results.folder)
        if setting.mode == "cut":
            samples, realised = _cut_short(dense, samples, setting.budget)
            return measure(dense, samples, reference) | {"realised": realised}
        prompts = setting.mode == "prompt"
        if setting.mode != "own":
            model.set_budget(1.0 if prompts else setting.budget)
        model.set_prompt_budget(setting.budget if prompts else None)
        figures = measure(
            model, samples if prompts or "quote" in samples.kinds else samples.without_prompts(), reference
        )
        return figures | {"realised": figures["realised_prompt_budget"] or figures["realised_budget"]}


@torch.no_grad()
def _cut_short(dense: MoDForCausalLM, samples: Samples, budget: float) -> tuple[Samples, float]:
    """Without the prompt's start, but for its first token. Its cost leaves out the last layer, as generate() does."""
    prompt, tail, trace = int(samples.prompt[0].sum()), dense.config.prompt_tail, Trace()
    ids = samples.ids[:1, :prompt].to(dense.device)
    dense(ids, logits_to_keep=1, trace=trace)
    whole = dense(ids[:, :-tail], logits_to_keep=1, output_routing=True).routing.dense_flops.sum()
    shares = trace.reports()[0].flops[0, :-tail].cumsum(0) / whole
    last = int((shares - budget).abs().argmin())
    kept = last + 1 + tail
    short = torch.cat([samples.ids[:, :1], samples.ids[:, prompt - kept + 1 :]], 1)
    return Samples.plain(short, samples.kinds[0], kept), float(shares[last])


def table(scores: Sequence[dict[str, Any]]) -> str:
    """A row for each run and setting. A cell has the perplexity ratio, and then the KL and the realised budget."""
    names = [name for name in NAMES if any(score["text"] == name for score in scores)]
    rows: dict[str, dict[str, str]] = {}
    for score in scores:
        label = {"prompt": "prompt budget", "cut": "prompt cut to"}.get(score["mode"], "budget")
        cell = "{perplexity_ratio:.3f} ({kl:.3f}, {realised:.3f})".format(**score)
        rows.setdefault(f"{score['run']}, {label} {score['setting']:g}", {})[score["text"]] = cell
    lines = [[label, *(cells.get(name, "") for name in names)] for label, cells in rows.items()]
    return markdown(["Perplexity ratio (KL, realised)", *map(str.capitalize, names)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL", help="folders, each with a name of its own")
    parser.add_argument("--prose", type=Path, required=True, help="wiki.test.raw; with --choose, wiki.valid.raw")
    parser.add_argument("--maths", type=Path, required=True, help="GSM8K problems as JSON Lines")
    parser.add_argument("--prompt-budget", type=float, nargs="+", default=[])
    parser.add_argument("--budget", type=float, nargs="+", default=[])
    parser.add_argument("--cut", type=float, nargs="+", default=[], help="the control: a prompt cut to these FLOPs")
    parser.add_argument("--texts", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, help="of a window; 512 by default")
    parser.add_argument(
        "--choose",
        action="store_true",
        help="score other code and maths, and the last fifth of --prose; the rest of it goes to OUT/train.txt",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    modes = {"prompt": options.prompt_budget, "every": options.budget, "cut": options.cut}
    settings = [Setting(mode, budget) for mode, budgets in modes.items() for budget in budgets]
    if options.models and not settings:
        parser.error("give --prompt-budget, --budget or --cut")
    reuse_freed_memory()
    results = Results(options.out)
    scorer = Scorer(
        results, Texts(results, options.prose, options.maths, options.choose), options.windows, options.length
    )
    print(table([score for model in options.models for score in scorer.checkpoint(model, settings, options.texts)]))


if __name__ == "__main__":
    main()
