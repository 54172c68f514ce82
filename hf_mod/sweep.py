"""`sweep`: score every setting against one dense pass, time them in turn, and choose."""

import json
import math
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hf_mod.arguments.checks import check_count
from hf_mod.arguments.signatures import checked
from hf_mod.bench import MOST_RUNS, side
from hf_mod.checkpoint.atomic import replace_file
from hf_mod.checkpoint.configs import adapter_base, routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name, read_json
from hf_mod.checkpoint.staging import check_free
from hf_mod.checkpoint.views import view_of, without_routing
from hf_mod.compare import dense_side, find_original
from hf_mod.data import Data, describe_data
from hf_mod.data.samples import Samples, prompt_length
from hf_mod.evaluate import BY_ANSWERS, ONLY_BY_ANSWERS, Reading
from hf_mod.evaluation.intervals import choose, mean_interval
from hf_mod.evaluation.scoring import check_sums, dense_pass, method, quality, score
from hf_mod.evaluation.timing import PHASES, Side, speedup, take_turns
from hf_mod.model.configuration_mod import AUTO, BUDGETS, MoDConfig, PromptBudget
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards.card import local_folder, write_card
from hf_mod.quantize import Precision
from hf_mod.terminal.progress import note, track
from hf_mod.visualization.sweep_plot import draw

TIMED_TOKENS = 16  # of decode


@checked
def sweep(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    max_loss: float | None = None,
    set_default: bool = False,
    plot: Name | None = None,
    runs: int = 5,
    column: str | None = None,
    packing: str | None = None,
    loss_on: str | None = None,
    hold_budget: bool | None = None,
    reference: Name | None = None,
    windows: int = 32,
    length: int | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    engine: str | None = None,
    kv_dtype: str | None = None,
) -> dict[str, Any]:
    """Measure each prompt budget and each budget that the checkpoint has thresholds for, all on the same tokens.

    Each of the "settings" has its quality with 95% intervals, and its speed-up from routing over `runs` passages.
    The other arguments are those of `evaluate`.

    Args:
        max_loss: The share by which perplexity may rise. "chosen" is then the cheapest setting that is within it, or
            None, and "verdict" says so in words.
        set_default: Write the chosen setting, if there is one, into the model's folder.
        plot: A new PNG, SVG or PDF file.
    """
    config = routed_config(model, None)
    settings = settings_of(config)
    check_count("--runs", runs, most=MOST_RUNS)
    precision = Precision(quantize, kv_dtype)
    check_choosing(model, max_loss, set_default, precision.is_changed or hold_budget not in (None, config.hold_budget))
    if plot is not None:
        _check_plot(Path(plot))
    found = find_original(model, config, reference)
    reading = Reading(column, packing, loss_on, windows, length)
    samples, packing, loss_on = reading.read(model, data, tokenizer, config, config.prompt_budgets is not None)

    routed = routed_model(model, None, device, dtype, hold_budget, None, engine)
    dense = dense_side(routed, found, reference)
    routed = precision.apply(routed)
    routed.generation_config = GenerationConfig()  # the checkpoint's own could ask for beams, or for another cache
    views = [at_setting(routed, **setting) for setting in settings]
    sums = _score(views, dense, samples)
    passages = _passages(samples, runs).to(routed.device)
    speeds = _time(views, without_routing(routed), passages)
    rows = [own | _quality(parts) | speed for own, parts, speed in zip(settings, sums, speeds, strict=True)]
    result: dict[str, Any] = {
        **{"data": describe_data(data), "packing": packing, "loss_on": loss_on, "method": method(samples)},
        **{"windows": len(samples), "length": samples.length, "scored_tokens": int(samples.scored.sum())},
        "dense_perplexity": quality(_sum_of(sums[0]))["dense_perplexity"],
        **{"timed_prompt_tokens": prompt_length(passages.shape[1]), "runs": runs, "quantize": quantize},
        **{"settings": rows, "max_loss": max_loss, "chosen": None, "verdict": None},
    }
    if max_loss is not None:
        best, result["verdict"] = choose(rows, max_loss, int(samples.scored.any(1).sum()))
        result["chosen"] = best and {name: best[name] for name in BUDGETS}
    if plot is not None:
        Path(plot).parent.mkdir(parents=True, exist_ok=True)
        replace_file(Path(plot), draw(result, Path(plot).suffix[1:].lower()))
    if set_default and result["chosen"]:
        write_default(local_folder(model), result["chosen"])
    return result


def settings_of(config: MoDConfig, with_auto: bool = False) -> list[dict[str, Any]]:
    """Each kind from the top down. If question routing is left out, this says so."""
    prompts = sorted({*(config.prompt_budgets or ()), config.prompt_budget or 1.0} - {1.0, AUTO}, reverse=True)
    budgets = sorted({*config.budgets, config.budget or 1.0} - {1.0}, reverse=True)
    if config.skim_layers is not None:
        if with_auto:
            prompts.insert(0, AUTO)
        elif prompts or budgets:
            note(BY_ANSWERS)
        else:
            raise MoDError(ONLY_BY_ANSWERS)
    if not prompts and not budgets:
        raise MoDError(
            "This checkpoint has no budget but 1.0. Calibrate it with: hf-mod finetune MODEL OUT --budget 0.75"
        )
    return [{"budget": 1.0, "prompt_budget": b} for b in prompts] + [
        {"budget": b, "prompt_budget": None} for b in budgets
    ]


def check_choosing(model: Name | MoDForCausalLM, max_loss: float | None, set_default: bool, altered: bool) -> None:
    if max_loss is not None and not 0 < max_loss < 1:
        raise MoDError(f"--max-loss is a share between 0 and 1, such as 0.02 for 2%, not {max_loss}.")
    if not set_default:
        return
    if max_loss is None:
        raise MoDError("--set-default needs --max-loss, to choose by.")
    if altered:
        raise MoDError("--set-default saves neither --quantize, --kv-dtype nor --hold-budget. Measure without them.")
    if isinstance(model, MoDForCausalLM) or adapter_base(model) is not None:
        raise MoDError("--set-default writes to a checkpoint's config.json, which only a whole model's folder has.")
    if not os.access(local_folder(model), os.W_OK):
        raise MoDError(f"Cannot set the default of {model}: you may not write to it. Copy the folder first.")


def _check_plot(file: Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise MoDError(f"The plot's name must end in .png, .svg or .pdf, and {file} does not.")
    if os.path.lexists(file):
        raise MoDError(f"{file} already exists. Choose another name for the plot, or remove this file first.")
    check_free(file)


def at_setting(model: MoDForCausalLM, budget: float, prompt_budget: PromptBudget | None) -> MoDForCausalLM:
    view = view_of(model)
    view.set_budget(budget)
    view.set_prompt_budget(prompt_budget)
    return view


@torch.no_grad()
def _score(views: list[MoDForCausalLM], dense: PreTrainedModel, samples: Samples) -> list[list[Counter[str]]]:
    """The sums of each setting over each window."""
    sums = [[Counter[str]() for _ in range(len(samples))] for _ in views]
    for index in track(range(len(samples)), "Scoring"):
        for document in samples[index].documents():
            expected = dense_pass(dense, document, routing_off=False, reused=True)
            for view, windows in zip(views, sums, strict=True):
                windows[index].update(score(view, document, expected))
    for view, windows in zip(views, sums, strict=True):
        check_sums(view, _sum_of(windows))
    return sums


def _sum_of(windows: list[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for window in windows:
        total.update(window)
    return total


def _quality(windows: list[Counter[str]]) -> dict[str, Any]:
    def interval(values: list[Any], form: Any) -> dict[str, float]:
        bounds = mean_interval(values, [window["predicted"] for window in windows])
        return dict(zip(("value", "low", "high"), map(form, bounds), strict=True))

    whole = quality(_sum_of(windows))
    return {
        "perplexity_ratio": interval([w["loss"] - w["dense_loss"] for w in windows], lambda x: math.exp(min(x, 700))),
        "kl": interval([w["kl"] for w in windows], partial(max, 0.0)),
        "top1_agreement": interval([w["agreed"] for w in windows], lambda x: min(max(x, 0.0), 1.0)),
        **{name: whole[name] for name in ("realised_budget", "realised_prompt_budget", "scored_tokens")},
    }


def _passages(samples: Samples, runs: int) -> Tensor:
    """[1 + runs, length]: stretches of the scored text, of which the first is for warming up."""
    ids = samples.ids[samples.real]
    length = min(samples.length, len(ids))
    return torch.stack([ids[start : start + length] for start in torch.linspace(0, len(ids) - length, runs + 1).long()])


def _time(views: list[MoDForCausalLM], dense: MoDForCausalLM, passages: Tensor) -> list[dict[str, Any]]:
    """Against routing off on the same engine. A setting that routes only prompts stops at the first token."""
    prompt = prompt_length(passages.shape[1])

    def timed(model: MoDForCausalLM, decodes: bool) -> Side:
        return lambda passage: side(model, prompt)(passage[None, : prompt + 1 + TIMED_TOKENS * decodes])

    sides = {str(index): timed(view, view.config.budget != 1) for index, view in enumerate(views)}
    sides["dense"] = timed(dense, any(view.config.budget != 1 for view in views))
    for warm_up in sides["0"], sides["dense"]:
        warm_up(passages[0])
    *others, base = take_turns(sides, list(passages[1:])).values()
    return [{phase: speedup(base, own, phase) if phase in own[0] else None for phase in PHASES} for own in others]


def write_default(folder: Path, setting: dict[str, Any]) -> None:
    """A budget in the generation config would outrank it, and so goes."""
    generation = folder / "generation_config.json"
    files = {folder / "config.json": read_json(folder / "config.json") | setting}
    if generation.exists() and (fields := read_json(generation)).keys() & set(BUDGETS):
        files[generation] = {name: value for name, value in fields.items() if name not in BUDGETS}
    for file, content in files.items():
        if content.get("prompt_budget", 0) is None and not content.get("prompt_budgets"):
            del content["prompt_budget"]  # the code beside a checkpoint of format 1 does not know it
        replace_file(file, (json.dumps(content, indent=2) + "\n").encode())
    write_card(folder)
