"""Reading memory and computing nothing, as fast as the threads can: the limit of a decode step."""

from hf_mod.engines.cpu.kernels.native import integers, job_at, pool_at
from hf_mod.engines.cpu.kernels.records import LINE
from hf_mod.engines.cpu.kernels.thread_pool import job_of, run_jobs
from hf_mod.engines.cpu.kernels.tiles import AHEAD, STREAMS, prefetch


def read(address: int, task: int, scratch: int) -> None:
    """`job.x` has an address and a number of bytes for each task. One word of each cache line brings all of it."""
    piece, total = integers(job_at(address).x, 2 * task), 0
    lines = piece[1] // (8 * LINE * STREAMS)
    for line in range(lines):
        for stream in range(STREAMS):
            at = piece[0] + (stream * lines + line) * 8 * LINE
            prefetch(at + AHEAD)
            total += integers(at, 0)[0]
    integers(scratch, 0)[0] = total


def run_job(address: int, argument: int, unused: int) -> None:
    pool, asked = pool_at(address), job_at(argument)
    job = job_of(pool, 0)
    job.kernel, job.tasks, job.x = asked.kernel, asked.tasks, asked.x
    run_jobs(pool, 1)
