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
    release,
    team_at,
)
from hf_mod.engines.cpu.kernels.records import JOB, LINE, TEAM

SPINS = 2000  # before a waiting thread offers its core to others
FINISHED = -1
_JOB_BYTES = JOB.itemsize
# The counters stand in the middle of their fields, so that each has a cache line to itself.
_OFFSETS = {name: field[1] for name, field in (TEAM.fields or {}).items()}
_POSTED, _DONE, _JOINED = _OFFSETS["posted"] + 64, _OFFSETS["done"] + 64, _OFFSETS["joined"]


@inlined
def job_of(team: Any, index: int) -> Any:
    return job_at(team.jobs + index * _JOB_BYTES)


@inlined
def _wait(team: Any, spins: int) -> int:
    if spins < SPINS:
        pause()
    else:
        call(team.relax, 0, 0, 0)
    return spins + 1


@inlined
def _run_task(team: Any, task: int, thread: int) -> None:
    job = job_of(team, 0)
    while task >= job.tasks:
        task -= job.tasks
        job = job_at(address_of(job) + _JOB_BYTES)
    call(job.kernel, address_of(job), task, team.scratch + thread * team.scratch_bytes)


@jit
def _work(team: Any, thread: int) -> None:
    """A ticket holds the end of a run of tasks in its high half, and the next of them in its low half."""
    for other in range(team.threads):
        ticket, done = team.tickets + (thread + other) % team.threads * 8 * LINE, 0
        while True:
            seen = acquire(ticket)
            if seen & 0xFFFFFFFF < seen >> 32:
                seen = fetch_add(ticket, 1)
            if seen & 0xFFFFFFFF >= seen >> 32:
                break
            _run_task(team, seen & 0xFFFFFFFF, thread)
            done += 1
        if done:
            fetch_add(address_of(team) + _DONE, done)


@jit
def run_jobs(team: Any, jobs: int) -> None:
    """For the leader: run the first few of the team's jobs side by side, and wait for them."""
    total = 0
    for index in range(jobs):
        total += job_of(team, index).tasks
    if total <= 1 or team.threads == 1:
        for task in range(total):
            _run_task(team, task, 0)
        return
    release(address_of(team) + _DONE, 0)
    for thread in range(team.threads):
        first, end = total * thread // team.threads, total * (thread + 1) // team.threads
        release(team.tickets + thread * 8 * LINE, end << 32 | first)
    fetch_add(address_of(team) + _POSTED, 1)
    _work(team, 0)
    spins = 0
    while acquire(address_of(team) + _DONE) < total:
        spins = _wait(team, spins)


def join(address: int) -> None:
    """What every thread of a launch runs. The first to come leads."""
    team, thread = team_at(address), fetch_add(address + _JOINED, 1)
    if thread == 0:
        call(team.lead, address, team.argument, 0)
        release(address + _POSTED, FINISHED)
    seen = spins = 0
    while seen != FINISHED:
        posted = acquire(address + _POSTED)
        if posted == seen:
            spins = _wait(team, spins)
        else:
            seen, spins = posted, 0
            _work(team, thread)
