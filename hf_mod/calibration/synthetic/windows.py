"""Windows of synthetic text: which kind each holds, and how documents fill it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from random import Random
from typing import Any

import torch
from torch.nn.functional import pad

from hf_mod.calibration.synthetic.author import KINDS, SHORTEST_DOCUMENT, Author, Recipe
from hf_mod.calibration.synthetic.passages import Opening, continuations
from hf_mod.calibration.synthetic.quotes import QUOTES, with_quotes
from hf_mod.calibration.synthetic.writer import Writer
from hf_mod.checkpoint.text import check_vocabulary
from hf_mod.data import Example
from hf_mod.data.samples import Samples
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM

PROSE_ALONE = 5  # the weight of prose where no text of the user's stands beside it
MOST_TOKENS = 10_000_000


def in_turn(weights: Mapping[str, float]) -> Iterator[str]:
    """The names without end: each once, and then so that every stretch has about their weights."""
    counts = dict.fromkeys(weights, 0)
    while True:
        name = min(counts, key=lambda name: (counts[name] > 0, (counts[name] and counts[name] + 0.5) / weights[name]))
        counts[name] += 1
        yield name


def synthetic_sets(
    model: MoDForCausalLM, tokenizer: Any, counts: Sequence[int], length: int, seed: int, alone: bool
) -> list[list[Samples]]:
    """For each count, that many windows. The sets share no sampled text, but are sampled together."""
    if (tokens := sum(counts) * length) > MOST_TOKENS:
        raise MoDError(
            f"This needs {tokens:,} tokens of synthetic text, and the limit is {MOST_TOKENS:,}. "
            "Ask for fewer tokens or windows, or give --data and lower --mix."
        )
    if tokenizer is None or not tokenizer("a", add_special_tokens=False)["input_ids"]:
        return _without_tokenizer(model, counts, length, seed)
    writer = Writer(tokenizer)
    authors = [Author(writer, _recipes(n, alone), length, Random(f"{seed} {i}")) for i, n in enumerate(counts)]
    wanted = [opening for author in authors for _, opening in author.wanted]
    check_vocabulary(max((max(opening.ids) for opening in wanted), default=0), model.config)
    vocabulary = min(len(tokenizer), model.config.vocab_size)
    added = [token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special]
    special = {token for token in (*tokenizer.all_special_ids, *added) if token < vocabulary}
    sampled = iter(continuations(model, wanted, seed, special, vocabulary))
    sets = []
    for author in authors:
        author.receive(sampled)
        sets.append([_window(author, recipe) for recipe in author.recipes])
    check_vocabulary(max((int(window.ids.max()) for windows in sets for window in windows), default=0), model.config)
    return sets


def _recipes(count: int, alone: bool) -> list[Recipe]:
    weights = {kind: len(recipes) for kind, recipes in KINDS.items()} | ({"prose": PROSE_ALONE} if alone else {})
    recipes = {kind: cycle(recipes) for kind, recipes in KINDS.items()}
    return [next(recipes[kind]) for kind in islice(in_turn(weights), count)]


def _window(author: Author, recipe: Recipe) -> Samples:
    """A document that is cut off before its answer counts as plain text."""
    documents, capacity = [], author.length
    while capacity >= min(SHORTEST_DOCUMENT, author.length):
        ids, prompt = recipe.write(author, capacity)
        tokens = torch.tensor(ids[:capacity] or [0])
        positions = torch.arange(len(tokens))
        documents.append(Example(tokens, positions, positions >= 0, positions >= max(1, prompt)))
        capacity -= len(tokens)
    window = Example(*(pad(torch.cat(field), (0, capacity)) for field in zip(*documents, strict=True)))
    return Samples.from_examples([window], recipe.kind)


def _without_tokenizer(model: MoDForCausalLM, counts: Sequence[int], length: int, seed: int) -> list[list[Samples]]:
    """The model writes everything, from random first tokens."""
    rng = Random(seed)
    openings = [Opening([rng.randrange(model.config.vocab_size)], length - 1) for _ in range(sum(counts))]
    texts = zip(openings, continuations(model, openings, seed), in_turn({"prose": 3, QUOTES: 1}), strict=False)
    windows = (
        Samples.plain(torch.tensor([with_quotes(first + rest, rng) if kind == QUOTES else first + rest]), kind)
        for (first, _, _), rest, kind in texts
    )
    return [list(islice(windows, count)) for count in counts]
