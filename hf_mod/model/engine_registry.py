"""The one place that picks an engine, and can say why."""

from typing import NamedTuple

import torch

from .decoder import Decoder
from .engine import Engine, ForwardPass
from .errors import MoDError, check_choice
from .torch_engine import TorchEngine

NAMES = "auto", "torch", "cpu", "cuda"
REFERENCE: Engine = TorchEngine()
_registered: dict[str, Engine] = {}


class Choice(NamedTuple):
    engine: Engine
    fallback: str | None = None  # why "auto" took the PyTorch reference, where there is an engine for the device


def register(engine: Engine) -> None:
    _registered[engine.name] = engine


def check_engine(name: str) -> None:
    check_choice("The engine", name, NAMES)
    if name not in ("auto", REFERENCE.name, *_registered):
        raise MoDError(f'The "{name}" engine is part of the hf-mod package. Install it, and `import hf_mod` first.')


def candidate(name: str, device: torch.device) -> Engine | None:
    """The engine that `name` stands for on this device, unless that is the PyTorch reference."""
    if name != "auto":
        return _registered.get(name)
    if torch.compiler.is_compiling():
        return None
    return next((engine for engine in _registered.values() if engine.device_type == device.type), None)


def choose(name: str, decoder: Decoder, forward: ForwardPass) -> Choice:
    check_engine(name)
    engine = candidate(name, forward.batch.order.device)
    if engine is None:
        return Choice(REFERENCE)
    reason = engine.refusal(decoder, forward, named=name != "auto")
    if reason is None:
        return Choice(engine)
    if name != "auto":
        raise MoDError(f'The "{name}" engine cannot run this: {reason}. Use the "auto" or the "torch" engine.')
    return Choice(REFERENCE, reason)


def forget(decoder: Decoder) -> None:
    for engine in _registered.values():
        engine.forget(decoder)
