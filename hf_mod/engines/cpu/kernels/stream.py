"""Kernels that read and write the residual stream, a few tokens in each task."""

from typing import Any

from hf_mod.engines.cpu.kernels.functions import copy, fill, normalise, read_norm, sigmoid
from hf_mod.engines.cpu.kernels.native import (
    flags,
    floats,
    inlined,
    integers,
    jit,
    job_at,
    norm_at,
    pass_at,
    routing_at,
    shifted,
    unit_at,
)


@inlined
def _share(job: Any, task: int) -> Any:
    return range(task * job.row_block, min((task + 1) * job.row_block, job.rows))


@jit
def _learned(state: Any, norm: int, scratch: int) -> Any:
    """The scale and offset of the norm at this address. For 0, those that leave `z` as it is."""
    learned = floats(scratch, 0)
    if norm:
        read_norm(state, norm_at(norm), state.width, learned)
    else:
        fill(learned, state.width, 1.0)
        fill(shifted(learned, state.width), state.width, 0.0)
    return learned


@jit
def _affine(matrix: Any, output: int, x: Any) -> Any:
    weights, total = floats(matrix.weight, output * matrix.stride), floats(matrix.bias.address, 0)[output]
    for i in range(matrix.inputs):
        total += weights[i] * x[i]
    return total


def score(address: int, task: int, scratch: int) -> None:
    """The router's scores go to `job.x`, and to `job.y` the predictor's if there is one, or else the same."""
    job = job_at(address)
    state, unit = pass_at(job.state), unit_at(job.unit)
    width, learned = state.width, _learned(state, job.norm, scratch)
    z, hidden = floats(scratch, 2 * width), floats(scratch, 3 * width)
    for token in _share(job, task):
        own = unit.prompt_routing if flags(state.prompt, 0)[token] else unit.routing
        if not own or (unit.wanted and not flags(unit.wanted, 0)[token]):
            floats(job.x, 0)[token] = floats(job.y, 0)[token] = 1.0  # a missing router's threshold is 0, so it runs
            continue
        routing = routing_at(own)
        normalise(state, floats(state.x, token * width), width, learned, z)
        floats(job.x, 0)[token] = causal = _affine(routing.router, 0, z)
        if routing.hidden.weight:
            for i in range(routing.hidden.outputs):
                value = _affine(routing.hidden, i, z)
                hidden[i] = value * sigmoid(value)
            causal = _affine(routing.output, 0, hidden)
        floats(job.y, 0)[token] = causal


def gather(address: int, task: int, scratch: int) -> None:
    """`job.y[i]` gets the norm of the stream at token `job.index[i]`, and any `job.x[i]` the stream itself."""
    job = job_at(address)
    state = pass_at(job.state)
    width, learned = state.width, _learned(state, job.norm, scratch)
    for at in _share(job, task):
        x = floats(state.x, integers(job.index, 0)[at] * width)
        if job.x:
            copy(x, width, floats(job.x, at * width))
        normalise(state, x, width, learned, floats(job.y, at * width))


def add(address: int, task: int, scratch: int) -> None:
    """Add the norm of the updates in `job.x` to the stream, for a family that normalises them."""
    job = job_at(address)
    state = pass_at(job.state)
    width, learned = state.width, _learned(state, job.norm, scratch)
    for at in _share(job, task):
        update, x = floats(job.x, at * width), floats(state.x, integers(job.index, 0)[at] * width)
        normalise(state, update, width, learned, update)
        for i in range(width):
            x[i] += update[i]
