"""A stand-in for CUDA graphs, as strict as they are.

A capture computes nothing, and keeps each operation with the very tensors and numbers that it was given. A replay does
those again, and runs none of the engine's Python. So whatever the host has baked into a graph goes stale here too.
"""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode


class Graph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **kwargs or {})
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            raise RuntimeError(f"{function} waits for the device, which a capture does not permit")
        if function._schema.is_mutable:
            self.operations.append(call)
            return args[0]
        result = call()
        if not function.is_view:
            self.operations.append(
                partial(_poison, result) if "empty" in str(function) else lambda: result.copy_(call())
            )
            _poison(result)
        return result

    @torch.inference_mode()
    def replay(self):
        for operation in self.operations:
            operation()


def _poison(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def launch(kernel):
    """Run it now, or leave it to the graph that is being captured."""
    if isinstance(graph := _get_current_dispatch_mode(), Graph):
        graph.operations.append(kernel)
    else:
        kernel()


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


def graphs():
    return mock.patch.multiple(torch.cuda, CUDAGraph=Graph, Stream=Stream, current_stream=Stream, stream=nullcontext)
