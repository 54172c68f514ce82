"""The four texts that quality is measured on: prose, code, maths and quote."""

import hashlib
from pathlib import Path
from random import Random
from typing import Any

import torch
from results import Results

from hf_mod.calibration.synthetic.library import source_files
from hf_mod.data import load_tokens
from hf_mod.data.samples import Samples, prompt_length

NAMES = "prose", "code", "maths", "quote"
HELD_OUT_PROBLEMS = 500
CODE_BYTES = 12_000  # from the middle of each file, so that no large module dominates


class Texts:
    """To `choose` settings on, they are other ones than for the final figures.

    The prose is then the last fifth of its file. The rest of that is written to train.txt, to convert and train on.
    """

    def __init__(self, results: Results, prose: Path, maths: Path, choose: bool = False) -> None:
        prefix, problems = "choose-" * choose, maths.read_bytes().splitlines(keepends=True)
        split = len(problems) - min(HELD_OUT_PROBLEMS, len(problems) // 4)
        first = results.file("gsm8k.first.jsonl", b"".join(problems[:split]))
        if choose:
            lines = prose.read_bytes().splitlines(keepends=True)
            results.file("train.txt", b"".join(lines[: 4 * len(lines) // 5]))
            prose = results.file("choose-prose.txt", b"".join(lines[4 * len(lines) // 5 :]))
        modules = [file for file in source_files("[p-z]") if "pydoc_data" not in file.parts][choose::2]
        code = "".join(_middle(file.read_text("utf-8", "replace")) for file in modules)
        self.files = {
            "prose": prose,
            "code": results.file(f"{prefix}python-library.txt", code.encode()),
            "maths": first if choose else results.file("gsm8k.held-out.jsonl", b"".join(problems[split:])),
            "quote": prose,
        }

    def digest(self, name: str) -> str:
        return hashlib.sha256(self.files[name].read_bytes()).hexdigest()[:16]

    def samples(self, name: str, tokenizer: Any, length: int, count: int) -> Samples:
        """Evenly spaced windows. In "quote", each one's answer is a stretch of its own prompt."""
        ids = load_tokens(self.files[name], tokenizer).windows(length).evenly(count)
        if name == "quote":
            prompt, rng = prompt_length(ids.shape[1]), Random(0)
            size = ids.shape[1] - prompt
            starts = [rng.randint(1, prompt - size) for _ in ids]
            ids[:, prompt:] = torch.stack([row[start : start + size] for row, start in zip(ids, starts, strict=True)])
        return Samples.plain(ids, name)


def _middle(text: str) -> str:
    start = text.rfind("\n", 0, max(0, len(text) - CODE_BYTES) // 2) + 1
    return text[start : text.rfind("\n", 0, start + CODE_BYTES) + 1]
