"""How much more memory this process may really have."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name, which is empty in version 2: the limit's file, and what in memory.stat cannot be reclaimed.
_CONTROLLERS = {
    "": ("memory.max", ("anon", "file_mapped")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_mapped_file")),
}


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    left = [psutil.virtual_memory().available, *(limit - used for limit, used in cgroup_limits()), *_rlimits_left()]
    return max(0, min(left))


def cgroup_limits() -> Iterator[tuple[int, int]]:
    """The memory limit of this process's cgroup and of each one above it, with the bytes that count against it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROLLERS:
            (name, fields), own = _CONTROLLERS[controller], Path(path.lstrip("/"))
            for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # it is outside a container's view, or its limit is "max"
                    limit = int((folder / name).read_text())
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield limit, sum(int(stat.get(field, 0)) for field in fields)


def _rlimits_left() -> Iterator[int]:
    """`ulimit -v` and `ulimit -d` count memory that is only reserved, too."""
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken
