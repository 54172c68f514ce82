"""For the tests that run whole commands, hundreds of times: it takes away costs that every run would repeat."""

import multiprocessing
import os
import sys

import pytest
import torch

from hf_mod.cli import main
from hf_mod.model import engine_registry
from hf_mod.model.torch_engine import TorchEngine


@pytest.fixture(autouse=True)
def quick_commands(monkeypatch):
    """Drawing takes a third of a tiny run. Fixtures of a wider scope are made before this one, so theirs do draw."""
    monkeypatch.setattr("hf_mod.model_cards.card.draw", lambda panels, settings: repr(panels).encode())
    monkeypatch.setattr("hf_mod.finetune.run.plot", lambda metrics, picture: picture.touch())


def python_path(*folders):
    """This process's PYTHONPATH, and then these."""
    return os.pathsep.join(map(str, filter(None, (os.environ.get("PYTHONPATH"), *folders))))


def _child(log, environment, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.open("w", buffering=1)  # left open, for the traceback of a failure
    function(*arguments)


def start(log, function, *arguments, **environment):
    """Call a function in a new process, which prints to `log`. A fork server does the slow imports once for all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "hf_mod.cli",
            "hf_mod.finetune.training",
            "peft",
            "matplotlib.figure",
            "torch._dynamo",
            "torch.distributed.fsdp",
        ]
    )
    process = context.Process(target=_child, args=(log, environment, function, arguments), daemon=True)
    process.start()
    return process


def start_command(log, *arguments, **environment):
    return start(log, main, list(map(str, arguments)), **environment)


class Witness(TorchEngine):
    """The reference under the name "cpu". It keeps the requests that it runs, and refuses those that `refuses`."""

    name = "cpu"

    def __init__(self, monkeypatch, refuses=lambda request: False):
        self.requests, self.refuses = [], refuses
        monkeypatch.setattr(engine_registry, "_registered", {self.name: self})

    def refusal(self, decoder, request, named):
        training = torch.is_grad_enabled() or request.learning
        return "it trains" if training else "it has no kernel for that" if self.refuses(request) else None

    def run(self, decoder, request):
        self.requests.append(request)
        return super().run(decoder, request)
