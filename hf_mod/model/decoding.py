"""What lets a decode step start without reading from the device, so that the host can run ahead of a GPU."""

from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .budgets import BudgetTable, Setting


class NextTokens(Batch):
    """One generated token for each row. It is neither padding nor the start of a document, so nothing is looked up."""

    generated = True

    def __init__(
        self, rows: int, past: int, mask: Tensor | None, positions: Tensor | None, device: torch.device
    ) -> None:
        super().__init__(rows, 1, past, None, None, device)
        if mask is not None:  # `generate` drops a mask that has no padding
            real = mask.to(device, torch.bool)
            self.padded, self.column_order = True, torch.where(real, real.cumsum(1) - 1, -1)
            self.positions = self.order = self.column_order[:, past].contiguous()
            self.first = self.order == 0
        if positions is not None:
            self.positions = positions.to(device).expand(rows, 1).flatten()


class LastSettings:
    """The budget table's last answer. Asking it again would copy the table to the host."""

    def __init__(self) -> None:
        self._last: tuple[object, list[Setting | None]] | None = None

    def __call__(self, table: BudgetTable, config: Any, budget: float | None, reuse: bool) -> list[Setting | None]:
        """With `reuse`, that answer stands unless the question has changed or PyTorch has seen the table change."""
        tensors, last = (table.capacities, table.thresholds), self._last
        versions = [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        question = budget, str(config.capacity), config.gate, config.selection, *config.budgets, *versions
        if not reuse or last is None or last[0] != question:
            last = self._last = question, table(config, budget)
        return last[1]
