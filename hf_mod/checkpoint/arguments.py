"""Checks of the arguments that several commands take."""

from collections.abc import Sequence

from hf_mod.model.errors import MoDError

Capacity = float | Sequence[float]  # for all routed layers, or for each
PACKINGS, LOSS_ON = ("apart", "joined"), ("answers", "all")
FEWEST_TOKENS = 32  # to calibrate or train on


def check_count(name: str, value: int, least: int = 1) -> None:
    if value < least:
        raise MoDError(f"{name} must be at least {least}, not {value}.")


def check_amount(budget: float | None, capacity: Capacity | None) -> None:
    if budget is not None and capacity is not None:
        raise MoDError("Give a budget or a capacity, not both: each decides the other.")
