"""What is particular to the CPU engine: when it stands aside, threads, forks, other processors, and its cache."""

import copy
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from commands import python_path
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import hf_mod
from hf_mod import MoDError
from hf_mod.engines.cpu import angles, forward, launch
from hf_mod.engines.plan import Matrix
from hf_mod.model.trace import Trace

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tiny.token_ids(2, 24)


def run(model, ids=IDS, **options):
    """The logits of a prompt and then of single steps, and the trace."""
    trace = Trace()
    output = model(ids[:, :-3], trace=trace, **options)
    steps = [model(token, cache=output.cache, trace=trace, **options).logits for token in ids[:, -3:].split(1, 1)]
    return torch.cat([output.logits, *steps], 1), trace


def wide(dtype=torch.float32):
    return tiny.wrap(tiny.dense(hidden_size=128, intermediate_size=300, num_hidden_layers=2, dtype=dtype))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def doubled(module, inputs, output):
    return 2 * output


def prune(layer, route):
    """Slices keep a weight's address and strides."""
    mlp = layer.mlp
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.gate_proj.weight[:24], mlp.up_proj.weight[:24]
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, :24]


# Each change, and words of the reason for the PyTorch reference. None if the engine goes on.
CHANGES = {
    "hook on a projection": (lambda layer, route: layer.mlp.up_proj.register_forward_hook(doubled), "hook"),
    "hook on a bypass": (lambda layer, route: route.bypass.register_forward_hook(doubled), "hook"),
    "replaced forward": (lambda layer, route: setattr(layer.mlp, "forward", torch.tanh), "forward"),
    "replaced module": (lambda layer, route: setattr(layer, "mlp", torch.nn.Linear(32, 32).eval()), "own MLP"),
    "other activation": (lambda layer, route: setattr(layer.mlp, "act_fn", torch.nn.Tanh().eval()), "Tanh"),
    "pruned": (prune, "size differs"),
    "other norm": (lambda layer, route: setattr(layer, "input_layernorm", torch.nn.LayerNorm(32).eval()), "own norm"),
    "attention scale": (lambda layer, route: setattr(layer.self_attn, "scaling", 2.0), None),
    "new attribute": (lambda layer, route: setattr(layer.self_attn, "use_rope", False), None),
    "config's epsilon": (lambda layer, route: setattr(layer.self_attn.config, "rms_norm_eps", 1.0), "epsilon"),
    "no bypass": (lambda layer, route: setattr(route, "bypass", None), None),
    "new storage": (lambda layer, route: setattr(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight), None),
    "new layer": (lambda layer, route: setattr(layer.mlp, "up_proj", torch.nn.Linear(32, 48).eval()), None),
    "transposed in place": (lambda layer, route: layer.self_attn.o_proj.weight.t_(), None),
    "weight changed in place": (lambda layer, route: layer.self_attn.v_proj.weight.neg_(), None),
    "router changed in place": (lambda layer, route: route.router.bias.sub_(1), None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_pass_takes_effect(change):
    model, (make, reason) = tiny.routed(), CHANGES[change]
    before, trace = run(model)
    assert (trace.engine, trace.fallback) == ("cpu", None)
    make(model.model.backbone.layers[1], model.model.routes["mlp_1"])
    after, trace = run(model)
    assert not torch.allclose(after, before, atol=1e-2)
    torch.testing.assert_close(after, run(model, engine="torch")[0], atol=1e-4, rtol=1e-4)
    assert trace.engine == ("torch" if reason else "cpu")
    if reason:
        assert reason in trace.fallback
        with pytest.raises(MoDError, match=reason):
            model(IDS, engine="cpu")


def test_a_hook_that_comes_in_the_middle_of_generate_is_called():
    model, trace, calls = tiny.routed(), Trace(), []

    def add_hook(ids, scores):
        if ids.shape[1] == IDS.shape[1] + 2:
            model.model.routes["mlp_1"].router.register_forward_hook(lambda *_: calls.append(1))
        return scores

    model.generate(IDS, max_new_tokens=5, min_new_tokens=5, logits_processor=[add_hook], trace=trace)
    assert [each.engine for each in trace.passes] == ["cpu"] * 3 + ["torch"] * 2
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (torch.enable_grad, "gradients"),
        (lambda: FlopCounterMode(display=False), "dispatch mode"),
        (lambda: torch.autocast("cpu"), "autocast"),
    ],
)
def test_it_stands_aside_for_what_only_pytorch_honours(context, reason):
    with context():
        trace = run(tiny.routed())[1]
    assert trace.engine == "torch"
    assert reason in trace.fallback


def test_a_norm_with_an_epsilon_of_its_own_is_left_to_the_reference():
    model = tiny.routed()
    run(model)
    model.model.backbone.norm.variance_epsilon = 1.0
    assert "epsilon" in run(model)[1].fallback


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("llama", "mlp.down_proj.weight"), ("llama-biased", "mlp.up_proj.bias"), ("phi3", "self_attn.qkv_proj.weight")],
)
def test_a_tensor_of_another_size_is_never_read(name, tensor):
    model = tiny.routed(name)
    model(IDS, engine="cpu")
    parameter = model.model.backbone.layers[0].get_parameter(tensor)
    parameter.data = parameter[:8]
    with pytest.raises(MoDError, match="size differs"):
        model(IDS, engine="cpu")


def test_a_cache_of_another_batch_is_refused():
    model = tiny.routed()
    with pytest.raises(MoDError, match="cache holds keys of shape"):
        model(IDS[:1, :1], cache=model(IDS).cache)


def test_dropped_keys_of_another_batch_are_refused():
    model = tiny.routed(preset="paper", routed_layers=[0, 1, 2, 3])
    with pytest.raises(MoDError, match="holds 2 sequences"):
        model(IDS[:1, :1], cache=model(IDS).cache)


@pytest.mark.parametrize("preset", ["retrofit", "paper"])
def test_an_interrupted_pass_leaves_the_cache_as_it_was(preset, monkeypatch):
    model, ids = tiny.routed(preset=preset), tiny.token_ids(1, 100)
    cache, turns = model(ids[:, :10]).cache, iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):  # noqa: PT012
        patch.setattr(forward, "launch", lambda *arguments: (next(turns), launch.launch(*arguments)))
        model(ids[:, 10:], cache=cache)
    torch.testing.assert_close(model(ids[:, 10:], cache=cache).logits, model(ids).logits[:, 10:], atol=1e-4, rtol=1e-4)
    cache.layers[2].crop(-50)
    with pytest.raises(MoDError, match="different numbers of tokens"):
        model(ids[:, :1], cache=cache)


def test_a_hook_on_the_head_alone_leaves_the_layers_on_the_engine():
    model = tiny.routed(dtype=torch.bfloat16)
    before = run(model)[0]
    model.lm_head.register_forward_hook(doubled)
    after, trace = run(model)
    assert trace.engine == "cpu"
    assert (after - 2 * before).norm() < 0.02 * after.norm()


def test_an_adapter_is_used_and_the_engine_returns_once_it_is_merged():
    model = tiny.routed()
    run(model)
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)).eval()
    logits, trace = run(adapted, budget=1.0)
    assert (trace.engine, "adapter" in trace.fallback) == ("torch", True)
    merged, trace = run(adapted.merge_and_unload(), budget=1.0)
    assert trace.engine == "cpu"
    torch.testing.assert_close(merged, logits, atol=1e-4, rtol=1e-4)


def test_a_model_that_has_run_can_be_copied_cast_and_freed():
    model = tiny.routed()
    with torch.inference_mode():
        expected = run(model)[0]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    twin.model.backbone.layers[0].mlp.up_proj.weight.zero_()
    assert not torch.equal(run(twin)[0], expected)
    assert torch.equal(run(model)[0], expected)
    storage = weakref.ref(model.model.backbone.layers[0].mlp.up_proj.weight.untyped_storage())
    model.half()
    assert storage() is None
    assert run(model)[1].engine == "cpu"
    decoder = weakref.ref(model.model)
    del model
    assert decoder() is None


def test_a_skipped_unit_is_not_computed():
    model = tiny.routed()
    model.model.routes["mlp_1"].router.bias.fill_(-100)
    cache = model(IDS).cache
    model.model.backbone.layers[1].mlp.up_proj.weight.fill_(torch.nan)
    assert model(IDS[:, :1], cache=cache, engine="cpu").logits.isfinite().all()
    assert model(IDS[:, :1], cache=cache, engine="cpu", budget=1.0).logits.isnan().all()


def test_generate_is_given_unrounded_logits():
    model = tiny.routed(dtype=torch.bfloat16)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["kv_dtype"] = "float32"
    ids = IDS[:, :12]  # few enough to be multiplied in float32
    ours, exact = (each.generate(ids, **options).logits for each in (model, copy.deepcopy(model).double()))
    torch.testing.assert_close(ours, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 4.0}], ids=str)
def test_angles_that_are_made_ahead_are_each_steps_own(rope, monkeypatch):
    monkeypatch.setattr(angles, "AHEAD", 4)
    model = tiny.wrap(
        tiny.dense(rope_parameters=rope | {"rope_theta": 100.0}, max_position_embeddings=IDS.shape[1] + 4)
    )
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (copy.deepcopy(model).generate(IDS, engine=name, **options).logits for name in ("cpu", "torch"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_token_does_not_depend_on_later_ones_through_any_scale():
    model, ids = wide(torch.bfloat16), tiny.token_ids(1, 100)
    other = torch.cat([ids[:, :70], ids[:, :30]], 1)
    first, second = (model(each, budget=1.0, unrounded_logits=True).logits[:, :70] for each in (ids, other))
    assert torch.equal(first, second)


@pytest.mark.parametrize("openmp", [True, False])
def test_any_number_of_threads_gives_the_same_bits(openmp, monkeypatch):
    model, ids = wide(torch.bfloat16), tiny.token_ids(1, 260)
    expected = run(model, ids, unrounded_logits=True)[0]
    monkeypatch.setattr(launch, "_parallel", launch._parallel if openmp else None)
    for count in (2, 5):
        with threads(count):
            assert torch.equal(run(model, ids, unrounded_logits=True)[0], expected)
            assert launch.launch.pool["joined"] == count


def test_several_python_threads_share_a_model():
    model, texts = wide(), tiny.token_ids(8, 40).split(1)
    expected = [run(model, ids)[0] for ids in texts]
    with threads(2), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda ids: run(model, ids, engine="cpu")[0]), texts))
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


def python(code, **environment):
    paths = python_path(Path(tiny.__file__).parent, Path(hf_mod.__file__).parent.parent)
    environment = os.environ | {"PYTHONPATH": paths} | environment
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


FORKED = """
import os, signal, tiny, torch
torch.set_num_threads(2)
torch.set_grad_enabled(False)
model, ids = tiny.routed(), tiny.token_ids(1, 20)
expected = model(ids, engine="cpu").logits.tolist()
if (child := os.fork()) == 0:
    signal.alarm(60)
    torch.ones(1 << 20).sum()  # PyTorch's own operators would wait for ever for the threads that the engine started
    os._exit(model(ids, engine="cpu").logits.tolist() != expected)
assert os.waitpid(child, 0)[1] == 0
print(expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_another_process_and_its_fork_give_the_same_bits_from_the_cached_code():
    expected = tiny.routed()(tiny.token_ids(1, 20), engine="cpu").logits.tolist()
    process = python(FORKED)
    assert process.stdout.strip() == str(expected)
    assert "Compiling" not in process.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_number_is_widened_exactly(dtype):
    weights = torch.from_numpy(np.arange(1 << 16).astype(np.uint16)).view(dtype)[:, None]
    ours = forward.matmul(Matrix(weights, None, 0, *weights.shape), torch.ones(1, 1))
    torch.testing.assert_close(ours, weights.float().T, atol=0, rtol=0, equal_nan=True)


# For a processor with no extensions, and with the package's folder as good as read-only.
ELSEWHERE = """
import numba.core.caching, torch
def refuse(self): raise OSError("read-only")
numba.core.caching.InTreeCacheLocator.ensure_cache_path = refuse
from hf_mod.engines.cpu import forward
from hf_mod.engines.cpu.kernels import tiles
from hf_mod.engines.plan import Matrix
assert tiles.LANES == 4
torch.manual_seed(0)
weight = torch.randn(101, 70).half()
weight[0, :3] = torch.tensor([6e-8, -6e-5, 65504])
for rows in (1, 7, 50):
    x = torch.randn(rows, 70)
    ours = forward.matmul(Matrix(weight, None, 0, 101, 70), x)
    torch.testing.assert_close(ours, x @ weight.float().T, atol=1e-4, rtol=1e-5)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache as Linux has it")
def test_the_first_compile_says_so_and_is_cached_for_the_user(tmp_path):
    process = python(ELSEWHERE, NUMBA_CPU_NAME="generic", XDG_CACHE_HOME=str(tmp_path), NUMBA_CACHE_DIR="")
    assert process.stderr.count("Compiling the CPU engine") == 1
    assert list(tmp_path.rglob("*by_output*.nbc"))
