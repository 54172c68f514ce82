"""Where a pass's tokens stand, and where their keys and values lie, in tensors on the device.

The kernels are given these tensors and never the KV cache itself. So the same kernels, and the same captured graph,
serve the runtime's paged pool and the cache of `generate()`, with any sequences, lengths and padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers import Cache

from hf_mod.engines.cuda.launching import upload
from hf_mod.engines.plan import Plan
from hf_mod.model.batch import Batch
from hf_mod.model.dynamic_cache import ContiguousLayer
from hf_mod.model.kv_cache import Slots

ROW, ORDER, START, FIELDS = map(tl.constexpr, range(4))  # of a token's metadata


@triton.jit
def locate(
    addresses: tl.tensor, layer: tl.tensor, row: tl.tensor, kv_head: tl.tensor, like: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to a row's slot table, and to slot 0 of one head's keys and values, which have the dtype of `like`."""
    slots = tl.load(addresses).to(tl.pointer_type(tl.int32)) + row * tl.load(addresses + 1)
    own = addresses + 3 + 3 * layer
    offset = (row * tl.load(addresses + 2) + kv_head) * tl.load(own + 2) * DIM
    keys = tl.multiple_of(tl.load(own).to(tl.pointer_type(like.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(own + 1).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return slots, keys + offset, values + offset


def _slot_table(batch: Batch, entries: Tensor | None) -> Tensor:
    """[rows, columns] of int32: the slots of each row's tokens by their order, and so with no padding between them."""
    if entries is None:
        entries = torch.arange(batch.past + batch.length, dtype=torch.int32, device=batch.device).expand(batch.rows, -1)
    if not batch.padded:
        return entries
    table = entries.new_empty(batch.rows, entries.shape[1] + 1)
    return table.scatter_(1, batch.column_order + 1, entries)[:, 1:]  # all padding lands in the column that is cut off


class KVTable:
    """For passes of up to so many `tokens`. Its tensors keep their addresses from one pass to the next.

    Attributes:
        metadata: [tokens, FIELDS]: each token's row, its order, and the order at which its document starts. A token
            that only fills the table up has an order of -1. It stores nothing, and attends to nothing.
        addresses: The slot table's address and row stride, and the heads between two rows of the KV cache, which are
            none in a pool. Then, for each layer, the addresses of its keys and values, and their capacity in slots.
        rotary: As `Batch.rotary`.
        reserved: The pass's slots, by layer.
    """

    def __init__(self, plan: Plan, tokens: int) -> None:
        self.plan = plan
        self.metadata = torch.empty(tokens, FIELDS.value, dtype=torch.int32, device=plan.device)
        self.addresses = torch.empty(3 + 3 * len(plan.attention), dtype=torch.int64, device=plan.device)
        self.rotary: dict[str | None, tuple[Tensor, ...]] = {}
        self.reserved: dict[int, Slots] = {}
        self._slot_table: Tensor | None = None

    def reserve(self, batch: Batch, cache: Cache | None, layers: list[int], ahead: int = 0) -> None:
        """Point at the batch's slots in these layers. Without a cache, each layer writes over the last one's."""
        if not layers:
            return
        shape, dtype = self.plan.shape, self.plan.dtype
        if cache is None:
            self.reserved = dict.fromkeys(layers, ContiguousLayer().reserve(batch, shape, dtype))
        else:
            self.reserved = {layer: cache.layers[layer].reserve(batch, shape, dtype, ahead) for layer in layers}
        entries = self.reserved[layers[0]].entries  # a pool's layers all have the same
        self._slot_table = table = _slot_table(batch, entries)
        addresses = [table.data_ptr(), table.stride(0), shape.kv_heads if entries is None else 0]
        for own in map(self.reserved.get, range(len(self.plan.attention))):
            addresses += (0, 0, 0) if own is None else (own.keys.data_ptr(), own.values.data_ptr(), own.keys.shape[2])
        upload(addresses, self.addresses)
        self._describe(batch)

    def _describe(self, batch: Batch) -> None:
        count, size = len(batch.order), len(self.metadata)
        rows = batch.tokens.cells // batch.length
        self.metadata[:count].copy_(torch.stack([rows, batch.order, batch.oldest_visible(None)], 1))
        if count < size:
            self.metadata[count:].fill_(-1)
        for kind, angles in batch.rotary.items():
            if kind not in self.rotary:
                with torch.inference_mode(False):  # later passes may run outside it
                    self.rotary[kind] = tuple(each.new_empty(size, *each.shape[1:]) for each in angles)
            for buffer, new in zip(self.rotary[kind], angles, strict=True):
                buffer[:count].copy_(new)

    def commit(self, batch: Batch, cache: Cache | None) -> None:
        """Once the whole pass is queued, the KV cache counts its tokens, and this table lets go of that cache."""
        if cache is not None:
            for layer, slots in self.reserved.items():
                cache.layers[layer].commit(batch, slots)
        self.reserved, self._slot_table = {}, None
