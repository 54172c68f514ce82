"""Refusing a job whose estimated memory or disk the machine does not have."""

import math
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hf_mod.model.errors import MoDError
from hf_mod.runtime.memory_limit import cgroup_limits
from hf_mod.terminal.progress import note

LEEWAY = 0.8  # an estimate may be a quarter too high, so only this share of it has to fit
LIBRARY_BYTES = 2e8  # on a CPU, for the compiled kernels and what else is loaded later


class Resources(NamedTuple):
    """In bytes: the peak of `memory` on the device, and that of `disk` beside the output, which takes `result`."""

    device: torch.device
    memory: float
    disk: float
    result: float

    def check(self, folder: Path, advice: str, spread: bool = False, show: bool = True, held: int = 0) -> None:
        """Say what to expect, and refuse what cannot fit. A model that is `spread` has more than one device.

        An interrupted job has `held` so much of the disk already.
        """
        on_cpu = self.device.type == "cpu"
        memory = self.memory + (psutil.Process().memory_info().rss + LIBRARY_BYTES if on_cpu else 0)
        kind = "memory" if on_cpu else f"{self.device} memory"
        if show:
            note(
                f"Expect about {size(memory)} of {kind} and {size(self.disk)} of disk "
                f"({size(self.result)} of it for the result)."
            )
        if not spread and LEEWAY * memory > (most := _total_memory(self.device)):
            raise MoDError(f"This needs about {size(memory)} of {kind}, and there is {size(most)}. {advice}")
        place = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        if LEEWAY * self.disk - held > (free := shutil.disk_usage(place).free):
            raise MoDError(
                f"This needs about {size(self.disk)} of disk, and {place} has {size(free)} free. "
                "Free some space, or write to another disk."
            )


def _total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if device.type != "cpu":
        return math.inf
    allowed = [psutil.virtual_memory().total, *(limit for limit, _ in cgroup_limits())]
    return min(allowed) + psutil.swap_memory().total


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def held_in(folder: Path) -> int:
    """The bytes that an interrupted job has there already."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
