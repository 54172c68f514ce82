"""Samples to calibrate on: spread over the user's text, or written by the dense model when there is none."""

import math
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from hf_mod.checkpoint.text import window_length
from hf_mod.convert.varied.passages import draw
from hf_mod.data import Windows
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.progress import note, progress

TEMPERATURE = 0.9
ROWS_AT_ONCE = 32
TOKENS_PER_DIMENSION = 28
MOST_TOKENS = 65_536  # by default
CHECK_WINDOWS = 4

# Thresholds drift with the kind of text, so the model is started on many kinds.
OPENINGS = (
    "The city was founded in",
    "Question: A farmer has 36 eggs and",
    '"I never meant to come back," she said',
    "def read_settings(path):\n",
    "The government said on Tuesday that",
    "In this study we measured",
    "He was born in 1921 and",
    "To install the program, first",
    "Photosynthesis is",
    "Once upon a time,",
    "The album was released in",
    "Preheat the oven to",
    "During the war, the army",
    "Dear colleagues,\n\n",
    "The team won the final after",
    "Theorem. Let n be",
    "The species is found in",
    "I have been thinking lately about",
    "The court held that",
    "Patients with this condition",
    "The film follows",
    "import os\nimport sys\n",
    "Prices rose by",
    "The church, built in",
)
REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Tell me a short story about a lighthouse keeper.",
    "What caused the fall of the Roman Empire?",
    "Draft an email that asks for a deadline to be moved.",
    "Give me tips for a first trip to Japan.",
    "What is the difference between weather and climate?",
)


def _prompts(tokenizer: Any, vocab_size: int, count: int, generator: torch.Generator) -> list[list[int]]:
    if tokenizer is None:
        return torch.randint(vocab_size, (count, 1), generator=generator).tolist()
    prompts = [tokenizer(opening)["input_ids"] for opening in OPENINGS]
    if tokenizer.chat_template:
        turns = [[{"role": "user", "content": request}] for request in REQUESTS]
        chats = [tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"] for turn in turns]
        prompts = [prompt for pair in zip(cycle(chats), prompts) for prompt in pair]
    return [prompt or [0] for prompt in islice(cycle(prompts), count)]


@torch.no_grad()
def sample_windows(model: MoDForCausalLM, tokenizer: Any, count: int, length: int, seed: int) -> Tensor:
    """[count, length]. All rows step together, each on its prompt while that lasts, so none needs padding."""
    generator = torch.Generator().manual_seed(seed)
    windows = torch.full((count, length), -1)
    for window, prompt in zip(windows, _prompts(tokenizer, model.config.vocab_size, count, generator), strict=True):
        opening = prompt[: max(1, length // 2)]
        window[: len(opening)] = torch.tensor(opening)
    groups = windows.tensor_split(-(-count // ROWS_AT_ONCE))
    with progress("Sampling calibration text", len(groups) * (length - 1)) as advance:
        for group in groups:
            cache = None
            for at in range(1, length):
                output = model(group[:, at - 1 : at].to(model.device), cache=cache, use_cache=True, budget=1.0)
                cache = output.cache
                drawn = draw((output.logits[:, -1].float() / TEMPERATURE).softmax(-1), generator)[:, 0].cpu()
                group[:, at] = torch.where(group[:, at] < 0, drawn, group[:, at])
                advance()
    return windows


def spaced(items: Any, count: int) -> list[int]:
    """Up to `count` of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def default_tokens(config: MoDConfig) -> int:
    return min(max(TOKENS_PER_DIMENSION * config.hidden_size, 4096), MOST_TOKENS)


def calibration_windows(
    model: MoDForCausalLM, text: Windows | None, tokenizer: Any, tokens: int | None, seed: int
) -> tuple[Tensor, Tensor | None]:
    """Windows to calibrate on, spread over the text, and a few others to check on if there are any to spare."""
    wanted, length = tokens or default_tokens(model.config), window_length(model.config)
    if text is None:
        length = min(length, wanted)
        count = math.ceil(wanted / length)
        windows = sample_windows(model, tokenizer, count + min(count, CHECK_WINDOWS), length, seed)
        return windows[:count], windows[count:]
    count = math.ceil(wanted / len(text[0]))
    if len(text) < count:
        note(f"The text has {len(text) * len(text[0]):,} tokens. Calibration does better with {wanted:,}.")
    used = spaced(range(len(text)), count)
    spare = spaced(sorted(set(range(len(text))) - set(used)), CHECK_WINDOWS)
    return torch.stack([text[i] for i in used]), torch.stack([text[i] for i in spare]) if spare else None
