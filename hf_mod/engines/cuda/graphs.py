"""Capturing a function's launches as a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F

_capturing = threading.Lock()


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """One to capture on, and one for its side branch. Graphs share them, as cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def capture(launch: Callable[[torch.cuda.Stream], None], h: torch.Tensor) -> Callable[[], None]:
    """Returns what replays it. `launch` is given a side stream, and multiplies matrices like `h`. None of it runs."""
    graph, (stream, side) = torch.cuda.CUDAGraph(), _streams(h.device)
    # A capture makes tensors for the random generator, which later ones write to, in whichever mode they run.
    with _capturing, torch.cuda.stream(stream), torch.inference_mode(False), torch.no_grad():
        F.linear(zeros := torch.zeros_like(h), zeros)  # this makes cuBLAS's workspace for the stream
        torch.cuda.empty_cache()  # the allocator cannot give its blocks back during a capture
        graph.capture_begin(capture_error_mode="thread_local")
        side.wait_stream(stream)
        try:
            launch(side)
        finally:
            stream.wait_stream(side)  # after an error too, or ending the capture would hide it behind another
            graph.capture_end()
    return graph.replay
