"""Question routing from end to end: fit it, set its gate on other prompts, and count its answers beside dense's."""

from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_mod.calibration.question_routing import Scouted, fit_estimates, fit_gate, fit_router, scout
from hf_mod.calibration.synthetic.long_prompts import Library, Prompt, filler
from hf_mod.calibration.system_rules import fit_rules
from hf_mod.chat.answering import Decoding
from hf_mod.data import Tokens
from hf_mod.evaluation.marking import is_right
from hf_mod.model.configuration_mod import AUTO, MoDConfig, PromptBudget
from hf_mod.model.longrope import original_context
from hf_mod.model.modeling_mod import MoDForCausalLM, MoDModel
from hf_mod.model.reading import OPENING, first_turn
from hf_mod.runtime.realised import realised_budgets
from hf_mod.runtime.runtime import Runtime
from hf_mod.terminal.progress import track

BESIDE_DOCUMENT = 320  # tokens that a prompt may have for its template, its request and its answer
ANSWER_TOKENS = 40
FEWEST_LAYERS = 3  # one to skim with, one before the gate, and one after it
MARGIN = 0.05  # of the gate's threshold, above the highest score of a request that must not be skimmed
# A model is skimmed only if its dense self gets enough right to judge by, the gate lets enough through, and most of the
# right answers are kept. The sample is small, so this is a check for gross failure.
FEWEST_RIGHT, LEAST_SKIMMED, LEAST_KEPT = 4, 0.3, 0.8


class _Answers(NamedTuple):
    questions: int
    right: int
    realised_prompt_budget: float | None


def why_not_fitted(config: MoDConfig) -> str | None:
    """What rules out question routing for this backbone, as far as its config tells."""
    needed, context = config.shortest_skim + BESIDE_DOCUMENT, config.max_position_embeddings
    if original_context(config) is not None:
        return "question routing does not cover LongRoPE"
    if config.num_hidden_layers < FEWEST_LAYERS:
        return f"question routing needs {FEWEST_LAYERS} layers, and it has {config.num_hidden_layers}"
    return f"question routing needs a context of {needed} tokens, and it has {context}" if context < needed else None


def document_length(config: MoDConfig, length: int) -> int:
    """Of the documents to fit on: long enough to be skimmed, and within the context."""
    return min(config.max_position_embeddings - BESIDE_DOCUMENT, max(length, config.shortest_skim * 7 // 5))


def fit_question_routing(
    model: MoDForCausalLM,
    tokenizer: Any,
    text: Tokens | None,
    tokens: int,
    length: int,
    mix: float,
    seed: int,
    may_give_up: bool = False,
) -> dict[str, Any]:
    """Returns the check's counts. If they say why skimming is "unsafe", the gate is shut.

    With `may_give_up`, a model that cannot be checked is not fitted at all, and only "unsafe" is returned.
    """
    decoder, rng, length = model.model, Random(seed), document_length(model.config, length)
    passages, count = filler(model, tokenizer, text, mix, rng), max(4, tokens // length)
    held = max(1, len(passages) // 4)
    fitted = Library(tokenizer, passages[held:] or passages, length, 0, rng)
    checked = Library(tokenizer, passages[:held], length, 1, rng)
    documents = [within_context(fitted.prompts(), model.config) for _ in range(count - count // 4)]
    others = [prompt for _ in range(count // 4) for prompt in within_context(checked.prompts(), model.config)]
    dense = _answers(model, tokenizer, others, 1.0)
    if may_give_up and dense.right < FEWEST_RIGHT:
        return {"unsafe": _why_unsafe({"questions": dense.questions, "dense_right": dense.right})}
    fit_documents(decoder, documents)
    return check_question_routing(model, tokenizer, others, dense) | {"length": length, "tokens": count * length}


def fit_documents(decoder: MoDModel, documents: list[list[Prompt]]) -> None:
    """The weights that follow from documents, in closed form."""
    prompts = [each for own in documents for each in own]
    fit_estimates(decoder, [own[0].ids for own in documents])
    seen = scout(decoder, [each._replace(source=None) for each in prompts], "Fitting the router and the gate")
    fit_router(decoder, seen)
    fit_gate(decoder, prompts, seen)


def check_question_routing(
    model: MoDForCausalLM, tokenizer: Any, prompts: list[Prompt], dense: _Answers | None = None
) -> dict[str, Any]:
    """Set the gate's threshold on these held-out prompts, and answer them. If that is "unsafe", shut the gate."""
    fit_rules(model.model, tokenizer)
    figures: dict[str, Any] = {**_set_gate(model, prompts, scout(model.model, prompts, "Setting the gate"))}
    dense, routed = dense or _answers(model, tokenizer, prompts, 1.0), _answers(model, tokenizer, prompts, AUTO)
    figures |= {"questions": dense.questions, "dense_right": dense.right, "routed_right": routed.right}
    if unsafe := _why_unsafe(figures):
        model.model.question_router.gate.shut()
    return figures | {"realised_prompt_budget": routed.realised_prompt_budget, "unsafe": unsafe}


def within_context(prompts: list[Prompt], config: MoDConfig) -> list[Prompt]:
    """Under some tokenizers, a request and its frame take more than `BESIDE_DOCUMENT`."""
    limit = config.max_position_embeddings
    return [each for each in prompts if len(each.ids) + max(len(each.answer), ANSWER_TOKENS) <= limit]


@torch.no_grad()
def _set_gate(model: MoDForCausalLM, prompts: list[Prompt], seen: list[Scouted]) -> dict[str, int]:
    """So that none of these wordings, which it was not fitted on, is skimmed unless it is a look-up."""
    gate, looks_up = model.model.question_router.gate, torch.tensor([prompt.is_look_up for prompt in prompts])
    states = torch.stack([each.state for each in seen])
    gate.probe.bias -= gate(states).cpu()[~looks_up].max().clamp(min=0) + MARGIN
    return count_skimmed(model.model, prompts, seen, gate(states).cpu() > 0)


def count_skimmed(decoder: MoDModel, prompts: list[Prompt], seen: list[Scouted], passed: Tensor) -> dict[str, int]:
    """Of the look-ups whose score has `passed`, those with a question at their end and a short first turn."""
    router = decoder.question_router.router
    skimmed = [
        bool(own) and router.finds_question(each.tail) and first_turn(decoder.config, prompt.ids) <= OPENING
        for prompt, each, own in zip(prompts, seen, passed, strict=True)
        if prompt.is_look_up
    ]
    return {"look_ups": len(skimmed), "look_ups_skimmed": sum(skimmed)}


def _answers(model: MoDForCausalLM, tokenizer: Any, prompts: list[Prompt], budget: PromptBudget) -> _Answers:
    asked, decoding = [prompt for prompt in prompts if prompt.source], Decoding(ANSWER_TOKENS)
    capacity, right, spending = 2 * max(len(each.ids) for each in prompts) + ANSWER_TOKENS, 0, []
    runtime = Runtime(model, tokenizer, capacity, prefix_caching=budget == 1)
    for prompt in track(asked, "Answering, dense" if budget == 1 else "Answering, skimmed"):
        answer = decoding.answer(runtime, prompt.ids, prompt_budget=budget)
        right += is_right(answer.text, prompt.reference)
        spending.append(answer.spending)
    return _Answers(len(asked), right, realised_budgets(spending)["realised_prompt_budget"])


def _why_unsafe(figures: dict[str, Any]) -> str | None:
    if figures["dense_right"] < FEWEST_RIGHT:
        return "it answers {dense_right} of {questions} questions about a text, too few to check by".format(**figures)
    if figures["look_ups_skimmed"] < LEAST_SKIMMED * figures["look_ups"]:
        return "no gate tells its look-ups from other requests"
    if figures["routed_right"] < LEAST_KEPT * figures["dense_right"]:
        return "skimming leaves it {routed_right} right answers against the {dense_right} of dense".format(**figures)
    return None
