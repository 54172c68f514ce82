"""Answers that copy from their own prompt."""

from random import Random

from hf_mod.data.samples import prompt_length

QUOTES = "quotes"


def with_quotes(ids: list[int], rng: Random) -> list[int]:
    """A plain text whose answer, or the second half of it, is replaced by up to three stretches of its prompt."""
    prompt = prompt_length(len(ids))
    quoted = ids[: rng.choice((prompt, (prompt + len(ids)) // 2))]
    for left in range(rng.randint(1, 3), 0, -1):
        size = min((len(ids) - len(quoted)) // left, prompt)
        start = rng.randint(min(1, prompt - size), prompt - size)  # past BOS
        quoted += ids[start : start + size]
    return quoted
