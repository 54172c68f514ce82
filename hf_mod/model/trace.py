"""A record of the passes that really ran, cheap enough to keep while they are timed."""

from collections.abc import Callable
from typing import NamedTuple

from .report import RoutingReport


class Pass(NamedTuple):
    engine: str
    fallback: str | None  # why "auto" took the PyTorch reference
    report: Callable[[], RoutingReport]


class Trace:
    """Give it to `forward` or `generate` as `trace=`. Reports are worked out only when they are asked for."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []

    @property
    def engine(self) -> str:
        """The engine that ran, or all of them in order, as in "torch, cuda"."""
        return ", ".join(dict.fromkeys(each.engine for each in self.passes))

    @property
    def fallback(self) -> str | None:
        return next((each.fallback for each in self.passes if each.fallback), None)

    def reports(self) -> list[RoutingReport]:
        return [each.report() for each in self.passes]
