"""A batch as one flat list of its real tokens, so that padding costs nothing and any subset can be gathered."""

from functools import cached_property

import torch
from torch import Tensor

from .errors import MoDError


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """From the host to a GPU, the copy does not wait for the work that is queued there."""
    return values.to(device, non_blocking=device.type == "cuda")


class Batch:
    """Where each real token of a forward pass stands.

    A token's *column* is its place in the padded input, the cached part included. Its *order* is the number of real
    tokens before it in its row. Its *position* is what the position embedding sees, and restarts at 0 with each
    packed document.
    """

    generated = False  # whether these are decode steps' tokens, which follow on from passes that have been checked
    rope_length: int | None = None  # for a chunk: the length of its whole text, on which LongRoPE's angles depend

    def __init__(
        self, rows: int, length: int, past: int, mask: Tensor | None, positions: Tensor | None, device: torch.device
    ) -> None:
        self.rows, self.length, self.past, self.device = rows, length, past, device
        if mask is not None and tuple(mask.shape) != (rows, past + length):
            raise MoDError(
                f"attention_mask has shape {tuple(mask.shape)}, but {(rows, past + length)} is needed: "
                "one row for each sequence, and one column for each cached and new token."
            )
        self.padded = mask is not None and not bool(mask.all())
        self.cells: Tensor | None = None  # where the real tokens are in [rows * length]; None if all are
        if mask is not None and self.padded:
            real, new = to_device(mask.bool(), device), mask[:, past:]
            self.column_order = torch.where(real, real.cumsum(1) - 1, -1)  # [rows, past + length], -1 for padding
            if not bool(new.all()):  # the runtime's mask is on the host, so nothing is read from its device
                self.cells = to_device(new.flatten().nonzero()[:, 0], device)
        else:
            self.column_order = torch.arange(past + length, device=device).expand(rows, -1)
        self.order = self.flatten(self.column_order[:, past:])
        self.first = self.order == 0  # of a sequence or a document
        self.start: Tensor | None = None  # the order of the first token of each token's document, if packed
        self.positions = self.order
        if positions is not None:
            self.positions = self.flatten(positions.to(device).expand(rows, length))
            restarts = (self.positions == 0) & ~self.first
            if bool(restarts.any()):
                self.first = self.first | restarts
                self.start = self.flatten(self.unflatten(self.order * restarts).cummax(1).values)
        # The inputs themselves, [rows, length, ...], which `MoDModel.batch` adds. Any embeds stand for the ids.
        self.ids: Tensor | None = None
        self.embeds: Tensor | None = None
        self.token_types: Tensor | None = None
        # From `MoDModel.embed`, by layer type: cosines and sines, [tokens, 1, dim], the sines' first half negated.
        self.rotary: dict[str | None, tuple[Tensor, Tensor]] = {}

    @staticmethod
    def of_columns(columns: Tensor) -> "Batch":
        """The tokens at these rising columns of one text, at their true positions. All the others are cached."""
        start, end = int(columns[0]), int(columns[-1]) + 1
        batch = Batch(1, end - start, start, None, None, columns.device)
        if len(columns) < batch.length:
            batch.cells, batch.order, batch.positions, batch.first = columns - start, columns, columns, columns == 0
        return batch

    @property
    def tokens(self) -> "Tokens":
        return Tokens(self, None, self.length if self.cells is None else None)

    @property
    def is_rectangular(self) -> bool:
        """Whether each row is one whole sequence of `length` tokens."""
        return self.cells is None and self.start is None

    def flatten(self, padded: Tensor) -> Tensor:
        """[rows, length, ...] -> [tokens, ...]"""
        flat = padded.flatten(0, 1)
        return flat if self.cells is None else flat.index_select(0, self.cells.to(flat.device))

    def unflatten(self, flat: Tensor) -> Tensor:
        """[tokens, ...] -> [rows, length, ...], with zeros for padding."""
        if self.cells is not None:
            flat = flat.new_zeros(self.rows * self.length, *flat.shape[1:]).index_copy(0, self.cells, flat)
        return flat.unflatten(0, (self.rows, self.length))

    def documents(self) -> Tensor:
        """[tokens]: a number that tokens share if, and only if, they belong to one sequence or packed document."""
        return self.tokens.cells // self.length + self.first.cumsum(0)

    def oldest_visible(self, window: int | None) -> Tensor:
        """[tokens]: the order of the earliest token that each may attend to."""
        oldest = torch.zeros_like(self.order) if self.start is None else self.start
        return oldest if window is None else torch.maximum(oldest, self.order - window + 1)


class Tokens:
    """Some of a batch's tokens, in order. Attention lays them out as a grid: a line for each row that has any."""

    def __init__(self, batch: Batch, index: Tensor | None, per_row: int | None = None) -> None:
        self.batch = batch
        self.index = index  # into the batch's flat tokens; None for all
        self.count = len(batch.order if index is None else index)
        self.per_row = self.count if batch.rows == 1 else per_row  # if known to be the same in every row

    def take(self, flat: Tensor) -> Tensor:
        return flat if self.index is None else flat.index_select(0, self.index)

    @property
    def cells(self) -> Tensor:
        """Where these tokens are in [rows * length]."""
        batch = self.batch
        if batch.cells is None and self.index is not None:
            return self.index
        every = torch.arange(len(batch.order), device=batch.order.device) if batch.cells is None else batch.cells
        return self.take(every)

    @cached_property
    def _ragged(self) -> tuple[Tensor | None, Tensor, Tensor]:
        counts = torch.bincount(self.cells // self.batch.length, minlength=self.batch.rows)
        rows = counts.nonzero()[:, 0]
        counts = counts[rows, None]
        slots = torch.arange(int(counts.max()), device=counts.device)
        # A short line repeats its last token, so that no query is left without a key.
        fill = counts.cumsum(0) - counts + torch.minimum(slots, counts - 1)
        return None if len(rows) == self.batch.rows else rows, fill, slots < counts

    @property
    def rows(self) -> Tensor | None:
        """The batch row of each line of the grid. None if every row has one."""
        if self.per_row is not None:
            return None
        if self.batch.length == 1:  # decoding: each token is a line
            return None if self.count == self.batch.rows else self.cells
        return self._ragged[0]

    def spread(self, values: Tensor) -> Tensor:
        """[count, ...] -> [lines, longest, ...]"""
        if self.per_row is not None:
            return values.unflatten(0, (self.batch.rows, self.per_row))
        if self.batch.length == 1:
            return values[:, None]
        fill = self._ragged[1]
        return values.index_select(0, fill.flatten()).unflatten(0, fill.shape)

    def collect(self, grid: Tensor) -> Tensor:
        """[lines, longest, ...] -> [count, ...]"""
        if self.per_row is not None or grid.shape[0] * grid.shape[1] == self.count:
            return grid.flatten(0, 1)
        return grid[self._ragged[2]]

    def key_order(self) -> Tensor:
        """[lines, longest]: each token's order, and -1 where the grid is only filled."""
        order = self.spread(self.take(self.batch.order))
        full = self.per_row is not None or self.batch.length == 1
        return order if full else order.masked_fill(~self._ragged[2], -1)
