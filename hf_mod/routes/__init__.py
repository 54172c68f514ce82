"""Which tokens of a text run which layers, as a web page or in the terminal."""

from ._routes import routes

__all__ = ["routes"]
