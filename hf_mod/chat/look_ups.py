"""Passages as look-ups, to time question routing by. Its gate would send plain text to full depth."""

from typing import Any

import torch
from torch import Tensor

from hf_mod.chat.template import ChatTemplate

FACT = "\n\nThe key to the archive is kept by the harbour master in room 417.\n\n"
QUESTION = "\n\nQuestion: In which room is the key to the archive kept?"


def as_look_up(passage: Tensor, prompt_tokens: int, tokenizer: Any) -> Tensor:
    """The passage with a prompt in place of its first `prompt_tokens`: its text, a fact in that, and a question."""
    at = len(passage) - prompt_tokens // 2
    before, after = (tokenizer.decode(each.tolist(), skip_special_tokens=True) for each in (passage[:at], passage[at:]))
    text = before + FACT + after + QUESTION
    while len(ids := _encode(text, tokenizer)) < prompt_tokens:  # text can come back in fewer tokens
        text = f"{before}\n\n{text}"
    kept = prompt_tokens // 4  # what is too much goes from between the opening and the fact
    prompt = ids[:kept] + ids[kept - prompt_tokens :]
    return torch.cat([torch.tensor(prompt).to(passage), passage[prompt_tokens:]])


def _encode(text: str, tokenizer: Any) -> list[int]:
    if tokenizer.chat_template:
        return ChatTemplate(tokenizer).encode([{"role": "user", "content": text}])
    return tokenizer(f"{text}\nAnswer:", verbose=False)["input_ids"]
