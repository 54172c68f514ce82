"""Progress and notes for long work, on standard error."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hf_mod.terminal.escaping import inert

T = TypeVar("T")

LOG_EVERY = 15  # seconds between lines, where there is no terminal to redraw
TRUSTED = 0.05  # a job's forecast weighs as much as this share of it, once that has been timed
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def note(message: str) -> None:
    console.print(inert(message), soft_wrap=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Countdown:
    """The time that a whole job has left. It starts from each phase's expected seconds, and learns the true pace."""

    def __init__(self, phases: Sequence[tuple[str, float]]) -> None:
        self.ahead, self.started = list(phases), time.monotonic()
        self.total = sum(seconds for _, seconds in phases)
        self.worked = self.current = self.first = 0.0  # expected seconds, and the share of this phase done at its start

    def begin(self, name: str, done: float) -> bool:
        """Whether this is one of the phases ahead. Those before it, and a share `done` of it, needed no work."""
        names = [each for each, _ in self.ahead]
        if name not in names:
            return False
        self.worked += self.current * (1 - self.first)
        (_, self.current), *self.ahead = self.ahead[names.index(name) :]
        self.first = done
        return True

    def left(self, done: float) -> float:
        """When this share of the present phase is over."""
        worked, prior = self.worked + self.current * (done - self.first), TRUSTED * self.total + 1e-9
        pace = (time.monotonic() - self.started + prior) / (worked + prior)
        return pace * (self.current * (1 - done) + sum(seconds for _, seconds in self.ahead))


_countdown: ContextVar[Countdown | None] = ContextVar("countdown", default=None)


@contextmanager
def counting_down(phases: Sequence[tuple[str, float]]) -> Iterator[None]:
    """Within it, the bars with these descriptions show the time that is left for all of them."""
    token = _countdown.set(Countdown(phases))
    try:
        yield
    finally:
        _countdown.reset(token)


@contextmanager
def progress(
    description: str, total: int | None, show: bool = True, done: int = 0, share: Callable[[], float] | None = None
) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each of `total` steps, optionally with a few words of status.

    `share` says how much is over, for work that does not go by its steps alone.
    """
    over = (lambda: min(1.0, share())) if share else lambda: done / total if total else 1.0
    job = _countdown.get()
    counted = show and job is not None and job.begin(description, over())
    columns = [TextColumn("{task.description}", markup=False), BarColumn(12 if share else 24), MofNCompleteColumn()]
    columns += [TimeRemainingColumn(True, True)] if job is None else []
    logging = show and not console.is_terminal
    logged = time.monotonic()
    with Progress(*columns, TextColumn("{task.fields[status]}"), console=console, disable=logging or not show) as bar:
        task = bar.add_task(inert(description), total=total, completed=done, status="")

        def advance(status: str = "") -> None:
            nonlocal done, logged
            done += 1
            if job is not None and counted and over() < 1:
                status = f"{status}{', ' * bool(status)}{duration(job.left(over()))} left in all"
            bar.update(task, completed=done, status=status)
            if logging and (done == total or time.monotonic() - logged > LOG_EVERY):
                logged = time.monotonic()
                note(f"{description} {done}/{total or '?'} {status}".rstrip())

        yield advance


def track(items: Sequence[T], description: str, show: bool = True) -> Iterator[T]:
    with progress(description, len(items), show) as advance:
        for item in items:
            yield item
            advance()
