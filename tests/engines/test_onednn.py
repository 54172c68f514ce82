"""The path for AMX and AVX-512 BF16, forced: PyTorch multiplies bfloat16 on any processor."""

import _thread
import copy
import ctypes
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import tiny
import torch

from hf_mod.engines.cpu import launch, onednn
from hf_mod.engines.cpu.integer_kernels import int16_kernel
from hf_mod.model.trace import Trace

pytestmark = pytest.mark.usefixtures("no_grad")

MATMUL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)
IDS = tiny.token_ids(1, 300)


@pytest.fixture(autouse=True)
def capable(monkeypatch, tmp_path):
    """A processor that reports the instructions, with a small trial and no verdict yet."""
    if launch._parallel is None or not int16_kernel():
        pytest.skip("The path needs PyTorch's OpenMP pool and AVX2.")
    changes = {"HAS_INSTRUCTIONS": True, "NARROWEST": 1, "TRIAL_OUTPUTS": 40, "TRIAL_INPUTS": 72, "TURNS": 2}
    changes |= {"_chosen": cache(onednn._chosen.__wrapped__), "_verdict_file": lambda threads: tmp_path / "verdict"}
    for name, value in changes.items():
        monkeypatch.setattr(onednn, name, value)
    onednn._kernel()
    calls = onednn.calls.copy()
    yield
    onednn.calls[:] = calls
    torch.set_num_threads(1)


@pytest.fixture
def forced(tmp_path):
    (tmp_path / "verdict").write_text("faster")


@pytest.fixture
def replace_matmul():
    """Puts `function(real, *tensors)` in the place of PyTorch's matmul."""
    real, held = MATMUL(int(onednn.calls["matmul"][0])), []

    def replace(function):
        held.append(MATMUL(lambda *tensors: function(real, *tensors)))
        onednn.calls["matmul"] = ctypes.cast(held[-1], ctypes.c_void_p).value

    return replace


@pytest.fixture
def matmuls(replace_matmul):
    seen = []
    replace_matmul(lambda real, *tensors: seen.append(tensors) or real(*tensors))
    return seen


def on_engine(name="llama", dtype=torch.bfloat16, **sizes):
    model = tiny.wrap(tiny.dense(name, dtype=dtype, **sizes), preset="retrofit")
    model.set_engine("cpu")
    return model


def logits(model, ids=IDS, **options):
    with torch.no_grad():
        return model(ids, use_cache=False, unrounded_logits=True, **options).logits


@pytest.mark.parametrize(("name", "threads", "width"), [("llama-biased", 1, 37), ("phi3", 2, 48), ("llama", 3, 1700)])
def test_it_loses_less_than_pytorch_does_in_bfloat16(forced, matmuls, name, threads, width):
    torch.set_num_threads(threads)
    model, ids, trace = on_engine(name, intermediate_size=width), tiny.token_ids(2, 350), Trace()
    ours = logits(model, ids, trace=trace)
    decisions = trace.reports()[0].decisions
    assert matmuls
    assert 0 < decisions.float().mean() < 1
    torch.set_num_threads(1)
    model.set_engine("torch")
    stock, exact = (logits(each, ids, replay=decisions) for each in (model, copy.deepcopy(model).double()))
    assert (ours - exact).norm() < (stock - exact).norm() < 0.05 * exact.norm()


def test_activations_are_rounded_as_pytorch_rounds_them():
    x = torch.randn(128, 1, generator=torch.Generator().manual_seed(0))
    x[:4, 0] = torch.tensor([1 + 2**-8, -1 - 3 * 2**-8, torch.inf, 3.4e38])
    x.view(torch.int32)[4:6, 0] = torch.tensor([-1, 0x7F800001])  # NaNs that plain rounding would lose
    onednn._seconds(onednn._kernel(), x, torch.ones(1, 1, dtype=torch.bfloat16), y := torch.empty_like(x))
    torch.testing.assert_close(y, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_other_dtypes_few_rows_and_other_processors_keep_their_kernels(forced, matmuls, monkeypatch):
    logits(on_engine(dtype=torch.float32))
    logits(on_engine(dtype=torch.float16))
    logits(on_engine("gpt2"))
    few = logits(on_engine(), IDS[:, :127])
    monkeypatch.setattr(onednn, "HAS_INSTRUCTIONS", False)
    logits(model := on_engine())
    assert torch.equal(few, logits(model, IDS[:, :127]))
    assert not matmuls


def test_question_routing_and_the_runtime_take_it(forced, matmuls):
    model = tiny.skimming(engine="cpu").bfloat16()
    alone = model.generate(IDS, max_new_tokens=2, do_sample=False)[0, IDS.shape[1] :].tolist()
    assert matmuls
    matmuls.clear()
    model.generation_config.update(max_new_tokens=2, do_sample=False)
    (result,) = model.generate_batch(IDS.tolist(), model.generation_config).values()
    assert matmuls
    assert result.generated_tokens == alone


def test_python_threads_and_ctrl_c_change_no_bit(forced, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    torch.set_num_threads(2)
    expected = logits(model := on_engine())
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(logits, [model] * 4))

    def until_interrupted():
        threading.Timer(0.02, _thread.interrupt_main).start()
        for _ in range(1000):
            logits(model)

    with pytest.raises(KeyboardInterrupt):
        until_interrupted()
    assert torch.equal(logits(model), expected)


def test_an_exception_in_pytorch_surfaces_and_spoils_no_later_pass(forced, replace_matmul):
    expected, turns = logits(model := on_engine()), itertools.count()
    replace_matmul(lambda real, y, x, w: real(y, x, x if next(turns) == 5 else w))  # the shapes do not fit
    with pytest.raises(RuntimeError, match="bfloat16 matmul failed"):
        logits(model)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("matmul", "seconds", "verdict"),
    [
        (lambda real, *tensors: real(*tensors), 0.5, "faster"),
        (lambda real, *tensors: real(*tensors), 0.9, "slower"),
        (lambda real, y, x, w: ctypes.CDLL(torch._C.__file__).aoti_torch_zero_(ctypes.c_void_p(y)), 0.5, "wrong"),
        (lambda real, *tensors: 1, 0.5, None),
    ],
)
def test_the_trial_takes_only_a_right_and_clearly_faster_matmul(
    replace_matmul, monkeypatch, tmp_path, matmul, seconds, verdict
):
    now = [0.0]
    monkeypatch.setattr(onednn, "perf_counter", lambda: now[0])
    run, durations = launch.launch, itertools.cycle([1.0, seconds])  # the engine's kernel, and then oneDNN's

    def timed(*arguments):
        run(*arguments)
        timed.jobs = run.jobs
        now[0] += next(durations)

    monkeypatch.setattr(launch, "launch", timed)
    replace_matmul(matmul)
    assert onednn._chosen(1) == (onednn._kernel() if verdict == "faster" else 0)
    assert [file.read_text() for file in tmp_path.glob("verdict")] == ([verdict] if verdict else [])


def test_a_verdict_holds_for_later_processes_unless_it_is_damaged_or_cannot_be_kept(monkeypatch, tmp_path):
    verdicts, new_process = iter(["faster", "slower", "faster"]), onednn._chosen.__wrapped__
    monkeypatch.setattr(onednn, "trial", lambda: next(verdicts))
    assert new_process(1) == new_process(1) == onednn._kernel()
    (tmp_path / "verdict").write_text("fas")
    assert new_process(1) == new_process(1) == 0
    monkeypatch.setattr(onednn, "_verdict_file", lambda threads: tmp_path / "verdict" / "below a file")
    assert new_process(1) == 0
