"""Which tokens run a unit, by the rules of `model/selection.py` and `model/holding.py`."""

from typing import Any

from numba import float32 as f32

from hf_mod.engines.cpu.kernels.native import account_at, doubles, flags, floats, integers, jit
from hf_mod.engines.cpu.kernels.records import ACCOUNT, HOLD, THRESHOLD, TOP_K
from hf_mod.model.budget_controller import Terms, spend

_ACCOUNT_BYTES = ACCOUNT.itemsize
jit(spend)


@jit
def _top_k(state: Any, capacity: float, ranking: Any, keeps: Any) -> None:
    """In each document the first token runs, and so do those that few enough others are ahead of."""
    first, start = flags(state.first, 0), 0
    while start < state.tokens:
        end = start + 1
        while end < state.tokens and not first[end]:
            end += 1
        keeps[start] = 1
        for token in range(start + 1, end):
            ahead = 1
            for other in range(start + 1, end):
                ahead += (ranking[other] > ranking[token]) | ((ranking[other] == ranking[token]) & (other < token))
            keeps[token] = ahead < int(capacity * (end - start) + 0.5)
        start = end


@jit
def decide(state: Any, unit: Any, index: int) -> None:
    """From the unit's scores, fill its margins and decisions."""
    count, first, offset = state.tokens, flags(state.first, 0), index * state.tokens
    margins, keeps = floats(state.margins, offset), flags(state.keeps, offset)
    prompt, scores = flags(state.prompt, 0), floats(state.random or state.margins, offset)
    for token in range(count):
        margins[token] = scores[token] - f32(unit.prompt_threshold if prompt[token] else unit.threshold)
    for token in range(count if state.thresholds else 0):
        margins[token] -= floats(state.thresholds, offset)[token]
    if state.selection == THRESHOLD or (state.selection == HOLD and not unit.routing):
        for token in range(count):
            keeps[token] = margins[token] > 0 or first[token] != 0
    elif state.selection == TOP_K:
        _top_k(state, unit.capacity, floats(state.random or state.scores, offset), keeps)
    elif state.selection == HOLD:
        account = account_at(state.accounts + index * _ACCOUNT_BYTES)
        spend(
            Terms(unit.capacity, account.price, account.per_key, account.slack, account.drops_kv != 0),
            doubles(account.opening, 0),
            integers(account.cached, 0),
            count,
            margins,
            first,
            prompt,
            integers(state.token_rows, 0),
            integers(account.in_sight, 0),
            integers(state.all_keys, 0),
            doubles(state.excess, 0),
            keeps,
            doubles(account.debts, 0),
        )


@jit
def sort_tokens(state: Any, unit: Any, index: int) -> tuple[int, int, int]:
    """Fill `state.chosen`, `state.skipped` and `state.prompt_skipped`, and return their lengths."""
    keeps, routed = flags(state.keeps, index * state.tokens), unit.routing or unit.prompt_routing
    chosen = skipped = prompt_skipped = 0
    for token in range(state.tokens):
        if unit.wanted and not flags(unit.wanted, 0)[token]:
            keeps[token] = 0
        elif not routed or keeps[token]:
            integers(state.chosen, 0)[chosen] = token
            chosen += 1
        elif flags(state.prompt, 0)[token]:
            integers(state.prompt_skipped, 0)[prompt_skipped] = token
            prompt_skipped += 1
        else:
            integers(state.skipped, 0)[skipped] = token
            skipped += 1
    return chosen, skipped, prompt_skipped
