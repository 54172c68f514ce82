"""Intervals over windows, and what they allow one to conclude."""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

import numpy as np
from scipy.stats import t

CONFIDENCE = 0.95
FEWEST_WINDOWS = 8  # with fewer, their spread says too little about the next one


def mean_interval(sums: Sequence[float], counts: Sequence[float]) -> tuple[float, float, float]:
    """The mean for each token, and its bounds. A window's tokens are not independent, so each window counts as one."""
    values, weights = np.array(sums, float), np.array(counts, float)
    mean, windows = float(values.sum() / weights.sum()), int((weights > 0).sum())
    if windows < 2:
        return mean, -math.inf, math.inf
    error = math.sqrt(((values - mean * weights) ** 2).sum() * windows / (windows - 1)) / weights.sum()
    reach = float(t.ppf((1 + CONFIDENCE) / 2, windows - 1) * error)
    return mean, mean - reach, mean + reach


def label(row: dict[str, Any]) -> str:
    return f"budget {row['budget']:g}" if row["prompt_budget"] is None else f"prompt budget {row['prompt_budget']:g}"


def choose(rows: list[dict[str, Any]], max_loss: float, windows: int) -> tuple[dict[str, Any] | None, str]:
    """The row with the fewest FLOPs whose whole interval is within the limit, and a sentence on it.

    Each kind of budget is tried from the top down, and ends at its first failure, so that no row wins by luck.
    """
    limit, loss = 1 + max_loss, f"{100 * max_loss:g}%"
    if windows < FEWEST_WINDOWS:
        return None, f"The text is too little to tell: {windows} windows, and it takes {FEWEST_WINDOWS}. Give more."
    within, undecided = [], []
    for _, group in groupby(rows, lambda row: row["prompt_budget"] is None):
        kind = [row for row in group if row["realised_budget"] < 1]
        passed = list(takewhile(lambda row: row["perplexity_ratio"]["high"] <= limit, kind))
        within += passed
        undecided += [row for row in kind[len(passed) :][:1] if row["perplexity_ratio"]["low"] <= limit]
    best = min(within, key=lambda row: row["realised_budget"], default=None)
    cheaper = [label(row) for row in undecided if best is None or row["realised_budget"] < best["realised_budget"]]
    doubt = (
        f"The text is too little to tell whether {' or '.join(cheaper)} is within {loss}. Give more, or more --windows."
    )
    if best is None:
        return None, doubt if cheaper else f"No setting that saves work on this text is within {loss} of dense."
    found = f"With {CONFIDENCE:.0%} confidence, the cheapest setting within {loss} of dense is {label(best)}."
    return best, f"{found} {doubt}" if cheaper else found
