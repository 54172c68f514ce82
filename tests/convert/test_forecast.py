"""What a job says that it will need, before it loads a weight."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from hf_mod.calibration import forecast, sampling
from hf_mod.calibration.workspace import Workspace
from hf_mod.convert import convert
from hf_mod.terminal import progress

EXPECT = r"Expect about ([\d.]+) .B of memory, ([\d.]+) .B of disk \(.* for the result\), and [\d.]+ (s|min|h)\."


@pytest.fixture
def large(tmp_path):
    """The config of an 8B model, without weights."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, dtype="bfloat16", **sizes).save_pretrained(tmp_path / "large")
    return tmp_path / "large"


def test_a_dry_run_needs_only_a_config_and_writes_nothing(run, large, monkeypatch):
    monkeypatch.setattr(forecast, "_capacity", lambda device: 1e12)
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=1e12))
    result = run("convert", large, large.parent / "out", "--prompt-budget", 0.625, "--dry-run")
    memory, disk, _ = re.search(EXPECT, result.err).groups()
    assert (result.status, list(large.parent.iterdir())) == (0, [large])
    assert (32 < float(memory) < 55, 16 < float(disk) < 25) == (True, True)


def test_what_cannot_fit_is_refused_before_any_weight_is_read(run, large, converted, monkeypatch):
    monkeypatch.setattr(forecast, "_capacity", lambda device: 16e9)
    assert "and there is 16.0 GB. Try --dtype" in run("convert", large, large.parent / "out").err
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=1000))
    assert "of disk, and" in run("convert", large, large.parent / "out", "--no-calibrate").err
    assert "of disk, and" in run("finetune", converted, large.parent / "out").err
    assert list(large.parent.iterdir()) == [large]


def test_fine_tuning_expects_more_of_a_longer_run(run, converted, tmp_path):
    results = [
        run("finetune", converted, tmp_path / "out", "--dry-run", *more) for more in ([], ["--max-minutes", 600])
    ]
    assert [re.search(EXPECT, result.err)[3] == "h" for result in results] == [False, True]
    assert not list(tmp_path.iterdir())


def test_keeping_less_on_disk_changes_no_weight(source, text, tmp_path, monkeypatch):
    saved, save = [], Workspace.save
    monkeypatch.setattr(Workspace, "save", lambda self, key, *rest: saved.append(key) or save(self, key, *rest))
    for name, most in ("all", 1e9), ("some", 1):
        saved.clear()
        monkeypatch.setattr(sampling, "MOST_SPILLED", most)
        convert(source, tmp_path / name, data=text, tokens=1024, mix=0)
    assert [key for key in saved if key.startswith("dense-")] == ["dense-0", "dense-4", "dense-8"]
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("all", "some")))


def test_the_time_left_covers_the_later_phases_at_the_true_pace(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.counting_down([("Skipped", 0), ("First", 600), ("Second", 1800)]):
        for name, steps in ("First", 10), ("Second", 30):
            for _ in progress.track(range(steps), name):
                clock.now += 120  # twice what was expected
    left = dict(re.findall(r"(\w+ \d+)/\d+ (\d+) min left", capsys.readouterr().err))
    assert 55 <= int(left["First 9"]) <= 62
    assert int(left["Second 25"]) == 10
