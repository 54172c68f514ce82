"""Budgets in words."""


def spelt(budget: float | str) -> str:
    """As it is typed: a number, or a prompt budget's "auto"."""
    return budget if isinstance(budget, str) else f"{budget:g}"
