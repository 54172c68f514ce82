"""A model's answer, apart from the reasoning before it."""

from collections.abc import Sequence
from typing import Any

import regex

from hf_mod.runtime.detokenizer import Detokenizer, vocabulary_of

_OPENS = regex.compile(r"<(?:think|thinking|reasoning)>|\[THINK\]")
_CLOSES = regex.compile(r"</(?:think|thinking|reasoning)>|\[/THINK\]")
_NEXT_QUESTION = regex.compile(r"\n(?:Question|Q):")  # a base model goes on with questions of its own
_MARKED = (
    regex.compile(r"\\boxed\s*(\{)((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"),
    regex.compile(r"(<answer>)(.*?)(?:</answer>|\Z)", regex.DOTALL),
    regex.compile(r"(?<!#)(####)[ \t]*+([^\n#]++)\s*\Z"),  # GSM8K
)
_ANNOUNCED = regex.compile(
    r"(?i)\banswer\**\s?:|答案[是为:\uff1a]"
    r"|\b(?:the|my|final|correct)\sanswer\sis\b(?!\s(?:not|based|found|supported|derived|given|stated|correct)\b)"
)


def decode_answer(tokenizer: Any, prompt: Sequence[int], new: Sequence[int], continues: bool = False) -> str:
    """The new text. Its reasoning keeps its tags, also if they are special tokens or the chat template opened it."""
    special = vocabulary_of(tokenizer).special
    tags = [token for token, text in special.items() if _OPENS.fullmatch(text) or _CLOSES.fullmatch(text)]
    detokenizer = Detokenizer(tokenizer, after=prompt if continues else (), shown=tags)
    opened = regex.search(rf"(?:{_OPENS.pattern})\s*\Z", tokenizer.decode(prompt[-16:]))
    return (opened[0] if opened else "") + "".join(map(detokenizer.add, new)) + detokenizer.add(None, last=True)


def is_unfinished(text: str) -> bool:
    """Whether the text ends inside its reasoning."""
    return bool(_OPENS.search(_CLOSES.split(text)[-1]))


def final_answer(text: str) -> tuple[str, bool]:
    """The part to judge, and whether the text itself marks that part as its answer."""
    text = _OPENS.split(_CLOSES.split(text)[-1])[0]
    text = _NEXT_QUESTION.split(text.strip())[0]
    for pattern in _MARKED:
        if found := pattern.findall(text):
            return found[-1][1], True
    *before, last = _ANNOUNCED.split(text)
    return (last, True) if before and regex.search(r"\w", last) else (text, False)
