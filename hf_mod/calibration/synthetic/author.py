"""The documents of each kind of text."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, cycle
from random import Random
from typing import NamedTuple

from hf_mod.calibration.synthetic import facts, library, openings
from hf_mod.calibration.synthetic.facts import Fact
from hf_mod.calibration.synthetic.names import Blanks
from hf_mod.calibration.synthetic.passages import Opening
from hf_mod.calibration.synthetic.problems import problem
from hf_mod.calibration.synthetic.quotes import QUOTES, with_quotes
from hf_mod.calibration.synthetic.writer import Document, Writer
from hf_mod.data.samples import prompt_length

SAMPLED_SHARE = 1 / 3  # of the tokens at most; beyond that, passages come up again
# For each topic that the model writes on, its openings and the tokens in a passage.
TOPICS = {
    "prose": (openings.PROSE, 256),
    "maths": (openings.MATHS, 176),
    "code": (openings.CODE, 176),
    "languages": (openings.LANGUAGES, 128),
}
ANSWER_TOKENS = 128
SHORTEST_DOCUMENT = 32  # less space than this at a window's end is padded
DOCUMENT_TOKENS = 200  # in a request that the model answers by itself


class Recipe(NamedTuple):
    kind: str
    write: Callable[["Author", int], Document]  # takes the tokens that are left in the window
    topic: str | None = None  # on which the model has to write first
    sampled: float = 1.0  # the share of the window that this takes


class Author:
    """Writes one set of windows. It first says what it needs from the model, and shares that with no other set."""

    def __init__(self, writer: Writer, recipes: Sequence[Recipe], length: int, rng: Random) -> None:
        self.writer, self.recipes, self.length, self.rng = writer, recipes, length, rng
        self.turns: Counter[str] = Counter()
        self.passages: dict[str, list[Document]] = defaultdict(list)
        windows: dict[str, float] = defaultdict(float)
        for recipe in recipes:
            if recipe.topic:
                windows[recipe.topic] += recipe.sampled
        scale = min(1.0, SAMPLED_SHARE * len(recipes) / max(1, sum(windows.values())))
        self.wanted = [
            (topic, opening)
            for topic, number in windows.items()
            for opening in self._openings(topic, max(min(1.0, number), scale * number) * length)
        ]

    def _openings(self, topic: str, tokens: float) -> Iterator[Opening]:
        for opening in self._requests() if topic == "chat" else self._starts(*TOPICS[topic]):
            yield opening
            tokens -= len(opening.ids) + opening.limit
            if tokens <= 0:
                return

    def _shuffled(self, texts: Sequence[str]) -> Iterator[str]:
        return (text.format_map(Blanks(self.rng)) for text in cycle(self.rng.sample(texts, len(texts))))

    def _starts(self, texts: Sequence[str], tokens: int) -> Iterator[Opening]:
        tokens = min(tokens, self.length)
        for text in self._shuffled(texts):
            ids = self.writer.plain(text).ids[: tokens // 2] or [0]
            yield Opening(ids, tokens - len(ids))

    def _requests(self) -> Iterator[Opening]:
        """In turn, one with a document or some code, and one without."""
        rng, tokens = self.rng, min(DOCUMENT_TOKENS, self.length // 2)
        for short in self._shuffled(openings.REQUESTS):
            parts, asked = (fact.text for fact in facts.statements(rng)), openings.ABOUT_DOCUMENTS
            long = self.writer.enough(parts, tokens), rng.choice(asked)
            if rng.random() < 0.3:
                long = self.writer.enough(self._library(), tokens), rng.choice(openings.ABOUT_CODE)
            for request in (self._framed("".join(long[0]), long[1]), short):
                ids = self.writer.request(request, rng)[-prompt_length(self.length) :] or [0]
                yield Opening(ids, min(ANSWER_TOKENS, self.length - len(ids)), may_end=True)

    def receive(self, continuations: Iterator[list[int]]) -> None:
        for topic, opening in self.wanted:
            self.passages[topic].append(Document(opening.ids + next(continuations), len(opening.ids)))

    def _passage(self, topic: str) -> Document:
        """None comes up again before all have."""
        self.turns[topic] += 1
        return self.passages[topic][(self.turns[topic] - 1) % len(self.passages[topic])]

    def _text(self, topic: str) -> str:
        return self.writer.tokenizer.decode(self._passage(topic).ids, skip_special_tokens=True)

    def _framed(self, document: str, request: str) -> str:
        return self.rng.choice(openings.FRAMES).format(document=document.strip("\n "), request=request)

    def _library(self) -> Iterator[str]:
        return chain.from_iterable(library.lines(self.rng) for _ in count())

    def planted(self) -> Iterator[Fact]:
        """The model's prose, with made-up facts between its sentences."""
        statements = facts.statements(self.rng)
        while True:
            yield next(statements)
            for sentence in re.findall(r".+?[.!?]\s+", self._text("prose"), re.DOTALL):
                yield Fact(sentence)
                if self.rng.random() < 0.5:
                    yield next(statements)

    def sampled(self, topic: str, capacity: int) -> Document:
        passages = (self._text(topic) + "\n\n" for _ in count())
        return self.writer.plain("".join(self.writer.enough(passages, capacity - SHORTEST_DOCUMENT // 2)))

    def chat(self, capacity: int) -> Document:
        return self._passage("chat")

    def code(self, capacity: int) -> Document:
        return self.writer.filled(self._library(), capacity)

    def worked_problems(self, capacity: int) -> Document:
        """As on a page of exercises."""
        layout = self.rng.choice(("Exercise {0}. {1}\nSolution. {2}\n\n", "{1}\n{2}\n\n", "Q{0}: {1}\n\nA: {2}\n\n"))
        return self.writer.filled((layout.format(number, *problem(self.rng)) for number in count(1)), capacity)

    def posed_problems(self, capacity: int) -> Document:
        """The problems are all in the prompt, so their solutions need its numbers."""
        posed = self.writer.enough((problem(self.rng) for _ in count()), min(capacity, 512), "".join)
        request, answer = (
            "\n\n".join(f"({number}) {text}" for number, text in enumerate(texts, 1))
            for texts in zip(*posed, strict=True)
        )
        return self.writer.dialogue([(request, answer)], self.rng)

    def questions(self, source: Iterator[Fact], capacity: int) -> Document:
        """A document, and questions about any part of it. The prompt ends with the first question."""
        rng = self.rng
        document = self.writer.enough(source, capacity * 5 // 8, lambda fact: fact.text.rstrip(" "))
        turns = [(fact.question, fact.answer) for fact in document if fact.question]
        rng.shuffle(turns)
        turns[0] = self._framed("".join(fact.text for fact in document), turns[0][0]), turns[0][1]
        return self.writer.dialogue(turns, rng, template=rng.random() < 0.8)

    def quotes(self, capacity: int) -> Document:
        made_up = self.rng.choice((facts.statements, facts.rows))(self.rng)
        parts = self._library() if self.rng.random() < 0.3 else (fact.text for fact in made_up)
        return Document(with_quotes(self.writer.filled(parts, capacity).ids, self.rng))


def _sampled(topic: str) -> Recipe:
    return Recipe(topic, lambda author, capacity: author.sampled(topic, capacity), topic)


def _questions(source: Callable[[Random], Iterator[Fact]]) -> Recipe:
    return Recipe("questions", lambda author, capacity: author.questions(source(author.rng), capacity))


_PLANTED = Recipe("questions", lambda author, capacity: author.questions(author.planted(), capacity), "prose", 0.5)

# Each kind's recipes take turns, and so do the kinds: a kind has one window for each recipe here.
KINDS = {
    "questions": [_PLANTED, _questions(facts.rows), _PLANTED, _questions(facts.statements)],
    "code": [*[Recipe("code", Author.code)] * 2, _sampled("code"), Recipe("code", Author.code)],
    "maths": [Recipe("maths", Author.worked_problems), Recipe("maths", Author.posed_problems), _sampled("maths")],
    QUOTES: [Recipe(QUOTES, Author.quotes)],
    "chat": [Recipe("chat", Author.chat, "chat")] * 2,
    "languages": [_sampled("languages")],
    "prose": [_sampled("prose")],
}
