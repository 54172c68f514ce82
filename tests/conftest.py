"""Settings and fixtures for every test. pytest puts this folder on the path, so any test can `import tiny`."""

import gc
import json
import os
import random
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from commands import python_path, start_command
from filelock import FileLock
from hypothesis import settings

from hf_mod.cli import main
from hf_mod.convert import convert
from hf_mod.engines.cpu import compiler

torch.set_num_threads(1)  # the models are tiny, and pytest-xdist gives each core a worker
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, whose idle threads would spin
os.environ["PYTHONPATH"] = python_path(Path(__file__).with_name("startup"))
os.fsync = lambda descriptor: None  # no test cuts the power, and each checkpoint has some sixty files to wait for

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _sparing_meta(fill):
    """The meta device has no values to draw, but PyTorch takes a millisecond of Python to find that out."""
    return lambda tensor, *args, **options: tensor if tensor.is_meta else fill(tensor, *args, **options)


torch.Tensor.normal_, torch.Tensor.uniform_ = map(_sparing_meta, (torch.Tensor.normal_, torch.Tensor.uniform_))


@pytest.fixture(autouse=True)
def young_garbage_only():
    """A full collection would go through every imported module, which takes longer than most tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """A worker that needs a kernel which another is compiling waits for it, and then finds it in the cache."""
    shared, through_cache = tmp_path_factory.getbasetemp().parent, compiler._through_cache

    def in_turn(function, *arguments):
        with FileLock(shared / f"{function.__qualname__}.lock"):
            return through_cache(function, *arguments)

    if "PYTEST_XDIST_WORKER" in os.environ:
        compiler._through_cache = in_turn


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Random characters. To a byte-level model, prose is so many equal spaces that no threshold can be exact."""
    file = tmp_path_factory.mktemp("text") / "docs.txt"
    file.write_text("".join(map(chr, random.Random(0).choices(range(32, 127), k=60_000))), "utf-8")
    return file


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Questions in capitals, and answers in three small letters."""
    file, draw = tmp_path_factory.mktemp("text") / "chats.jsonl", random.Random(0)

    def turn(role, letters):
        return {"role": role, "content": "".join(draw.choices(letters, k=draw.randint(3, 25)))}

    rows = ({"messages": [turn("user", "ABCDEFGHIJKLMNOP"), turn("assistant", "abc")]} for _ in range(200))
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.save_dense(tmp_path_factory.mktemp("models") / "dense", max_position_embeddings=128)


@pytest.fixture(scope="session")
def converted(source, text):
    convert(source, source.parent / "routed", data=text, budget=0.75)
    return source.parent / "routed"


@pytest.fixture(scope="session")
def routes_prompts(tmp_path_factory):
    """`tiny.prompts_alone()` as a checkpoint."""
    return tiny.save(tmp_path_factory.mktemp("prompts") / "small", tiny.prompts_alone())


@pytest.fixture
def quick_question_routing(monkeypatch):
    """Conversion fits it on a few requests, and its check passes a random model."""
    for name in "ASKED", "UNANSWERED", "OTHERS":
        monkeypatch.setattr(f"hf_mod.calibration.synthetic.long_prompts.{name}", 2)
    for name, value in {"ANSWER_TOKENS": 2, "FEWEST_RIGHT": 0, "LEAST_SKIMMED": 0, "LEAST_KEPT": 0}.items():
        monkeypatch.setattr(f"hf_mod.calibration.question_check.{name}", value)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("There is no chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def run(capsys):
    """Runs `hf-mod` in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture
def start_server(tmp_path):
    """Starts `hf-mod serve` with these arguments on a free port, and returns its address."""
    log, processes = tmp_path / "server.log", []

    def start(*arguments):
        log.touch()
        processes.append(start_command(log, "serve", *arguments, "--port", 0))
        while not (found := re.search(r"http://127\.0\.0\.1:\d+/v1", log.read_text())):
            assert processes[-1].is_alive(), log.read_text()
            time.sleep(0.1)
        return found[0]

    yield start
    for process in processes:
        process.terminate()
        process.join(30)
        assert process.exitcode == 0
        assert "Traceback" not in log.read_text()
