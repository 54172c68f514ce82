"""How much memory tensors take. The process's own size would mostly show what its allocator has kept."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


def weight_bytes(model: nn.Module) -> int:
    """Tied weights count once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}.values())


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most that `work` holds at once, beyond what was there before. None where PyTorch cannot tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces its every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=False) as trace:
        work()
    events = trace.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes), default=0)
