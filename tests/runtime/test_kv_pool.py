"""How large the pool is, and when it takes memory."""

import psutil
import pytest
import tiny
import torch
from alone import by_itself, request, result, run

from hf_mod import MoDError
from hf_mod.runtime import kv_pool, memory_limit
from hf_mod.runtime.runtime import Runtime

MODEL, CPU = tiny.routed(), torch.device("cpu")
TOKEN = 2 * tiny.DEPTH * 2 * 8 * 4  # bytes: K and V, layers, heads, head size, float32
TEXT = tiny.token_ids(1, 300)[0].tolist()


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/jobs/this", "jobs", "memory.max", "anon 3000\nfile 900000\nfile_mapped 1000\n"),
        ("0::/not/in/view", "", "memory.max", "anon 4000\n"),
        ("5:cpu:/\n4:memory:/jobs", "memory/jobs", "memory.limit_in_bytes", "total_rss 4000\ntotal_cache 900000\n"),
    ],
)
def test_a_cgroups_limit_counts_wherever_above_the_process_it_is(line, folder, limit, stat, tmp_path, monkeypatch):
    for each in folder, "jobs/this":
        (tmp_path / each).mkdir(parents=True, exist_ok=True)
    files = {
        "own": line,
        "jobs/this/memory.max": "max\n",
        f"{folder}/{limit}": "1000000\n",
        f"{folder}/memory.stat": stat,
    }
    for name, text in files.items():
        (tmp_path / name.lstrip("/")).write_text(text)
    monkeypatch.setattr(memory_limit, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory_limit, "OWN_CGROUPS", tmp_path / "own")
    assert memory_limit.available_bytes(CPU) == 996_000


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux enforces the limit.")
def test_the_limit_on_address_space_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (256 << 20), before[1]))
    try:
        assert memory_limit.available_bytes(CPU) == pytest.approx(256 << 20, rel=0.1)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def test_the_default_is_cut_to_the_memory_and_a_size_past_it_is_refused(monkeypatch):
    monkeypatch.setattr(kv_pool, "available_bytes", lambda device: 640 * TOKEN)
    assert (Runtime(MODEL).max_tokens, Runtime(MODEL, cache_tokens=640).max_tokens) == (320, 640)
    with pytest.raises(MoDError, match="640 tokens at most"):
        Runtime(MODEL, cache_tokens=641)


def test_a_pool_takes_memory_only_as_it_is_used():
    run(small := Runtime(MODEL), request(small, TEXT, 2))
    before, runtime = psutil.Process().memory_info().rss, Runtime(MODEL, cache_tokens=(400 << 20) // TOKEN)
    run(runtime, request(runtime, TEXT, 2))
    assert psutil.Process().memory_info().rss - before < 200 << 20  # in huge pages, each head takes one


def test_a_pool_that_cannot_grow_fails_only_what_does_not_fit(monkeypatch):
    def grown(old, axis, size, grow=kv_pool._grown):
        if size > 128:
            raise RuntimeError("can't allocate memory")
        return grow(old, axis, size)

    monkeypatch.setattr(kv_pool, "_grown", grown)
    runtime, prompts = Runtime(MODEL), [TEXT[:12], TEXT[20:50], TEXT[100:160], TEXT[200:260]]
    large, others = request(runtime, TEXT, 1), [request(runtime, ids, 8) for ids in prompts]
    run(runtime, others[0], large, *others[1:])
    assert type(large.error) is MemoryError
    assert list(map(result, others)) == [by_itself(MODEL, ids, 8) for ids in prompts]
