"""The one exception that this package raises for bad input."""


class MoDError(ValueError):
    """Something that the user can fix. The message says what is wrong and what to do."""
