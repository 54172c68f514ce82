"""The CUDA engine's self-check: it passes right kernels, catches wrong ones, and leaves none untried."""

import copy
from contextlib import contextmanager
from pkgutil import resolve_name
from unittest import mock

import pytest
import tiny
import torch
from cases import mask_of
from targets import GPU, INTERPRETER

from hf_mod import MoDError
from hf_mod.engines.cuda import check, check_passes, engine, pass_kind
from hf_mod.model import engine_registry
from hf_mod.model.trace import Trace
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import SamplingParams

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.parametrize("target", [INTERPRETER, GPU])]
TEXT = tiny.token_ids(1, 200)[0].tolist()
SLIM = {"num_attention_heads": 2, "num_key_value_heads": 1}
CUDA, SECONDS = "hf_mod.engines.cuda", check.SelfCheck._seconds


@pytest.fixture(autouse=True)
def short_checks(cuda_target, monkeypatch):
    """They are on, and the engine always wins their race."""
    monkeypatch.setattr(engine_registry._registered["cuda"], "self_checks", True, raising=False)
    monkeypatch.setattr(check_passes, "LENGTH", 34)
    monkeypatch.setattr(pass_kind, "LONG", 100)
    monkeypatch.setattr(f"{CUDA}.sorting.RANKED_AT_ONCE", 128)
    monkeypatch.setattr(f"{CUDA}.check_attention.CONTEXT", 70)
    monkeypatch.setattr(check.SelfCheck, "_seconds", lambda self, run: run is self.reference)


def build(target, layers=1, **routing):
    return tiny.wrap(tiny.dense(num_hidden_layers=layers, **SLIM), **routing).to(target.device)


def prompt(model, length=4, **options):
    model(torch.tensor([TEXT[:length]], device=model.device), trace=(trace := Trace()), **options)
    assert trace.engine == ("cuda" if trace.fallback is None else "torch")
    return trace.fallback


def long_prompt(model):
    return prompt(model, 100)


def step(model):
    return prompt(model, 1, cache=model(torch.tensor([TEXT[:3]], device=model.device), engine="torch").cache)


def request(model, length=4, new=1):
    runtime = Runtime(model, step_tokens=200)
    return runtime.complete(runtime.sequence(TEXT[:length], SamplingParams(new, ignore_eos=True))).fallback


def two_budgets(model):
    runtime = Runtime(model)
    first, second = (runtime.sequence(TEXT[:1], SamplingParams(1), budget=budget) for budget in (0.6, 0.9))
    runtime.submit(first)
    return runtime.complete(second).fallback


def skim(model):
    small = tiny.wrap(tiny.dense(num_hidden_layers=3, **SLIM), prompt_budget="auto", shortest_skim=160, budget=1.0)
    for name, value in {"gate.radius": 100, "gate.probe.bias": 100, "router.probe.bias": 100}.items():
        small.model.question_router.get_parameter(name).fill_(value)
    return request(small.to(model.device), 170)


def with_window(change):
    def attend(right, self, layer, part, *args):
        return right(self, layer, part._replace(window=change(part.window)), *args)

    return "attention.PagedAttention.attend", attend


def reads_padding(right, batch, entries):
    (batch := copy.copy(batch)).padded = entries is not None
    return right(batch, entries)


def forgets_the_cache(right, self, batch):
    right(self, batch)
    if self.reserved[0].entries is None:
        self.metadata[: len(batch.order), 2] = batch.order.clamp(max=batch.past)


def closes_gaps(right, self, batch):
    right(self, batch)
    if batch.cells is not None and not batch.padded:
        self.metadata[:, 1] = batch.past + torch.arange(len(batch.order), device=batch.device)


def bakes_in_the_angles(right, self, batch):
    self.rotary = {}
    right(self, batch)


def ranks_one_round(right, self, actions):
    right(self, actions)
    self.index[128:] = self.index[128:].flip(0)


def ignores_offsets(right, self, forward):
    right(self, forward)
    self.offsets.zero_()


def loses_a_token(right, self):
    result = right(self)
    result.hidden[5] = 0
    return result


FAULTS = {
    "a window that is one too wide": (*with_window(lambda own: own and own + 1), prompt, "attention differs"),
    "a long context cut short": (*with_window(lambda own: own or 64), step, "attention differs"),
    "padding that is read": ("kv_table._slot_table", reads_padding, prompt, "results differ"),
    "a cache that is not read": ("kv_table.KVTable._describe", forgets_the_cache, prompt, "results differ"),
    "slots in order": (
        "kv_table._slot_table",
        lambda right, *args: right(*args).clamp(1, 9),
        request,
        "attention differs",
    ),
    "gaps in a partial pass": ("kv_table.KVTable._describe", closes_gaps, skim, "results differ"),
    "angles baked into a graph": ("kv_table.KVTable._describe", bakes_in_the_angles, step, "results differ"),
    "a long sort": ("sorting.Sorted.__init__", ranks_one_round, long_prompt, "results differ"),
    "one threshold for all": ("routing.Routes.prepare", ignores_offsets, two_budgets, "decisions do not follow"),
    "one token": ("prefill.Prefill.run", loses_a_token, prompt, "results differ"),
    "no compiler": (
        "prefill.Prefill.run",
        mock.Mock(side_effect=RuntimeError("no C compiler")),
        prompt,
        "no C compiler",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_caught_before_auto_takes_it(target, fault, monkeypatch):
    name, wrong, use, reason = FAULTS[fault]
    right = resolve_name(f"{CUDA}.{name}")
    monkeypatch.setattr(f"{CUDA}.{name}", lambda *args: wrong(right, *args))
    assert reason in use(build(target))


def test_a_request_on_the_reference_has_a_reason_which_is_printed_once(target, capsys):
    engine._announce_fallback.cache_clear()
    assert "whole blocks" in request(build(target, units=["block"]), new=3)
    assert capsys.readouterr().err.count("in place of the CUDA engine: it routes attention and MLPs") == 1


def test_a_named_engine_runs_if_it_is_slower_but_not_if_it_is_wrong(target, monkeypatch):
    monkeypatch.setattr(check, "TIMINGS", 1)
    monkeypatch.setattr(check.SelfCheck, "_faults", lambda self: iter([]))
    model = build(target, budget=1.0)
    monkeypatch.setattr(check.SelfCheck, "_seconds", SECONDS)
    monkeypatch.setattr(check, "time", mock.Mock(perf_counter=iter([0, 2] * 4 + [0, 1] * 4).__next__))
    assert "8000.0 ms where the PyTorch reference took 4000.0" in prompt(model)
    assert prompt(model, engine="cuda") is None
    monkeypatch.setattr(check.SelfCheck, "_faults", lambda self: iter(["results differ"]))
    with pytest.raises(MoDError, match="results differ"):
        prompt(build(target), engine="cuda")


@contextmanager
def variants():
    """The kernels that a self-check launches, and those that anything else does before one has. A kernel is compiled
    anew for each set of constants, dtypes and missing arguments."""
    from triton.runtime.jit import JITFunction

    checking, tried, untried = [], set(), []
    run, verdict = JITFunction.run, check.SelfCheck.verdict

    def launch(kernel, *args, **options):
        given = zip(kernel.params, args, strict=True)
        key = kernel.__name__, *(a if p.is_constexpr else getattr(a, "dtype", type(a)) for p, a in given)
        if checking:
            tried.add(key)
        elif key not in tried:
            untried.append(key)
        return run(kernel, *args, **options)

    def checked(self):
        checking.append(self)
        try:
            return verdict(self)
        finally:
            checking.pop()

    with mock.patch.object(JITFunction, "run", launch), mock.patch.object(check.SelfCheck, "verdict", checked):
        yield tried, untried


def test_right_kernels_pass_and_none_runs_untried(target):
    model = build(target, prompt_budget=0.6, prompt_tail=2)
    ids, mask = torch.tensor([TEXT[:6]] * 3, device=target.device), mask_of("xxxxxx", "...xxx", "xxxxxx")
    with variants() as (tried, untried):
        model.generate(ids, attention_mask=mask.to(target.device), max_new_tokens=2, trace=(trace := Trace()))
        assert (trace.fallback, two_budgets(model)) == (None, None)
        assert request(build(target, budget=1.0), new=2) is None
        model.model.prompt_table.capacities[:, 1] = 0
        assert prompt(model.half(), 100, budget=1.0, prompt_length=100, use_cache=False) is None
        assert skim(model) is None
    assert tried
    assert not untried
