"""The memory's own limit, which `bench` sets a decode step against."""

import statistics
import time
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from hf_mod.engines.cpu.compiler import compiled
from hf_mod.engines.cpu.kernels import bandwidth, records
from hf_mod.engines.cpu.launch import launch
from hf_mod.engines.cpu.tables import filled

PIECE = 1 << 20  # bytes in a task
READS = 9


def read_seconds(tensors: Iterable[Tensor]) -> float:
    """How long PyTorch's number of threads takes to read these tensors once: the median of a few reads."""
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
    pieces = [(start + at, min(PIECE, size - at)) for start, size in sizes.items() for at in range(0, size, PIECE)]
    table, lead, times = np.array(pieces, np.int64), compiled(bandwidth.run_job), []
    job = filled(records.JOB, {"kernel": compiled(bandwidth.read), "tasks": len(pieces), "x": table.ctypes.data})
    for _ in range(READS):
        start = time.perf_counter()
        launch(lead, job.ctypes.data, records.LINE)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
