"""What the CUDA engine promises beyond conformance, on a GPU and in Triton's interpreter."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import tiny
import torch
from cases import mask_of
from targets import GPU, INTERPRETER
from torch.overrides import TorchFunctionMode

from hf_mod.engines.cuda import engine
from hf_mod.model.trace import Trace

pytestmark = pytest.mark.usefixtures("no_grad")
everywhere = pytest.mark.parametrize("target", [INTERPRETER, GPU])
on_a_gpu = pytest.mark.parametrize("target", [GPU])


def build(target, layers=1, **routing):
    model = tiny.wrap(tiny.dense(num_hidden_layers=layers), **routing).to(target.device)
    model.set_engine("cuda")
    return model


def tokens(target, rows, length, seed=0):
    return tiny.token_ids(rows, length, seed).to(target.device)


def last_step(model, ids, **options):
    cache = model(ids[:, :-1], engine="torch").cache
    return model(ids[:, -1:], cache=cache, output_routing=True, **options)


def agree(ours, theirs):
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


class HostReads(TorchFunctionMode):
    """Notes each call that would wait for a GPU, except those with which the interpreter does a kernel's work."""

    READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}

    def __init__(self):
        super().__init__()
        self.seen, self.by_the_engine = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_globals["__name__"]
        if function.__name__ in self.READS and not caller.startswith(("triton", "interpreter")):
            self.seen.append(function.__name__)
            self.by_the_engine += caller.startswith("hf_mod.engines")
        return function(*args, **kwargs or {})


@contextmanager
def never_waiting(target):
    if target.device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with HostReads() as reads:
            yield
    finally:
        if target.device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert not reads.seen


@everywhere
@pytest.mark.parametrize("mask", [["xxxx"], ["xxxx", "..xx", ".xxx"]], ids=["one row", "padded"])
def test_a_step_of_generate_reads_nothing_on_the_host(target, mask):
    model, ids, trace = build(target), tokens(target, len(mask), 4), Trace()
    options = {"attention_mask": mask_of(*mask).to(target.device), "max_new_tokens": 3, "min_new_tokens": 3}
    forward, steps = model.forward, []

    def watched(*args, **kwargs):
        steps.append(kwargs["input_ids"].shape[1])
        if len(steps) < 3:  # the prompt, and the step that is captured
            return forward(*args, **kwargs)
        with never_waiting(target):
            return forward(*args, **kwargs)

    with mock.patch.object(model, "forward", mock.create_autospec(forward, side_effect=watched)):
        model.generate(ids, trace=trace, **options)
    assert (steps, trace.engine) == ([4, 1, 1], "cuda")


@everywhere
@pytest.mark.parametrize(("length", "counts"), [(9, 0), (20, 2)])
def test_a_prompt_reads_at_most_one_count_for_each_unit(target, length, counts):
    model, ids = build(target), tokens(target, 1, length)
    model(ids)  # with any self-check
    with HostReads() as reads:
        model(ids)
    assert [name for name in reads.seen if name != "tolist"] == ["__int__"] * counts
    assert reads.seen.count("tolist") == 3  # once for the pass: the range of the ids, and the budget's table


@everywhere
@pytest.mark.parametrize("length", [9, 20])
def test_closed_units_share_one_count_and_compute_nothing_for_the_prompt(target, length):
    model, ids = build(target, 2, prompt_budget=0.6, prompt_tail=2, budget=1.0), tokens(target, 1, length)
    model.model.prompt_table.capacities.zero_()
    report = model(ids, prompt_length=length, output_routing=True).routing
    assert report.decisions.sum() == 4 * 3
    assert torch.equal(report.executed_flops, report.flops)
    with HostReads() as reads:
        model(ids, prompt_length=length)
    assert reads.by_the_engine == 1


@everywhere
def test_the_report_has_the_flops_that_were_executed(target):
    model, costs = build(target), build(target).model.costs
    short, long = (model(tokens(target, 1, length), output_routing=True).routing for length in (9, 20))
    assert torch.equal(short.executed_flops, short.dense_flops + 2 * (costs.router + costs.bypass))
    assert torch.equal(long.executed_flops, long.flops)
    assert short.budget < 1
    ids, table = tokens(target, 2, 4), model.model.budget_table
    scores = last_step(model, ids, engine="torch").routing.scores[0]
    table.thresholds[:, 0], table.thresholds[:, 1] = scores.mean(), 100  # one row attends, and none runs the MLP
    two = last_step(model, ids).routing
    assert sorted((two.executed_flops - two.flops)[:, 0].tolist()) == [costs.bypass, 2 * costs.query]


@everywhere
def test_one_graph_serves_every_budget_and_cache_and_keeps_its_routes(target):
    from hf_mod.engines.cuda.step import Step

    model, outputs, trace = build(target, layers=2), [], Trace()
    cases = [(0.5, 4), (0.9, 150), (0.96, 3)]
    with mock.patch.object(Step, "__init__", autospec=True, side_effect=Step.__init__) as made:
        for budget, length in cases:
            outputs.append(last_step(model, tokens(target, 1, length), budget=budget, trace=trace))
    assert made.call_count == 1
    for (budget, length), ours, report in zip(cases, outputs, trace.reports(), strict=True):
        theirs = last_step(model, tokens(target, 1, length), budget=budget, engine="torch")
        agree(ours, theirs)
        torch.testing.assert_close(report.margins, theirs.routing.margins, atol=1e-4, rtol=1e-4, equal_nan=True)


@everywhere
def test_changed_weights_and_thresholds_are_noticed(target):
    model, ids = build(target), tokens(target, 1, 4)
    mlp, cache = model.model.backbone.layers[0].mlp, model(ids, engine="torch").cache
    changes = [
        lambda: model.model.budget_table.thresholds.fill_(100),
        lambda: model.model.routes["mlp_0"].bypass.up.weight.data.mul_(2),
        lambda: model.model.budget_table.thresholds.fill_(-100),
        lambda: setattr(mlp.down_proj.weight, "data", 2 * mlp.down_proj.weight),
    ]
    before = 0
    for change in changes:
        change()
        ours = model(ids[:, :1], cache=cache)
        cache.crop(-1)
        agree(ours, model(ids[:, :1], cache=cache, engine="torch"))
        cache.crop(-1)
        assert (ours.logits - before).abs().max() > 0.01
        before = ours.logits


@everywhere
def test_packed_documents_and_units_that_no_token_runs(target):
    model, ids = build(target), tokens(target, 2, 14)
    positions = torch.tensor([[*range(5), *range(8), 0]], device=target.device)
    nobody = torch.zeros(2, 2, 14, dtype=torch.bool, device=target.device)
    for options in ({"position_ids": positions}, {"replay": ~nobody}, {"replay": nobody}):
        agree(model(ids, **options), model(ids, engine="torch", **options))


@everywhere
def test_one_unit_by_itself(target):
    decoder = build(target, prompt_budget=0.6).model
    batch, settings = decoder.batch(tokens(target, 1, 12)), decoder.settings(0.75)
    x = decoder.embed(batch)
    for (unit, setting), prompt in itertools.product(settings.items(), [None, batch.order < 9]):
        results = []
        for decoder.engine in ("cuda", "torch"):
            after, decision = decoder.run_unit(unit, x, batch, setting, prompt)
            results.append((after, decision.margin, decision.keep))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("capability", "triton", "reason"),
    [((7, 5), None, "8.0 or later"), ((9, 0), None, "not installed"), ((8, 0), mock.Mock(__version__="3.5.1"), "3.6")],
)
def test_old_devices_and_a_missing_triton_are_reasons(capability, triton, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton", triton)
    assert reason in engine._unavailable.__wrapped__(torch.device("cuda"))


@everywhere
def test_moving_a_model_frees_what_its_graph_held(target):
    from hf_mod.engines.plan import checked_plan

    model = build(target)
    last_step(model, tokens(target, 1, 3))
    (step,) = map(weakref.ref, checked_plan(model.model).derived["cuda"].steps.values())
    gc.disable()
    try:
        model.half()
        assert step() is None
    finally:
        gc.enable()


@on_a_gpu
def test_threads_on_their_own_streams_share_a_model(target):
    model = build(target, layers=4)

    def generate(seed, name="cuda"):
        with torch.cuda.stream(torch.cuda.Stream()):
            ids = tokens(target, 1 + seed % 3, 5 + seed, seed)
            return model.generate(ids, max_new_tokens=20, budget=0.6 + seed / 40, engine=name).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(12))) == [generate(seed, "torch") for seed in range(12)]


@on_a_gpu
def test_the_step_that_runs_ahead_leaves_no_mark(target):
    model, ids, trace = build(target, layers=2), tokens(target, 1, 5), Trace()
    new = model.generate(ids, max_new_tokens=8, engine="torch")[0, 5:].tolist()
    output = model.generate(ids, max_new_tokens=20, eos_token_id=new[3], trace=trace, return_dict_in_generate=True)
    length = new.index(new[3]) + 1
    assert output.sequences[0, 5:].tolist() == new[:length]
    assert (len(trace.passes), output.cache.get_seq_length()) == (length, 4 + length)


@on_a_gpu
@pytest.mark.parametrize("budget", [0.6, 1.0])
def test_llama_3_sized_heads_over_a_long_text(target, budget):
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 3000, "max_position_embeddings": 4096}
    dense = tiny.dense(num_hidden_layers=2, **sizes)
    for weight in dense.parameters():
        weight.mul_((tiny.WIDTH / 1024) ** 0.5 if weight.ndim == 2 else 1)
    model, ids, cache, reference = tiny.wrap(dense.half()).cuda(), tokens(target, 2, 2203), None, None
    for piece in ids.split([2100, 100, 1, 1, 1], 1):
        ours = model(piece, cache=cache, budget=budget, engine="cuda", output_routing=True)
        theirs = model(piece, cache=reference, budget=budget, engine="torch", replay=ours.routing.decisions)
        cache, reference = ours.cache, theirs.cache
        assert ((ours.logits - theirs.logits).float().norm(dim=2) / theirs.logits.float().norm(dim=2)).max() < 0.01
