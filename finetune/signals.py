"""Ctrl-C, SIGTERM and SIGHUP as a request to stop after the step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ECHO = 1.0  # seconds within which another signal is the same one, passed on by a launcher


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether a signal has come. A second Ctrl-C interrupts at once."""
    times: list[float] = []

    def notice(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > ECHO:
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` asks to go on
        numbers.append(signal.SIGHUP)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, notice) for number in numbers if in_main_thread}
    try:
        yield lambda: bool(times)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
