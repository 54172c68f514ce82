"""Progress and notes for long work, on standard error."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hf_mod.escaping import inert

T = TypeVar("T")

LOG_EVERY = 15  # seconds between lines, where there is no terminal to redraw
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def note(message: str) -> None:
    console.print(inert(message), soft_wrap=True)


@contextmanager
def progress(
    description: str, total: int | None, show: bool = True, done: int = 0, timed: bool = True
) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each of `total` steps, optionally with a few words of status."""
    columns = [TextColumn("{task.description}", markup=False), BarColumn(40 if timed else 12), MofNCompleteColumn()]
    columns += [TimeRemainingColumn(True, True)] if timed else []
    logging = show and not console.is_terminal
    logged = time.monotonic()
    with Progress(*columns, TextColumn("{task.fields[status]}"), console=console, disable=logging or not show) as bar:
        task = bar.add_task(inert(description), total=total, completed=done, status="")

        def advance(status: str = "") -> None:
            nonlocal done, logged
            done += 1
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
