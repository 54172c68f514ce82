"""The engines that the conformance suite runs over."""

from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    engine: str
    device: str
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    adds_in_float32: bool = False  # whether half-precision weights give float32's accuracy
    lacks: frozenset[str] = frozenset()  # features that it must refuse, by the suite's names for them


TARGETS = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("cpu", "cpu", adds_in_float32=True, lacks=frozenset({"experts"})), id="cpu"),
]
