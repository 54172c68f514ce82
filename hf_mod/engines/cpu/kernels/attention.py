"""Storing keys and values, and attention for the chosen tokens' queries over the keys that each can see."""

from typing import Any

from numba import float32 as f32

from hf_mod.engines.cpu.kernels.functions import copy, exp, fill, larger, normalise, read_norm, rotate, tanh
from hf_mod.engines.cpu.kernels.gemm import dots, dots_in_bulk, sums
from hf_mod.engines.cpu.kernels.native import (
    attention_at,
    floats,
    inlined,
    int32s,
    integers,
    jit,
    job_at,
    pass_at,
    shifted,
    unit_at,
)
from hf_mod.engines.cpu.kernels.records import PAGED, TASK_KEYS, TASK_QUERIES

HIDDEN = -3e38  # the score of a key that a query cannot see
MANY_QUERIES = 16
VALUES_AHEAD = 16  # keys, whose values are fetched before their turn
PADDED_TO = 32  # keys, so that the softmax's loops have no remainder


@inlined
def _head(state: Any, unit: Any, buffer: int, row: int, head: int, slot: int) -> Any:
    """Where the cache's keys or values have this entry."""
    line = head if unit.entries else row * state.kv_heads + head
    return floats(buffer, (line * unit.stride + slot) * state.head_dim)


@inlined
def _cell(state: Any, token: int) -> tuple[int, int]:
    """A token's row, and its column in the whole text."""
    cell = integers(state.cells, 0)[token] if state.cells else token
    return cell // state.length, state.past + cell % state.length


@jit
def assign_entries(state: Any, unit: Any, tokens: int, count: int) -> None:
    """In a layer that drops K/V, leave an entry to these tokens alone: the one that each has, or the next free one."""
    at = 0
    for token in range(state.tokens):
        row, column = _cell(state, token)
        entries = int32s(unit.entries, row * (state.past + state.length))
        if at == count or integers(tokens, 0)[at] != token:
            entries[column] = -1
            continue
        at += 1
        if unit.next_free >= 0:
            entries[column] = unit.next_free
            unit.next_free += 1


@jit
def index_keys(state: Any, unit: Any) -> None:
    """List each row's stored keys, past padding and dropped tokens. Layers that keep all K/V share one list."""
    shared = not unit.entries or unit.next_free == PAGED
    if state.indexed and shared:
        return
    state.indexed, columns = 1 if shared else 0, state.past + state.length
    for row in range(state.rows):
        slots, before = int32s(state.slots, row * columns), int32s(state.before, row * (columns + 1))
        count = order = 0
        for column in range(columns):
            if state.column_order and integers(state.column_order, row * columns)[column] < 0:
                continue
            before[order] = count
            order += 1
            slot = int32s(unit.entries, row * columns)[column] if unit.entries else column
            if slot >= 0:
                slots[count] = slot
                count += 1
        before[order] = count


def store(address: int, task: int, scratch: int) -> None:
    """Keys from `job.x`, after any norm and RoPE, and values from `job.y`, go into the cache."""
    job = job_at(address)
    state, unit = pass_at(job.state), unit_at(job.unit)
    layer, size, learned = attention_at(unit.attention), state.head_dim, floats(scratch, 0)
    if layer.key_norm.weight.address:
        read_norm(state, layer.key_norm, size, learned)
    for at in range(task * job.row_block, min((task + 1) * job.row_block, job.rows)):
        token = integers(job.index, 0)[at]
        row, slot = _cell(state, token)
        if unit.entries:
            slot = int32s(unit.entries, row * (state.past + state.length))[slot]
        for head in range(state.kv_heads):
            offset = (at * state.kv_heads + head) * size
            key = floats(job.x, offset)
            if layer.key_norm.weight.address:
                normalise(state, key, size, learned, key)
            rotate(state, layer.rotary, token, key, _head(state, unit, unit.keys, row, head, slot))
            copy(floats(job.y, offset), size, _head(state, unit, unit.values, row, head, slot))


@jit
def cut_blocks(state: Any, tokens: int, count: int) -> int:
    """Cut these tokens into blocks of one row each, whose starts go into `state.blocks`. Returns their number."""
    most, starts, blocks, current = (
        max(TASK_QUERIES * state.kv_heads // state.heads, 1),
        integers(state.blocks, 0),
        0,
        -1,
    )
    for at in range(count):
        row = _cell(state, integers(tokens, 0)[at])[0]
        if row != current or at - starts[blocks - 1] == most:
            starts[blocks], current = at, row
            blocks += 1
    starts[blocks] = count
    return blocks


@inlined
def _visible(state: Any, window: int, before: Any, token: int) -> tuple[int, int]:
    """The part of its row's list of keys that a token sees."""
    order = integers(state.order, 0)[token]
    oldest = integers(state.start, 0)[token] if state.start else 0
    return before[max(oldest, order - window + 1) if window else oldest], before[order + 1]


@jit
def _soften(scores: Any, count: int, low: int, high: int, softcap: Any, running: Any, mixed: Any, size: int) -> None:
    """Turn one query's next scores into weights, of which `low` to `high` count. `running` holds its largest score and
    its sum of weights so far, and `mixed` its weighted values, which shrink when a larger score comes."""
    padded = (count + PADDED_TO - 1) // PADDED_TO * PADDED_TO
    if high <= low:
        fill(scores, count, 0.0)
        return
    for i in range(padded if softcap else 0):
        scores[i] = softcap * tanh(scores[i] / softcap)
    fill(scores, low, HIDDEN)
    fill(shifted(scores, high), padded - high, HIDDEN)
    top, total = running[0], f32(0)
    for i in range(padded):
        top = larger(top, scores[i])
    for i in range(padded):
        scores[i] = weight = exp(scores[i] - top)
        total += weight
    if top > running[0]:
        shrink = exp(running[0] - top)
        running[0], running[1] = top, running[1] * shrink
        for i in range(size):
            mixed[i] *= shrink
    running[1] += total


def attend(address: int, task: int, scratch: int) -> None:
    """One K/V head for one block of tokens. Their queries in `job.x` are replaced by what they mix."""
    job = job_at(address)
    state, unit = pass_at(job.state), unit_at(job.unit)
    layer, size, group = attention_at(unit.attention), state.head_dim, state.heads // state.kv_heads
    head, block = task // job.rows, integers(state.blocks, task % job.rows)
    tokens, count = integers(job.index, block[0]), block[1] - block[0]
    row, columns, queries = _cell(state, tokens[0])[0], state.past + state.length, count * group
    slots, before = int32s(state.slots, row * columns), int32s(state.before, row * (columns + 1))

    scores = floats(scratch, 0)
    copied = shifted(scores, queries * TASK_KEYS)
    transposed = shifted(copied, 2 * TASK_KEYS * size)
    q = shifted(transposed, TASK_KEYS * size)
    mixed = shifted(q, queries * size)
    running = shifted(mixed, queries * size)
    if layer.query_norm.weight.address:
        read_norm(state, layer.query_norm, size, copied)
    for at in range(queries):
        query = floats(job.x, ((block[0] + at // group) * state.heads + head * group + at % group) * size)
        if layer.query_norm.weight.address:
            normalise(state, query, size, copied, query)
        rotate(state, layer.rotary, tokens[at // group], query, shifted(q, at * size))
        running[2 * at], running[2 * at + 1] = HIDDEN, 0
    for i in range(queries * size):
        q[i] *= f32(layer.scaling)
    for at in range(count if unit.queries else 0):
        copy(
            shifted(q, at * group * size),
            group * size,
            floats(unit.queries, (tokens[at] * state.heads + head * group) * size),
        )
    fill(mixed, queries * size, 0.0)

    end = _visible(state, layer.window, before, tokens[count - 1])[1]
    start = _visible(state, layer.window, before, tokens[0])[0]
    while start < end:
        seen, adjacent = min(TASK_KEYS, end - start), 1
        while adjacent < seen and slots[start + adjacent] == slots[start] + adjacent:
            adjacent += 1
        if adjacent >= PADDED_TO:  # stopping at a page's end costs less than copying across it
            seen = adjacent
        keys = _head(state, unit, unit.keys, row, head, slots[start])
        values = _head(state, unit, unit.values, row, head, slots[start])
        if adjacent < seen:
            keys, values = copied, shifted(copied, TASK_KEYS * size)
            for at in range(seen):
                copy(_head(state, unit, unit.keys, row, head, slots[start + at]), size, shifted(keys, at * size))
                copy(_head(state, unit, unit.values, row, head, slots[start + at]), size, shifted(values, at * size))
        fill(scores, queries * TASK_KEYS, 0.0)
        if queries <= MANY_QUERIES:
            dots(q, size, queries, keys, size, seen, size, scores, TASK_KEYS)
        else:
            dots_in_bulk(q, size, queries, keys, size, seen, size, scores, TASK_KEYS, transposed)
        for at in range(count):
            low, high = _visible(state, layer.window, before, tokens[at])
            low, high = max(low - start, 0), min(high - start, seen)
            for each in range(at * group, (at + 1) * group):
                own, so_far = shifted(scores, each * TASK_KEYS), shifted(mixed, each * size)
                _soften(own, seen, low, high, f32(layer.softcap), shifted(running, 2 * each), so_far, size)
        sums(scores, TASK_KEYS, queries, values, size, size, seen, mixed, size, VALUES_AHEAD)
        start += seen

    for at in range(queries):
        out = floats(job.x, ((block[0] + at // group) * state.heads + head * group + at % group) * size)
        share, own = f32(1) / running[2 * at + 1], shifted(mixed, at * size)
        for i in range(size):
            out[i] = own[i] * share
