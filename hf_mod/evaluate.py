"""Quality and cost of a routed model on some text, beside the dense model's."""

from typing import Any, NamedTuple

from hf_mod.arguments.checks import LOSS_ON, PACKINGS, Capacity, check_count
from hf_mod.arguments.signatures import checked
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import dense_model, routed_model
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.original import find_dense
from hf_mod.checkpoint.text import load_text, load_tokenizer, window_length
from hf_mod.checkpoint.views import without_routing
from hf_mod.data import Data, check_data, describe_data
from hf_mod.data.samples import Samples, has_answers
from hf_mod.data.tokens import even_places
from hf_mod.evaluation.scoring import measure
from hf_mod.model.configuration_mod import AUTO, MoDConfig, PromptBudget
from hf_mod.model.errors import MoDError, check_choice
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.quantize import Precision
from hf_mod.terminal.progress import note

__all__ = ["evaluate"]

BY_ANSWERS = (
    "Perplexity on windows of text cannot judge prompt budget auto, which skims only long look-ups. "
    "Measure it on your questions: hf-mod eval MODEL --data QUESTIONS --sweep --by answers"
)
ONLY_BY_ANSWERS = f"{BY_ANSWERS}. To route all text, convert with --budget 0.75 or --prompt-budget 0.625."


@checked
def evaluate(
    model: Name | MoDForCausalLM,
    data: Data,
    *,
    column: str | None = None,
    packing: str | None = None,
    loss_on: str | None = None,
    budget: float | None = None,
    prompt_budget: PromptBudget | None = None,
    capacity: Capacity | None = None,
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
    """Score evenly spaced `windows` of `length` tokens (512 by default) under causal routing.

    With a prompt budget, only answers are scored: each chat's or row's last one, or the last quarter of a window of
    plain text. The model's own prompt budget applies unless a `budget` or a `capacity` is given alone. Without one,
    `packing` is "joined" and `loss_on` is "all" by default. Unless a `length` is given, a longer chat or row that is
    packed apart is scored whole, up to the model's context.

    The dense side is `reference`, or else the original: the model's own backbone with routing off, or its source if
    the backbone has been trained. It is never quantised. A model that was trained from scratch has no original, so
    without a `reference` its comparisons are None. A top-k model's figures include "causal_prediction".
    """
    precision = Precision(quantize, kv_dtype)
    config = routed_config(model, budget, capacity)
    if prompt_budget is None and budget is None and capacity is None:
        prompt_budget = None if config.prompt_budget == AUTO and config.budget != 1 else config.prompt_budget
    config.check_prompt_budget(prompt_budget)
    if prompt_budget == AUTO:
        raise MoDError(ONLY_BY_ANSWERS)
    found = find_dense(model.name_or_path or None if isinstance(model, MoDForCausalLM) else model, config, reference)
    reading = Reading(column, packing, loss_on, windows, length)
    chosen, packing, loss_on = reading.read(model, data, tokenizer, config, prompts=prompt_budget is not None)
    routed = routed_model(model, budget, device, dtype, hold_budget, capacity, engine)
    routed.set_prompt_budget(prompt_budget)
    dense = None if found is None else dense_model(found, routed, own_budget=reference is not None)
    if dense is None and (quantize or kv_dtype) and not config.from_scratch:
        dense = without_routing(routed)
    figures = measure(precision.apply(routed), chosen, dense)
    if prompt_budget not in (None, 1) and figures["realised_prompt_budget"] is None:
        note(f"No prompt is longer than the {config.prompt_tail} tokens that always run dense, so none was routed.")
    name = None if found is None else public_name(found)
    figures |= {"data": describe_data(data), "packing": packing, "loss_on": loss_on}
    return figures | {"reference": name, "quantize": quantize}


class Reading(NamedTuple):
    """The arguments that choose the windows to score."""

    column: str | None
    packing: str | None
    loss_on: str | None
    windows: int
    length: int | None

    def read(
        self, model: Name | MoDForCausalLM, data: Data, tokenizer: Any, config: MoDConfig, prompts: bool
    ) -> tuple[Samples, str, str]:
        """The windows, and `packing` and `loss_on` as resolved.

        With `prompts`, joined windows are cut into a prompt and an answer whatever they hold.
        """
        check_count("The number of windows", self.windows)
        loss_on = ("answers" if prompts else "all") if self.loss_on is None else self.loss_on
        check_choice("--loss-on", loss_on, LOSS_ON)
        if self.packing is not None:
            check_choice("--packing", self.packing, PACKINGS)
        if prompts and loss_on == "all":
            raise MoDError(
                "With a prompt budget, only answers can be scored. Leave out --loss-on all, or give --budget."
            )
        check_data(data, column=self.column)
        length = window_length(config, self.length)
        text = load_text(data, self.column, load_tokenizer(model, tokenizer), config)
        packing = self.packing or ("apart" if prompts and has_answers(text) else "joined")
        apart = packing == "apart"
        answers_only = loss_on == "answers" and (apart or not prompts)
        longest = config.max_position_embeddings if self.length is None else length
        packed = text.packed(length, apart=apart, answers_only=answers_only, longest=longest)
        places = even_places(len(packed), self.windows)
        if apart and has_answers(text) and (cut := sum(map(packed.is_cut, places))):
            note(f"{cut} windows start inside a document that has over {longest:,} tokens, and so lack its beginning.")
        as_samples = Samples.from_examples if prompts else Samples.as_marked
        return Samples.join([as_samples([packed[index]]) for index in places]), packing, loss_on
