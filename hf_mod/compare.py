"""`compare`: read the prompts, answer each twice, and put the worst first."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_mod.arguments.checks import check_count
from hf_mod.arguments.signatures import checked
from hf_mod.chat.answering import Decoding, opening, uses_template
from hf_mod.chat.skimming import in_words, outcome, tally
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import dense_model, routed_model
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.text import check_vocabulary, load_tokenizer
from hf_mod.checkpoint.views import without_routing
from hf_mod.data import Data, describe_data
from hf_mod.data.columns import listed
from hf_mod.data.prompts import Prompt, read_prompts
from hf_mod.evaluation.differences import differences
from hf_mod.evaluation.marking import is_right
from hf_mod.evaluation.reasoning import decode_answer, is_unfinished
from hf_mod.model.configuration_mod import AUTO, MoDConfig, PromptBudget
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.passes import skims
from hf_mod.quantize import Precision
from hf_mod.runtime.realised import realised_budgets
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sequence import Completion
from hf_mod.terminal.budgets import spelt
from hf_mod.terminal.escaping import inert
from hf_mod.terminal.progress import note, track
from hf_mod.visualization.pages import check_page, write_page


@checked
def compare(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    out: Name | None = None,
    column: str | None = None,
    reference_column: str | None = None,
    system: str | None = None,
    budget: float | None = None,
    prompt_budget: PromptBudget | None = None,
    hold_budget: bool | None = None,
    reference: Name | None = None,
    limit: int = 100,
    max_new_tokens: int = 64,
    chat: bool | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    engine: str | None = None,
    kv_dtype: str | None = None,
) -> dict[str, Any]:
    """Answer the first `limit` prompts greedily, dense and routed. `out` is a new file for a self-contained page.

    Returns the counts, and the "answers" with the worst first: those that only the dense model gets right, and then
    the least alike. `column` names the columns of a prompt, and `reference_column` that of its right answers.
    `system` is for prompts that have no system message. The dense side is as in `evaluate`.
    """
    precision = Precision(quantize, kv_dtype)
    decoding, config = Decoding(max_new_tokens), routed_config(model, budget, None, prompt_budget)
    if out is not None:
        check_page(Path(out))
    found, tokenizer = find_original(model, config, reference), load_tokenizer(model, tokenizer)
    prompts = read_questions(data, column, reference_column, system, limit)
    questions = Questions(prompts, tokenizer, chat, decoding, config)

    routed = routed_model(model, budget, device, dtype, hold_budget, None, engine, prompt_budget)
    dense = dense_side(routed, found, reference)
    routed = precision.apply(routed)
    answers, reports = list[dict[str, Any]](), []
    sides = questions.answers(dense), questions.answers(routed, "Answering")
    for prompt, (theirs, _), (ours, own) in zip(prompts, *sides, strict=True):
        about = {"prompt_tokens": own.prompt_length, "skimming": outcome(own)}
        answers.append(_answer(len(answers) + 1, prompt, theirs, ours) | about)
        reports.append(own.spending)
    answers.sort(key=lambda each: (not each["dense_right"] or each["routed_right"], each["likeness"]))
    result = {
        "model": public_name(routed.name_or_path) if routed.name_or_path else config.text_config.model_type,
        "data": describe_data(data),
        "budget": routed.config.target_budget(routed.config.budget),
        "prompt_budget": routed.config.prompt_budget,
        **realised_budgets(reports),
        "prompts": len(answers),
        "skimming": tally(each["skimming"] for each in answers),
        "identical": sum(each["dense"] == each["routed"] for each in answers),
        "with_references": sum(bool(each["references"]) for each in answers),
        **{name: sum(bool(each[name]) for each in answers) for name in ("dense_right", "routed_right")},
        "answers": answers,
    }
    if result["prompt_budget"] not in (None, 1, AUTO) and result["realised_prompt_budget"] is None:
        note(
            f"No prompt is longer than the {config.prompt_tail} tokens that run as its answer does, so none was routed."
        )
    note_unfinished(each[side] for each in answers for side in ("dense", "routed"))
    if out is not None:
        write_page("compare", shown(result), Path(out))
    return result


def find_original(model: Name | MoDForCausalLM, config: MoDConfig, reference: Name | None) -> Name | None:
    """The dense side, or None for the model itself with routing off."""
    found = find_dense(model.name_or_path or None if isinstance(model, MoDForCausalLM) else model, config, reference)
    if found is None and config.from_scratch:
        raise MoDError("A model that was trained from scratch has no dense original. Name one with --reference.")
    return found


def dense_side(routed: MoDForCausalLM, found: Name | None, reference: Name | None) -> PreTrainedModel:
    return without_routing(routed) if found is None else dense_model(found, routed, own_budget=reference is not None)


class Questions:
    """Prompts that are checked and encoded, for any model to answer."""

    def __init__(
        self, prompts: list[Prompt], tokenizer: Any, chat: bool | None, decoding: Decoding, config: MoDConfig
    ) -> None:
        self.tokenizer, self.chat, self.decoding = tokenizer, uses_template(tokenizer, chat), decoding
        self.ids = [_encode(prompt, self.chat, decoding, tokenizer, config) for prompt in prompts]

    def answers(self, model: PreTrainedModel, description: str = "") -> Iterator[tuple[str, Any]]:
        """Each answer's text, and its `Completion`. With a `description`, progress is shown."""
        answer: Callable[..., Completion] = partial(self.decoding.stock_answer, model, self.tokenizer)
        if isinstance(model, MoDForCausalLM):
            # Questions on one passage share its blocks, unless they may be skimmed: the later ones would run dense.
            capacity = 2 * (max(map(len, self.ids)) + self.decoding.max_new_tokens)
            runtime = Runtime(model, self.tokenizer, capacity, prefix_caching=not skims(model.config, None, None))
            answer = partial(self.decoding.answer, runtime)
        for ids in track(self.ids, description, bool(description)):
            own = answer(ids, not self.chat)
            said = [token for token in own.answer_ids if token not in own.sampler.ends]
            yield decode_answer(self.tokenizer, ids, said, not self.chat), own


def note_unfinished(answers: Iterable[str]) -> None:
    if cut := sum(map(is_unfinished, answers)):
        note(f"{cut} answers end inside their reasoning, and so cannot be right. Raise --max-new-tokens.")


def read_questions(
    data: Data, column: str | None, reference_column: str | None, system: str | None, limit: int
) -> list[Prompt]:
    check_count("--limit", limit)
    prompts = list(islice(read_prompts(data, column, reference_column), limit + 1))
    if not prompts:
        raise MoDError(f"{describe_data(data)} holds no prompt: it is empty or blank. Give other data.")
    if len(prompts) > limit:
        note(f"There are more prompts than the first {limit}, which are used. --limit takes more.")
    if unread := dict.fromkeys(name for prompt in prompts[:limit] for name in prompt.unread):
        note(f"These columns are left out of the prompts: {listed(unread)}. --column chooses others.")
    if unread and not any(prompt.references for prompt in prompts):
        note("No prompt has a reference answer. --reference-column names a column that holds them.")
    return [
        each if each.messages[0]["role"] == "system" else each._replace(messages=opening(system) + each.messages)
        for each in prompts[:limit]
    ]


def _encode(prompt: Prompt, chat: bool, decoding: Decoding, tokenizer: Any, config: Any) -> list[int]:
    text = "\n\n".join(message["content"] for message in prompt.messages)
    try:
        ids = decoding.encode(prompt.messages if chat else text, tokenizer, config)
        check_vocabulary(max(ids), config)
    except MoDError as error:
        raise MoDError(f"{prompt.where}: {error}") from None
    return ids


def marked(prompt: Prompt, text: str) -> bool | None:
    """Whether the answer is right. None without a reference."""
    return any(is_right(text, each, prompt.choices) for each in prompt.references) if prompt.references else None


def _answer(number: int, prompt: Prompt, dense: str, routed: str) -> dict[str, Any]:
    return {
        "number": number,
        "messages": [{"role": each["role"], "content": each["content"]} for each in prompt.messages],
        **{"dense": dense, "routed": routed, "likeness": differences(dense, routed)[2]},
        **{
            "references": prompt.references,
            "dense_right": marked(prompt, dense),
            "routed_right": marked(prompt, routed),
        },
    }


def shown(result: dict[str, Any]) -> dict[str, Any]:
    """A result of `compare` for a reader: each text is safe to show, and the answers are in marked pieces."""
    setting = (
        f"budget {result['budget']:g} (realised {result['realised_answer_budget'] or result['realised_budget']:.3f})"
    )
    if result["realised_prompt_budget"] is not None:
        prompts = f"prompt budget {spelt(result['prompt_budget'])} (realised {result['realised_prompt_budget']:.3f})"
        setting = prompts if result["budget"] == 1 else f"{prompts} and {setting}"
    counts = [f"{result['identical']} of {result['prompts']} answers are identical."]
    if result["skimming"]:
        counts.append(in_words(result["skimming"]))
    if result["with_references"]:
        right = "Of {with_references} with a reference, dense gets {dense_right} right, and routed {routed_right}."
        counts.append(right.format(**result))
    return {
        "title": inert(f"{result['model']} on {result['data']}"),
        "setting": f"Greedy answers at {setting}, with the worst first.",
        "counts": counts,
        "answers": list(map(_shown_answer, result["answers"])),
    }


def _shown_answer(answer: dict[str, Any]) -> dict[str, Any]:
    verdicts = {None: "", True: ": right", False: ": wrong"}
    sides = zip(("dense", "routed"), differences(answer["dense"], answer["routed"]), strict=False)
    same, lost = answer["dense"] == answer["routed"], bool(answer["dense_right"] and not answer["routed_right"])
    label = "identical" if same else "only dense is right" if lost else f"{answer['likeness']:.0%} alike"
    return {
        "number": answer["number"],
        "identical": same,
        "lost": lost,
        "label": f"{label}, {answer['skimming']}" if answer["skimming"] else label,
        "messages": [(inert(each["role"]), inert(each["content"], keep="\n\t")) for each in answer["messages"]],
        "references": inert(" | ".join(answer["references"]), keep="\n\t"),
        "sides": [(name.capitalize() + verdicts[answer[f"{name}_right"]], pieces) for name, pieces in sides],
    }
