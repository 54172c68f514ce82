"""Prepares the CUDA engine for the tests that have it as their `target`."""

from contextlib import nullcontext

import pytest
from interpreter import interpreted

from hf_mod.engines.cuda import pass_kind


@pytest.fixture(autouse=True)
def cuda_target(request, monkeypatch):
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    target = parameters.get("target")
    ours = target is not None and target.engine == "cuda"
    if ours:  # so that tiny prompts are run in both ways
        monkeypatch.setattr(pass_kind, "gathers_from", lambda decoder, plan: 10)
    with interpreted() if ours and target.device == "cpu" else nullcontext():
        yield
