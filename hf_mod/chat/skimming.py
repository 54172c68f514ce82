"""What question routing made of a prompt, for the commands that report it."""

from collections import Counter
from collections.abc import Iterable

from hf_mod.model.configuration_mod import AUTO
from hf_mod.model.question_pass import why_not_covered
from hf_mod.model.reading import may_be_skimmed
from hf_mod.runtime.sequence import Sequence

SKIMMED, FELL_BACK, TOO_SHORT = "skimmed", "fell back at the gate", "too short to skim"


def outcome(answer: Sequence) -> str | None:
    """None unless the model's prompt budget is "auto"."""
    routing, decoder = answer.routing, answer.routing.decoder
    if decoder.config.prompt_budget != AUTO:
        return None
    if answer.reading is not None and answer.reading.gated:
        return FELL_BACK if answer.reading.refusal else SKIMMED
    if routing.budget != 1:
        return "not skimmed below budget 1.0"
    if reason := why_not_covered(decoder):
        return f"not skimmed, because {reason}"
    prompt = answer.token_ids[: answer.prompt_length]
    if len(prompt) >= decoder.config.shortest_skim and not may_be_skimmed(decoder.config, prompt):
        return "not skimmed, because its system prompt or first turn is long"
    return TOO_SHORT if routing.skims else "not skimmed, because it has come several times"


def tally(outcomes: Iterable[str | None]) -> dict[str, int] | None:
    """How many prompts had each outcome."""
    counts = Counter(filter(None, outcomes))
    return {SKIMMED: 0, **counts} if counts else None


def in_words(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"Prompts at prompt budget auto: {parts}."
