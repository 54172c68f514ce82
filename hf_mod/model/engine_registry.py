"""The one place that picks an engine, and can say why."""

from typing import Any, NamedTuple

import torch

from .engine import Engine, Request
from .errors import MoDError, check_choice
from .unrouted import TorchEngine

NAMES = "auto", "torch", "cpu", "cuda"
PLAIN: Engine = TorchEngine()
_registered: dict[str, Engine] = {}


class Choice(NamedTuple):
    engine: Engine
    fallback: str | None = None  # why "auto" took the plain path, where there is an engine for the device


def register(engine: Engine) -> None:
    _registered[engine.name] = engine


def check_engine(name: str) -> None:
    check_choice("The engine", name, NAMES)
    if name not in ("auto", PLAIN.name, *_registered):
        raise MoDError(f'The "{name}" engine is part of the hf-mod package. Install it, and `import hf_mod` first.')


def candidate(name: str, device: torch.device) -> Engine | None:
    """The engine that `name` stands for on this device, unless that is the plain path."""
    if name != "auto":
        return _registered.get(name)
    if torch.compiler.is_compiling():
        return None
    return next((engine for engine in _registered.values() if engine.device_type == device.type), None)


def choose(name: str, decoder: Any, request: Request) -> Choice:
    check_engine(name)
    engine = candidate(name, request.batch.order.device)
    if engine is None:
        return Choice(PLAIN)
    reason = engine.refusal(decoder, request, named=name != "auto")
    if reason is None:
        return Choice(engine)
    if name != "auto":
        raise MoDError(f'The "{name}" engine cannot run this: {reason}. Use the "auto" or the "torch" engine.')
    return Choice(PLAIN, reason)


def forget(decoder: Any) -> None:
    for engine in _registered.values():
        engine.forget(decoder)
