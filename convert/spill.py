"""Tensors parked on disk."""

from collections.abc import Hashable
from typing import IO

import torch
from torch import Tensor


class Spill:
    """A mapping to tensors, backed by an open temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[Hashable, tuple[int, torch.Size, torch.dtype, torch.device]] = {}

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        self._places[key] = self._file.seek(0, 2), tensor.shape, tensor.dtype, tensor.device
        self._file.write(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)

    def __getitem__(self, key: Hashable) -> Tensor:
        offset, shape, dtype, device = self._places[key]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(tensor.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor.to(device)
