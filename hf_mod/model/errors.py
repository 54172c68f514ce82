"""The one exception that this package raises for bad input."""

from collections.abc import Sequence


class MoDError(ValueError):
    """Something that the user can fix. The message says what is wrong and what to do."""


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        *others, last = map(str, choices)
        raise MoDError(f'{name} must be {", ".join(others)} or {last}, not "{value}".')
