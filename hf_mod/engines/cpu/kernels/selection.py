"""Which tokens run a unit, by the rules of `model/selection.py` and `model/holding.py`."""

from typing import Any

from numba import float32 as f32

from hf_mod.engines.cpu.kernels.native import account_at, doubles, flags, floats, integers, jit
from hf_mod.engines.cpu.kernels.records import ACCOUNT, HOLD, THRESHOLD, TOP_K
from hf_mod.model.holding import Terms, spend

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
def select(state: Any, unit: Any, index: int) -> int:
    """From the unit's scores, fill its margins and decisions, `state.chosen` and `state.skipped`. Returns how many
    tokens are chosen."""
    count, first, offset = state.tokens, flags(state.first, 0), index * state.tokens
    margins, keeps = floats(state.margins, offset), flags(state.keeps, offset)
    for token in range(count):
        margins[token] = (floats(state.random, offset) if state.random else margins)[token] - f32(unit.threshold)
    if state.selection == THRESHOLD:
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
            integers(state.token_rows, 0),
            integers(account.in_sight, 0),
            integers(state.all_keys, 0),
            doubles(state.excess, 0),
            keeps,
            doubles(account.debts, 0),
        )
    chosen = 0
    for token in range(count):
        if keeps[token]:
            integers(state.chosen, 0)[chosen] = token
            chosen += 1
        else:
            integers(state.skipped, 0)[token - chosen] = token
    return chosen
