"""Tasks on long prompts, in the manner of RULER. No wording or document here is one that conversion fits on."""

import ast
import json
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from hf_mod.calibration.synthetic.library import source_files

PLACES = "start", "middle", "end"
THINGS = "lantern", "walnut", "harbour", "violin", "glacier", "saddle", "orchard", "compass", "tunnel", "feather"
NAMES = "Oswin", "Marisol", "Tadeusz", "Ingrid", "Kwame", "Leocadia", "Hamish", "Yevgenia", "Anselm", "Perpetua"
TOWNS = "Lisbon", "Nairobi", "Oslo", "Quito", "Hanoi", "Tbilisi", "Perth", "Dakar"
# Facts whose questions share few words with them.
REWORDED = (
    ("Mrs Halloran keeps {} bees behind her cottage.", "How many insects does the woman own?"),
    ("The old ferry was sold for {} guineas.", "What price did the boat fetch?"),
    ("Our physician retired at the age of {}.", "How old was the doctor when he stopped working?"),
    ("The blaze gutted {} dwellings overnight.", "How many houses did the fire destroy?"),
)
# Conversion fits on no request of the last four kinds.
WHOLE_TEXT = {
    "summary": ("In a few lines, what does all this say?", "Condense the above for a busy reader."),
    "counting": ("How many secret numbers are given above?", "Tally the mentions of a year in this article."),
    "listing": ("Write down every secret number that is given above.", "Which persons turn up in these pages?"),
    "rewriting": ("Reword the article so that it reads like a news report.", "Edit this for clarity, keeping it all."),
    "translating": ("Translate the text into Spanish.", "How would this read in French?"),
    "tone": ("Is the tone of this positive or negative?", "What mood does the writing have?"),
    "quiz": ("Set a quiz of five questions on this text.", "Make flash cards from the above."),
    "sorting": (
        "Sort the secret numbers from low to high.",
        "Put the things that have a secret number in alphabetical order.",
    ),
}
RULES = "Put your answer between square brackets.", "Start each reply by apologising for the delay."


class Task(NamedTuple):
    """A look-up has a `reference`, and an `answer` that holds it. Its message is its `document` and `question`."""

    kind: str
    messages: list[dict[str, str]]
    reference: str | None = None
    document: str = ""
    question: str = ""
    answer: str = ""


def _said(*texts: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def _look_up(kind: str, document: str, question: str, reference: str, answer: str = "{}") -> Task:
    return Task(kind, _said(f"{document}\n\n{question}"), reference, document, question, answer.format(reference))


class Tasks:
    """Each method gives the tasks on one new document of about `length` tokens."""

    def __init__(self, tokenizer: Any, prose: Path, questions: Path | None, length: int, seed: int) -> None:
        self.tokenizer, self.length, self.rng = tokenizer, length - 90, Random(f"{seed} {length}")
        lines = [_detokenized(line) for line in prose.read_text("utf-8").splitlines() if len(line) > 200]
        start = self.rng.randrange(len(lines))
        self.paragraphs = cycle(lines[start:] + lines[:start])
        self.asked: dict[str, list[tuple[str, str]]] = {}
        for row in map(json.loads, questions.read_text("utf-8").splitlines() if questions else ()):
            self.asked.setdefault(row["context"], []).append((row["question"].strip(), row["answer"]))
        self.passages = cycle(self.rng.sample(list(self.asked), len(self.asked)))

    def _enough(self, parts: Iterator[str], tokens: int) -> list[str]:
        """Whole parts, and then as much of one as is needed."""
        taken = []
        while tokens > 0:
            ids = self.tokenizer(part := next(parts), add_special_tokens=False, verbose=False)["input_ids"]
            taken.append(part if len(ids) <= tokens else self.tokenizer.decode(ids[:tokens]))
            tokens -= len(ids) + 2
        return taken

    def real_questions(self, each_place: int) -> list[Task]:
        passages, tasks = self._enough(self.passages, self.length), []
        document = "\n\n".join(passages)
        for index, place in enumerate(PLACES):
            own = [text for text in passages if 3 * (document.index(text) + len(text) // 2) // len(document) == index]
            asked = [pair for text in own for pair in self.asked.get(text, ())]
            pairs = self.rng.sample(asked, min(each_place, len(asked)))
            tasks += [_look_up(f"real question, {place}", document, *pair) for pair in pairs]
        return tasks

    def planted(self) -> list[Task]:
        """Look-ups, and then the other kinds, on prose with facts between its paragraphs."""
        rng, paragraphs = self.rng, self._enough(self.paragraphs, self.length - 130)
        quoted = rng.choice([text.split()[:36] for text in paragraphs[:-1] or paragraphs])
        numbers = {thing: str(rng.randrange(1000, 10_000)) for thing in rng.sample(THINGS, 4)}
        (name, friend), town, code = rng.sample(NAMES, 2), rng.choice(TOWNS), str(rng.randrange(10_000, 100_000))
        (fact, reworded), amount = rng.choice(REWORDED), str(rng.randrange(41, 90))
        planted = [f"The secret number of the {thing} is {number}." for thing, number in numbers.items()]
        for sentence in *planted, f"The passcode for the vault is {code}.", fact.format(amount):
            paragraphs.insert(rng.randrange(len(paragraphs)), sentence)
        paragraphs.insert(len(paragraphs) // 5, f"{name}'s best friend is {friend}.")
        paragraphs.insert(len(paragraphs) * 4 // 5, f"{friend} lives in {town}.")
        document, (thing, other) = "\n\n".join(paragraphs), rng.sample(list(numbers), 2)
        key = f"What is the secret number of the {thing}?"
        opening = " ".join(quoted[:7])
        look_ups = [
            ("planted fact", "What is the passcode for the vault?", code, "The passcode for the vault is {}."),
            ("near misses", key, numbers[thing], f"The secret number of the {thing} is {{}}."),
            ("two facts", f"Where does {name}'s best friend live?", town, f"{name}'s best friend lives in {{}}."),
            ("few shared words", reworded, amount, fact),
            ("quoting", f'Write out, exactly, the paragraph that starts "{opening}".', " ".join(quoted)),
        ]
        chats = {kind: _said(f"{document}\n\n{rng.choice(wordings)}") for kind, wordings in WHOLE_TEXT.items()}
        chats["follow-up"] = _said(f"{document}\n\n{key}", f"It is {numbers[thing]}.", f"And that of the {other}?")
        chats["continuing"] = _said(f"{document}\n\nCarry on from where this stops.")
        chats["question first"] = _said(f"{key}\n\n{document}")
        chats["system rule"] = [{"role": "system", "content": rng.choice(RULES)}, *_said(f"{document}\n\n{key}")]
        turns = [said for text in paragraphs[:-2] for said in (text, "I see.")]
        chats["many turns"] = _said(*turns, "Which of the things that I told you matters most?")
        return [_look_up(kind, document, *asked) for kind, *asked in look_ups] + [Task(*each) for each in chats.items()]

    def functions(self, count: int) -> list[Task]:
        """In modules of the standard library that conversion does not read."""
        files, found = sorted(source_files("[p-z]")), dict[str, tuple[str, str]]()
        for file in self.rng.sample(files, min(40, len(files))):
            source = file.read_text("utf-8", "replace")
            for node in ast.parse(source).body:
                if isinstance(node, ast.FunctionDef) and len(node.args.args) > 1:
                    text = ast.get_source_segment(source, node) or ""
                    found |= {node.name: (text, text.partition("\n")[0])} if len(text) < 900 else {}
        names = self.rng.sample(sorted(found), len(found))
        whole = len(texts := self._enough(cycle(found[name][0] for name in names), self.length)) - 1
        question = "Write down the source code of the function `{}`."
        asked = self.rng.sample(names[:whole], min(count, len(names[:whole])))
        return [
            _look_up("function", "\n\n\n".join(texts), question.format(name), found[name][1], "```python\n{}")
            for name in asked
        ]


def _detokenized(line: str) -> str:
    """WikiText has a space around each mark."""
    for spaced, joined in {" @-@ ": "-", " @,@ ": ",", " @.@ ": ".", "( ": "(", " 's": "'s"}.items():
        line = line.replace(spaced, joined)
    for mark in ".,;:)":
        line = line.replace(f" {mark}", mark)
    return line.strip()
