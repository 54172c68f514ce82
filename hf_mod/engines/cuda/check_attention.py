"""The self-check of attention alone, against its formula.

A model's own activations can hide a key too many or too few. Random ones do not, and their rounding error is the same
for every model, so the tolerance can be tight. A long context also costs nothing to fill.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from transformers import Cache

from hf_mod.engines.cuda import check_passes
from hf_mod.engines.cuda.attention import PagedAttention
from hf_mod.engines.cuda.kv_table import KVTable
from hf_mod.engines.cuda.layer import Selection
from hf_mod.engines.cuda.pass_kind import PassKind
from hf_mod.engines.cuda.routing import BYPASS, RUNS
from hf_mod.engines.cuda.sorting import Sorted
from hf_mod.engines.cuda.step import overlaps
from hf_mod.engines.plan import Attention, Plan
from hf_mod.model.batch import Batch
from hf_mod.model.slot_table import TableLayer

CONTEXT = 8500  # cached tokens in the longest row
WINDOW, DOCUMENT = 7, 11  # tokens. They are arguments of the kernel, so any size runs the same code.


def attention_errors(plan: Plan, kind: PassKind) -> Iterator[float]:
    """The worst token's relative error, for each window and selection, in a shuffled pool with rows of many lengths."""
    shape, draw = plan.shape, torch.Generator().manual_seed(0)
    counts = [1] * min(kind.bucket, 3) if kind.bucket else [1, check_passes.LENGTH, 4]
    cached = [CONTEXT, check_passes.LENGTH // 3, 0][: len(counts)]
    slots = check_passes.slot_table([cached, counts], draw)
    batch = Batch(len(counts), max(counts), CONTEXT, slots >= 0, None, plan.device)
    layer, noise = check_passes.pool_layer(plan, slots), torch.Generator(plan.device).manual_seed(0)
    layer.point_at(slots.to(plan.device), CONTEXT)
    for buffer in layer.keys, layer.values:
        buffer[:, :, 1:].normal_(generator=noise)
    table = KVTable(plan, tokens := kind.bucket or sum(counts))
    attention = PagedAttention(table, None if kind.bucket else batch, overlaps(plan, kind.bucket))
    q = layer.keys.new_empty(tokens, shape.heads * shape.head_dim).normal_(generator=noise)
    actions = torch.where(torch.arange(tokens, device=plan.device) % 5 == 1, BYPASS.value, RUNS.value).to(torch.int8)
    if kind.bucket:
        selections = [Selection(actions if kind.routed else None)]
    else:
        selections = [Selection(), Selection(actions, order=Sorted(actions))]
    parts = {(part.scaling, part.softcap, part.window): part for part in plan.attention}.values()

    for part, packed in product(parts, (False, True)):
        part = part._replace(window=WINDOW) if packed else part
        batch.start = batch.order // DOCUMENT * DOCUMENT if packed else None
        table.reserve(batch, Cache(layers=[layer]), [0])
        queries = q / (part.scaling * shape.head_dim**0.5)  # the scores get a standard deviation of 1
        expected = _formula(queries[: sum(counts)].unflatten(1, (shape.heads, -1)), layer, batch, part)
        for selection in selections:
            runs = torch.ones_like(batch.first) if selection.actions is None else actions[: sum(counts)] == RUNS.value
            own = queries if selection.order is None else queries[runs]
            out = attention.attend(0, part, own, torch.zeros_like(own), selection)
            ours, theirs = out if selection.order else out[: len(runs)][runs], expected[runs]
            yield float(((ours.float() - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def _formula(q: Tensor, layer: TableLayer, batch: Batch, part: Attention) -> Tensor:
    """[tokens, heads * head_dim] in float32, from queries [tokens, heads, head_dim]."""
    rows, oldest, mixed = batch.tokens.cells // batch.length, batch.oldest_visible(part.window), []
    for row, slots in enumerate(layer.table):
        keys, values = (each[0][:, slots[slots >= 0]].float() for each in (layer.keys, layer.values))
        own, order = rows == row, torch.arange(keys.shape[1], device=q.device)
        scores = torch.einsum("thgd,hkd->hgtk", q[own].float().unflatten(1, (len(keys), -1)), keys) * part.scaling
        if part.softcap is not None:
            scores = part.softcap * torch.tanh(scores / part.softcap)
        hidden = (order < oldest[own, None]) | (order > batch.order[own, None])
        mixed.append(torch.einsum("hgtk,hkd->thgd", scores.masked_fill(hidden, -torch.inf).softmax(3), values))
    return torch.cat(mixed).flatten(1)
