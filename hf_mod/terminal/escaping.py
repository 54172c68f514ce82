"""Keeping users' text, such as a file's name, from controlling a terminal."""

import regex

# Controls, line separators, bytes of a name that are not UTF-8, and the marks that change the direction of text.
_ACTIVE = regex.compile(r"[\p{Cc}\p{Zl}\p{Zp}\p{Cs}\u202a-\u202e\u2066-\u2069]")


def inert(text: str, keep: str = "") -> str:
    """The text with its control characters spelt out, as in `\\x1b`, except for those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
