"""Progress and notes for long work, on standard error."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from hf_mod.terminal.escaping import inert

T = TypeVar("T")

LOG_EVERY = 15  # seconds between lines, where there is no terminal to redraw
PACE_SECONDS = 900  # over which the pace is averaged. Rich's default is shorter than one step of a large model.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def note(message: str) -> None:
    console.print(inert(message), soft_wrap=True)


@contextmanager
def progress(
    description: str, total: int | None, show: bool = True, done: int = 0, share: Callable[[], float] | None = None
) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each of `total` steps, optionally with a few words of status.

    `share` says how much is over, for work that does not go by its steps alone.
    """
    over = (lambda: min(1.0, share())) if share else lambda: min(1.0, done / total) if total else 0.0
    name = TextColumn("{task.description}", markup=False)
    count, words = TextColumn("{task.fields[count]}"), TextColumn("{task.fields[status]}", markup=False)
    left = TimeRemainingColumn(compact=True, elapsed_when_finished=True)
    columns = name, BarColumn(12 if share else 24), count, left, words
    logging, logged = show and not console.is_terminal, time.monotonic()
    with Progress(*columns, console=console, speed_estimate_period=PACE_SECONDS, disable=logging or not show) as bar:
        task = bar.add_task(inert(description), total=1, count=f"{done}/{total or '?'}", status="")
        bar.update(task, completed=over())

        def advance(status: str = "") -> None:
            nonlocal done, logged
            done += 1
            steps = f"{done}/{total or '?'}"
            bar.update(task, completed=over(), count=steps, status=status)
            if logging and (done == total or time.monotonic() - logged > LOG_EVERY):
                logged, (state,) = time.monotonic(), bar.tasks
                remaining = f"{left.render(state)} left" if state.time_remaining else ""
                note(f"{description} {steps} {', '.join(filter(None, (status, remaining)))}".rstrip())

        yield advance


def track(items: Sequence[T], description: str, show: bool = True) -> Iterator[T]:
    with progress(description, len(items), show) as advance:
        for item in items:
            yield item
            advance()
