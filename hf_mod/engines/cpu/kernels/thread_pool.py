"""How threads share a pass. One leads: it runs the pass's control flow, and posts jobs. All of them take tasks.

Each thread starts on its own run of a job's tasks, so that it reads the weights in order, and then takes over what the
others have left. Nothing waits for a thread that holds no task, and no result depends on who ran what.
"""

from typing import Any

from hf_mod.engines.cpu.kernels.native import (
    acquire,
    address_of,
    call,
    fetch_add,
    inlined,
    jit,
    job_at,
    pause,
    pool_at,
    release,
)
from hf_mod.engines.cpu.kernels.records import JOB, LINE, THREAD_POOL

SPINS = 2000  # before a waiting thread offers its core to others
FINISHED = -1
_JOB_BYTES = JOB.itemsize
# The counters stand in the middle of their fields, so that each has a cache line to itself.
_OFFSETS = {name: field[1] for name, field in (THREAD_POOL.fields or {}).items()}
_POSTED, _DONE, _JOINED = _OFFSETS["posted"] + 64, _OFFSETS["done"] + 64, _OFFSETS["joined"]


@inlined
def job_of(pool: Any, index: int) -> Any:
    return job_at(pool.jobs + index * _JOB_BYTES)


@inlined
def _wait(pool: Any, spins: int) -> int:
    if spins < SPINS:
        pause()
    else:
        call(pool.relax, 0, 0, 0)
    return spins + 1


@inlined
def _run_task(pool: Any, task: int, thread: int) -> None:
    job = job_of(pool, 0)
    while task >= job.tasks:
        task -= job.tasks
        job = job_at(address_of(job) + _JOB_BYTES)
    call(job.kernel, address_of(job), task, pool.scratch + thread * pool.scratch_bytes)


@jit
def _work(pool: Any, thread: int) -> None:
    """A ticket holds the end of a run of tasks in its high half, and the next of them in its low half."""
    for other in range(pool.threads):
        ticket, done = pool.tickets + (thread + other) % pool.threads * 8 * LINE, 0
        while True:
            seen = acquire(ticket)
            if seen & 0xFFFFFFFF < seen >> 32:
                seen = fetch_add(ticket, 1)
            if seen & 0xFFFFFFFF >= seen >> 32:
                break
            _run_task(pool, seen & 0xFFFFFFFF, thread)
            done += 1
        if done:
            fetch_add(address_of(pool) + _DONE, done)


@jit
def run_jobs(pool: Any, jobs: int) -> None:
    """For the leader: run the first few of the pool's jobs side by side, and wait for them."""
    total = 0
    for index in range(jobs):
        total += job_of(pool, index).tasks
    if total <= 1 or pool.threads == 1:
        for task in range(total):
            _run_task(pool, task, 0)
        return
    release(address_of(pool) + _DONE, 0)
    for thread in range(pool.threads):
        first, end = total * thread // pool.threads, total * (thread + 1) // pool.threads
        release(pool.tickets + thread * 8 * LINE, end << 32 | first)
    fetch_add(address_of(pool) + _POSTED, 1)
    _work(pool, 0)
    spins = 0
    while acquire(address_of(pool) + _DONE) < total:
        spins = _wait(pool, spins)


def join(address: int) -> None:
    """What every thread of a launch runs. The first to come leads."""
    pool, thread = pool_at(address), fetch_add(address + _JOINED, 1)
    if thread == 0:
        call(pool.lead, address, pool.argument, 0)
        release(address + _POSTED, FINISHED)
    seen = spins = 0
    while seen != FINISHED:
        posted = acquire(address + _POSTED)
        if posted == seen:
            spins = _wait(pool, spins)
        else:
            seen, spins = posted, 0
            _work(pool, thread)
