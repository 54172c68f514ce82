"""`sweep_answers`: answer the user's questions at every setting, and choose by the right answers."""

from typing import Any

from hf_mod.arguments.signatures import checked
from hf_mod.chat.answering import Decoding
from hf_mod.chat.skimming import outcome, tally
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.compare import Questions, dense_side, find_original, marked, note_unfinished, read_questions
from hf_mod.data import Data, describe_data
from hf_mod.evaluation.intervals import choose_by_answers, paired_loss
from hf_mod.model.configuration_mod import BUDGETS, MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model_cards.card import local_folder
from hf_mod.quantize import Precision
from hf_mod.runtime.realised import realised_budgets
from hf_mod.sweep import at_setting, check_choosing, settings_of, write_default
from hf_mod.terminal.progress import note

__all__ = ["sweep_answers"]


@checked
def sweep_answers(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    max_loss: float | None = None,
    set_default: bool = False,
    column: str | None = None,
    reference_column: str | None = None,
    system: str | None = None,
    limit: int = 200,
    max_new_tokens: int = 64,
    chat: bool | None = None,
    hold_budget: bool | None = None,
    reference: Name | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    engine: str | None = None,
    kv_dtype: str | None = None,
) -> dict[str, Any]:
    """Answer each question greedily and whole: dense, at prompt budget "auto", and at each budget of the checkpoint.

    Each of the "settings" has its "right" answers, those "lost" and "gained" against dense, and as "loss" the net loss
    as a share of dense's right answers, with a paired 95% interval. `max_loss` limits that, and `set_default` is as for
    `sweep`. If no setting is within it, and the checkpoint's own is surely not, dense is "chosen".
    The other arguments are those of `compare`.
    """
    config = routed_config(model, None)
    settings = settings_of(config, with_auto=True)
    precision = Precision(quantize, kv_dtype)
    check_choosing(model, max_loss, set_default, precision.is_changed or hold_budget not in (None, config.hold_budget))
    decoding, found = Decoding(max_new_tokens), find_original(model, config, reference)
    read = read_questions(data, column, reference_column, system, limit)
    if not (prompts := [each for each in read if each.references]):
        raise MoDError("--by answers needs questions with right answers. Name their column with --reference-column.")
    if len(prompts) < len(read):
        note(f"{len(read) - len(prompts)} prompts have no reference answer, and are left out.")
    questions = Questions(prompts, load_tokenizer(model, tokenizer), chat, decoding, config)

    routed = routed_model(model, None, device, dtype, hold_budget, None, engine)
    texts = [text for text, _ in questions.answers(dense_side(routed, found, reference), "Answering, dense")]
    note_unfinished(texts)
    dense, rows = list(map(marked, prompts, texts)), []
    routed = precision.apply(routed)
    for number, setting in enumerate(settings, 1):
        answers = questions.answers(at_setting(routed, **setting), f"Answering, setting {number} of {len(settings)}")
        texts, spending, outcomes = zip(*((text, own.spending, outcome(own)) for text, own in answers), strict=True)
        counts = _counts(dense, list(map(marked, prompts, texts)))
        rows.append(setting | counts | realised_budgets(spending) | {"skimming": tally(outcomes)})
    result: dict[str, Any] = {
        **{"data": describe_data(data), "questions": len(prompts), "dense_right": sum(map(bool, dense))},
        **{"prompt_tokens": {f.__name__: f(map(len, questions.ids)) for f in (min, max)}, "quantize": quantize},
        **{"settings": rows, "max_loss": max_loss, "chosen": None, "verdict": None},
    }
    if max_loss is not None:
        best, result["verdict"] = choose_by_answers(rows, max_loss, result["dense_right"])
        result["chosen"] = best and {name: best[name] for name in BUDGETS}
        if best is None and any(_is_own(row, config) and _loses(row, max_loss) for row in rows):
            result["chosen"] = {"budget": 1.0, "prompt_budget": None}
            result["verdict"] += " The checkpoint's own setting loses more than that, so dense is chosen."
    if set_default and result["chosen"]:
        write_default(local_folder(model), result["chosen"])
    return result


def _is_own(row: dict[str, Any], config: MoDConfig) -> bool:
    return all(row[name] == getattr(config, name) for name in BUDGETS)


def _loses(row: dict[str, Any], max_loss: float) -> bool:
    return row["loss"] is not None and row["loss"]["low"] > max_loss


def _counts(dense: list[bool | None], routed: list[bool | None]) -> dict[str, Any]:
    pairs = list(zip(dense, routed, strict=True))
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    loss = paired_loss(lost, gained, dense.count(True), len(pairs))
    return {"right": routed.count(True), "lost": lost, "gained": gained, "loss": loss}
