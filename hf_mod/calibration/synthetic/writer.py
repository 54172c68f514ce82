"""Text and dialogues as the tokens of one model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple, TypeVar

from hf_mod.calibration.synthetic.openings import SPEAKERS
from hf_mod.data.chats import render_chat
from hf_mod.data.encode import prepended_bos
from hf_mod.data.pieces import Chat
from hf_mod.data.turns import shared_length

T = TypeVar("T")


class Document(NamedTuple):
    ids: list[int]
    prompt: int = 0  # how many of them come before the answer; 0 for plain text


class Writer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.bos = tokenizer, prepended_bos(tokenizer)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def enough(self, parts: Iterable[T], tokens: int, text: Callable[[T], str] = str) -> list[T]:
        """The first parts, up to the one with which they reach about that many tokens."""
        taken = []
        for part in islice(parts, max(1, tokens)):
            taken.append(part)
            tokens -= len(self._ids(text(part)))
            if tokens <= 0:
                break
        return taken

    def plain(self, text: str) -> Document:
        ids = self._ids(text)
        return Document(ids if self.bos is None or ids[:1] == [self.bos] else [self.bos, *ids])

    def filled(self, parts: Iterable[str], tokens: int) -> Document:
        """Parts that are joined take fewer tokens than apart, so it takes some to spare."""
        return Document(self.plain("".join(self.enough(parts, 2 * tokens))).ids[:tokens])

    def dialogue(self, turns: Sequence[tuple[str, str]], rng: Random, template: bool = True) -> Document:
        """Requests and their answers, in the chat template if there is one. The prompt ends at the first answer."""
        if template and self.tokenizer.chat_template:
            roles = "user", "assistant"
            messages = [{"role": r, "content": said} for turn in turns for r, said in zip(roles, turn, strict=True)]
            chat = render_chat(Chat(messages, "The synthetic text"), self.tokenizer)
            text, start = chat.text, chat.answers[0][0] if chat.answers else 0
        else:
            asks, replies = rng.choice(SPEAKERS)
            text = "\n\n".join(f"{asks} {request}\n{replies} {answer}" for request, answer in turns)
            start = len(f"{asks} {turns[0][0]}\n{replies}")
        ids = self.plain(text).ids
        return Document(ids, shared_length(self.plain(text[:start]).ids, ids))

    def request(self, request: str, rng: Random) -> list[int]:
        """The tokens after which the model answers."""
        ids, prompt = self.dialogue([(request, "Yes.")], rng)
        return ids[: prompt or None]
