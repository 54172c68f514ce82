"""The memory, disk and time that a job will take, from a config alone."""

import math
import os
import shutil
import statistics
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hf_mod.checkpoint.source.weights import empty_model
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.flops import Costs
from hf_mod.terminal.progress import duration, note

LEEWAY = 0.8  # an estimate may be a quarter too high, so only this share of it has to fit
PROBE_SECONDS = 0.4
LIBRARY_BYTES = 2e8  # on a CPU, for the compiled kernels and what else is loaded later
DECODE_ROWS = 24  # with fewer, a step takes as long, because it waits for the weights
DISK_RATE = 4e8  # bytes a second, written and read back

Phases = list[tuple[str, float]]  # the name of each progress bar in turn, and its seconds


class Sizes:
    """What the estimates rest on: a model, on a device, in a dtype."""

    def __init__(self, config: MoDConfig, device: torch.device, dtype: torch.dtype | str) -> None:
        stored = config.text_config.dtype or config.dtype or torch.float32
        self.config, self.costs, self.device = config, Costs(config), device
        self.dtype: torch.dtype = dtype if isinstance(dtype, torch.dtype) else stored
        self.parameters = sum(parameter.numel() for parameter in empty_model(config.text_config).parameters())
        self.stored, self.weights = self.parameters * stored.itemsize, self.parameters * self.dtype.itemsize
        # On a CPU, the stored weights are mapped while they are widened.
        self.loading = self.stored if device.type == "cpu" and stored != self.dtype else 0
        shape = self.costs.shape
        self.width, self.depth = shape.width, len(shape.windows)
        self.routing = 4 * len(self.costs.units) * shape.width * (2 * config.bypass_rank + 2)  # bytes of one set
        self.token_cache = 2 * self.depth * shape.kv_heads * shape.head_dim * self.dtype.itemsize
        inner = max(shape.mlp_width, shape.expert_width * shape.experts_per_token)
        self.token_activations = (10 * shape.width + 4 * inner) * self.dtype.itemsize  # of a layer, for its backward

    def passes(self, tokens: float, heads: float = 0.0) -> float:
        """Seconds for the dense decoder on so many tokens, and for the head on so many."""
        return (tokens * self.costs.dense + heads * self.costs.head) / self.rate(self.dtype)

    def rate(self, dtype: torch.dtype) -> float:
        return _flop_rate(self.device, dtype, min(self.width, 2048))

    def decoding(self, tokens: float, rows: float) -> float:
        """Seconds to write so many tokens, in batches of so many rows."""
        count = tokens * max(1.0, DECODE_ROWS / rows)
        return self.passes(count, count)


@cache
def _flop_rate(device: torch.device, dtype: torch.dtype, width: int) -> float:
    rows = 256 if device.type == "cpu" else 4096
    x, weight = (torch.ones(count, width, device=device, dtype=dtype) for count in (rows, 2 * width))
    times: list[float] = []
    while sum(times) < PROBE_SECONDS and len(times) < 100:
        start = time.perf_counter()
        float(torch.nn.functional.linear(x, weight)[0, 0])
        times.append(time.perf_counter() - start)
    return 4 * rows * width**2 / statistics.median(times)


class Forecast(NamedTuple):
    """In bytes: the peak of `memory` on the device, and that of `disk` beside the output, which takes `result`."""

    device: torch.device
    memory: float
    disk: float
    result: float
    phases: Phases

    def check(self, folder: Path, advice: str, spread: bool = False, show: bool = True, held: int = 0) -> None:
        """Say what to expect, and refuse what cannot fit. A model that is `spread` has more than one device.

        An interrupted job has `held` so much of the disk already.
        """
        on_cpu = self.device.type == "cpu"
        memory = self.memory + (psutil.Process().memory_info().rss + LIBRARY_BYTES if on_cpu else 0)
        seconds, kind = sum(seconds for _, seconds in self.phases), "memory" if on_cpu else f"{self.device} memory"
        if show:
            note(
                f"Expect about {size(memory)} of {kind}, {size(self.disk)} of disk "
                f"({size(self.result)} of it for the result), and {duration(seconds)}."
            )
        if not spread and LEEWAY * memory > (most := _capacity(self.device)):
            raise MoDError(f"This needs about {size(memory)} of {kind}, and there is {size(most)}. {advice}")
        place = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        if LEEWAY * self.disk - held > (free := shutil.disk_usage(place).free):
            raise MoDError(f"This needs about {size(self.disk)} of disk, and {place} has {size(free)} free. Make room.")


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if device.type != "cpu":
        return math.inf
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    allowed = limit.read_text().strip() if os.access(limit, os.R_OK) else ""
    return (
        min(psutil.virtual_memory().total, int(allowed) if allowed.isdigit() else math.inf) + psutil.swap_memory().total
    )


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def held_in(folder: Path) -> int:
    """The bytes that an interrupted job has there already."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
