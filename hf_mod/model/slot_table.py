"""A layer of the KV cache that is addressed through a table of slots, over buffers that belong to someone else."""

import torch
from torch import Tensor

from .batch import Batch, Tokens
from .families import Shape
from .kv_cache import Keys, KVLayer, Slots
from .kv_dtypes import cast


class TableLayer(KVLayer):
    """`keys` and `values` are [1, heads, slots, head_dim]. A pass may write any of its table's columns, also again."""

    entries: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.kv_dtype = keys, values, keys.dtype

    def point_at(self, table: Tensor, past: int) -> None:
        """For the next pass. `table`, [rows, columns], has its cached and new tokens' slots, and -1 for padding."""
        self.table = self.entries = table

    def write(self, keys: Tensor, values: Tensor, tokens: Tokens) -> None:
        slots = tokens.take(self._new(tokens.batch))
        for buffer, new in (self.keys, keys), (self.values, values):
            buffer[0][:, slots] = cast(new, buffer.dtype).transpose(0, 1)

    def read(self, batch: Batch, rows: Tensor | None) -> Keys:
        entries, order = (each if rows is None else each[rows] for each in (self.entries, batch.column_order))
        return Keys(*self._gather(entries), order.masked_fill(entries < 0, -1))

    def reserve(self, batch: Batch, shape: Shape, dtype: torch.dtype, ahead: int = 0) -> Slots:
        assert dtype == self.keys.dtype
        return Slots(self.keys, self.values, self.entries)

    def commit(self, batch: Batch, slots: Slots) -> None:
        """Whoever owns the buffers counts the tokens."""

    def _new(self, batch: Batch) -> Tensor:
        """[tokens]: the slots of the pass's own tokens."""
        return batch.flatten(self.table[:, batch.past :])

    def _gather(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, heads, columns, head_dim], with zeros for no entry: the slot in its place may hold NaN."""
        missing, buffers = (entries < 0)[:, None, :, None], (self.keys, self.values)
        keys, values = (buffer[0][:, entries].transpose(0, 1).masked_fill_(missing, 0) for buffer in buffers)
        return keys, values
