"""What was read from one source and what was not, to tell the user."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from .columns import listed


@dataclass
class Tally:
    source: str
    rows: int = 0
    columns: dict[str, None] = field(default_factory=dict)  # dicts, for sets that keep their order
    left_out: dict[str, None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # rows and files, by the reason

    def add(self, columns: Iterable[str], left_out: Iterable[str]) -> None:
        self.rows += 1
        self.columns |= dict.fromkeys(columns)
        self.left_out |= dict.fromkeys(left_out)

    def sentences(self) -> list[str]:
        """Nothing for plain text, which leaves no choice to report."""
        left_out = [listed(self.left_out)] * bool(self.left_out)
        left_out += [f"{reason} ({count:,})" for reason, count in self.skipped.items()]
        if self.rows:
            rows = f"{self.rows:,} row" + "s" * (self.rows > 1)
            read = f"Read {listed(self.columns)} from {rows} of {self.source}."
        elif left_out:
            read = f"Read {self.source}."
        else:
            return []
        return [read, f"Left out: {', '.join(left_out)}."] if left_out else [read]
