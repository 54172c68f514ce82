"""Intervals over windows and over questions, and what they allow one to conclude."""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np
from scipy.stats import norm, t

from hf_mod.model.configuration_mod import AUTO
from hf_mod.terminal.budgets import spelt

CONFIDENCE = 0.95
FEWEST_WINDOWS = 8  # with fewer, their spread says too little about the next one
FEWEST_RIGHT = 8  # of the dense model's answers, against which a loss is measured

Row = dict[str, Any]


def mean_interval(sums: Sequence[float], counts: Sequence[float]) -> tuple[float, float, float]:
    """The mean for each token, and its bounds. A window's tokens are not independent, so each window counts as one."""
    values, weights = np.array(sums, float), np.array(counts, float)
    mean, windows = float(values.sum() / weights.sum()), int((weights > 0).sum())
    if windows < 2:
        return mean, -math.inf, math.inf
    error = math.sqrt(((values - mean * weights) ** 2).sum() * windows / (windows - 1)) / weights.sum()
    reach = float(t.ppf((1 + CONFIDENCE) / 2, windows - 1) * error)
    return mean, mean - reach, mean + reach


def paired_loss(lost: int, gained: int, dense_right: int, questions: int) -> dict[str, float] | None:
    """The net loss of right answers as a share of dense's, and its bounds. None if dense has none.

    The interval is Bonett and Price's for paired proportions, which has a width even where no answer has changed.
    """
    if not dense_right:
        return None
    worse, better = (lost + 1) / (questions + 2), (gained + 1) / (questions + 2)
    error = math.sqrt((worse + better - (worse - better) ** 2) / (questions + 2))
    reach, scale = float(norm.ppf((1 + CONFIDENCE) / 2)) * error, questions / dense_right
    low, high = (scale * (worse - better + side) for side in (-reach, reach))
    return {"value": (lost - gained) / dense_right, "low": low, "high": min(high, 1.0)}


def label(row: Row) -> str:
    return (
        f"budget {row['budget']:g}" if row["prompt_budget"] is None else f"prompt budget {spelt(row['prompt_budget'])}"
    )


def choose(rows: list[Row], max_loss: float, windows: int) -> tuple[Row | None, str]:
    """The row with the fewest FLOPs whose whole interval is within the limit, and a sentence on it."""
    loss = f"{100 * max_loss:g}%"
    if windows < FEWEST_WINDOWS:
        return None, f"The text is too little to tell: {windows} windows, and it takes {FEWEST_WINDOWS}. Give more."
    doubt = f"The text is too little to tell whether {{}} is within {loss}. Give more, or more --windows."
    return _cheapest(rows, "perplexity_ratio", 1 + max_loss, f"within {loss} of dense", doubt)


def choose_by_answers(rows: list[Row], max_loss: float, dense_right: int) -> tuple[Row | None, str]:
    """As `choose`, by the loss of right answers."""
    loss = f"{100 * max_loss:g}%"
    if dense_right < FEWEST_RIGHT:
        return (
            None,
            f"The dense model gets {dense_right} right, and it takes {FEWEST_RIGHT} to tell. Give more questions.",
        )
    doubt = f"The questions are too few to tell whether {{}} is within {loss}. Give more, or raise --limit."
    return _cheapest(rows, "loss", max_loss, f"within {loss} of dense's right answers", doubt)


def _cheapest(rows: list[Row], figure: str, limit: float, within_words: str, doubt: str) -> tuple[Row | None, str]:
    """Each kind of budget is tried from the top down, and ends at its first failure, so that no row wins by luck."""
    within, undecided = [], []
    for _, group in groupby(rows, lambda row: (row["prompt_budget"] is None, row["prompt_budget"] == AUTO)):
        kind = [row for row in group if row["realised_budget"] < 1]
        passed = list(takewhile(lambda row: row[figure]["high"] <= limit, kind))
        within += passed
        undecided += [row for row in kind[len(passed) :][:1] if row[figure]["low"] <= limit]
    best = min(within, key=lambda row: row["realised_budget"], default=None)
    cheaper = [label(row) for row in undecided if best is None or row["realised_budget"] < best["realised_budget"]]
    doubt = doubt.format(" or ".join(cheaper))
    if best is None:
        return None, doubt if cheaper else f"No setting that saves work on this text is {within_words}."
    found = f"With {CONFIDENCE:.0%} confidence, the cheapest setting {within_words} is {label(best)}."
    return best, f"{found} {doubt}" if cheaper else found
