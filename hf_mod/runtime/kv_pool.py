"""The paged KV cache that all sequences share. A token's *slot* is its index in a layer's keys and values."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from hf_mod.model.batch import Batch, Tokens, to_device
from hf_mod.model.errors import MoDError
from hf_mod.model.families import Shape
from hf_mod.model.kv_cache import Slots
from hf_mod.model.kv_dtypes import kv_dtype_of, stored_size
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.slot_table import TableLayer
from hf_mod.runtime.memory_limit import available_bytes
from hf_mod.runtime.sequence import Sequence

DEFAULT_TOKENS = 32_768  # or the model's context, up to four times as many
MEMORY_SHARE = 0.5  # of what the process may still have. The rest is for a step's activations, and for others.


class PagedLayer(TableLayer):
    """Its buffers are [1, heads, slots, head_dim], so that neighbouring blocks are one run of keys."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, drops_tokens: bool) -> None:
        size = 2, 1, shape.kv_heads, 0, stored_size(shape.head_dim, dtype)
        super().__init__(*torch.empty(size, dtype=dtype, device=device))
        self.drops_tokens = drops_tokens
        self.kept = torch.empty(0, dtype=torch.bool, device=device)  # if it drops tokens: which slots hold a key
        self.debts = torch.empty(0, 0, dtype=torch.float64, device="cpu")  # with `hold_budget`: [slots, units]

    def grow(self, slots: int) -> None:
        if slots > self.keys.shape[2]:
            grown = _grown(self.keys, 2, slots), _grown(self.values, 2, slots), _grown(self.kept, 0, slots)
            self.keys, self.values, self.kept = grown

    def point_at(self, table: Tensor, past: int) -> None:
        super().point_at(table, past)
        if self.drops_tokens:
            self.entries = table.clone()
            self.entries[:, :past].masked_fill_(~self.kept[table[:, :past]], -1)

    def write(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        super().write(keys, values, tokens)
        if self.drops_tokens:
            batch, slots = tokens.batch, tokens.take(self._new(tokens.batch))
            entries = slots.new_full((batch.rows * batch.length,), -1).index_copy(0, tokens.cells, slots)
            self.entries[:, batch.past :] = entries.view(batch.rows, -1)
            self._note_kept(batch)

    def commit(self, batch: Batch, slots: Slots) -> None:
        super().commit(batch, slots)
        if self.drops_tokens:
            self._note_kept(batch)

    def last_debts(self, batch: Batch, units: int) -> Tensor:
        last = self.table[:, batch.past - 1].cpu()
        return self._ledger(units)[last].masked_fill(last[:, None] < 0, 0)

    def add_debts(self, batch: Batch, debts: Tensor) -> None:
        self._ledger(debts.shape[1])[self._new(batch).cpu()] = debts

    def _ledger(self, units: int) -> Tensor:
        if len(self.debts) < self.keys.shape[2]:
            self.debts = _grown(self.debts.view(len(self.debts), units), 0, self.keys.shape[2])
        return self.debts

    def _note_kept(self, batch: Batch) -> None:
        self.kept[self._new(batch)] = batch.flatten(self.entries[:, batch.past :]) >= 0


class KVPool:
    """It has `blocks` now, and grows to `most_blocks` as they are needed.

    Attributes:
        cache: Its layers, as a forward pass takes them.
        shares: [slots, routed units]: how much of each unit the token in a slot ran.
    """

    def __init__(self, decoder: MoDModel, device: torch.device, block_size: int, tokens: int | None) -> None:
        """Without a number of `tokens`, it takes the default, or as many as fit in its share of the memory."""
        config, shape, self.device, self.block_size = decoder.config, decoder.costs.shape, device, block_size
        dtype, dropping = kv_dtype_of(decoder), () if config.keep_kv else config.routed_layers
        self.layers = [PagedLayer(shape, dtype, device, index in dropping) for index in range(len(shape.windows))]
        self.cache, self.shares = Cache(layers=self.layers), torch.empty(0, len(decoder.costs.units), device="cpu")
        head_bytes = stored_size(shape.head_dim, dtype) * dtype.itemsize
        fitting = available_bytes(device) // (2 * len(self.layers) * shape.kv_heads * head_bytes)
        if tokens is None:
            wanted = max(DEFAULT_TOKENS, min(config.max_position_embeddings, 4 * DEFAULT_TOKENS))
            tokens = max(1, min(wanted, int(MEMORY_SHARE * fitting)))
        elif tokens > fitting:
            raise MoDError(f"There is memory for a KV cache of {fitting:,} tokens at most, not of {tokens:,}.")
        self.blocks, self.most_blocks = 0, -(-tokens // block_size)

    def grow(self, blocks: int) -> None:
        """To this many, or as far as the limit and the memory allow.

        On a CPU a page takes no memory until it is written, so the whole pool is reserved at once and never copied.
        """
        doubled = min(max(blocks, 2 * self.blocks), self.most_blocks)
        for target in (self.most_blocks, doubled) if self.device.type == "cpu" else (doubled,):
            if self.blocks >= min(blocks, self.most_blocks):
                return
            with suppress(RuntimeError, MemoryError), torch.inference_mode(False):  # PyTorch's is a RuntimeError
                for layer in self.layers:
                    layer.grow(target * self.block_size)
                self.shares, self.blocks = _grown(self.shares, 0, target * self.block_size), target

    def slots(self, sequence: Sequence, start: int, end: int) -> np.ndarray:
        """Those of its tokens from `start` to `end`."""
        size = self.block_size
        if end == start + 1:
            return np.array([sequence.blocks[start // size] * size + start % size], np.int32)
        blocks = np.array(sequence.blocks[start // size : -(-end // size)], np.int32)
        return (blocks[:, None] * size + np.arange(size, dtype=np.int32)).ravel()[start % size :][: end - start]

    def point_at(self, table: np.ndarray, past: int) -> None:
        """Prepare the layers for a pass over the tokens with these slots, [rows, columns]."""
        on_device = to_device(torch.from_numpy(table), self.device)
        for layer in self.layers:
            layer.point_at(on_device, past)

    def account(self, sequence: Sequence, end: int) -> None:
        """Give a sequence the shares of its tokens up to `end`. One that starts again counts each token once."""
        if end > sequence.accounted:
            if not sequence.routing.is_dense:
                sequence.shares.append(self.shares.numpy()[self.slots(sequence, sequence.accounted, end)])
            sequence.accounted = end


def _grown(old: Tensor, axis: int, size: int) -> Tensor:
    new = old.new_empty(*old.shape[:axis], size, *old.shape[axis + 1 :])
    new.narrow(axis, 0, old.shape[axis]).copy_(old)
    return new
