"""Reading a fine-tuning run, and starting one in other processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

CONFIGS = Path(__file__).parents[2] / "finetune" / "configs"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(folder / "model.safetensors")


def same_curve(one, other, rel=2e-3):
    for ours, theirs in zip(history(one), history(other), strict=True):
        assert ours == pytest.approx(theirs, rel=rel, abs=1e-6)


def same_result(one, other, start, tolerance=0.02):
    """Both runs moved the weights from `start`, and by nearly the same."""
    ours, theirs, before = weights(one), weights(other), weights(start)
    for part in ("routes", "backbone"):
        names = [name for name in before if part in name]
        moved = sum((ours[name] - before[name]).square().sum() for name in names)
        apart = sum((ours[name] - theirs[name]).square().sum() for name in names)
        assert moved > 0 or part == "backbone"
        assert apart <= tolerance**2 * moved


def launch_command(config, *arguments):
    """Two processes on the CPU, through `accelerate launch` and one of the configs that ship."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = "-m", "accelerate.commands.accelerate_cli", "launch", "--config_file", CONFIGS / config
    options = "--num_processes", 2, "--main_process_port", port, "--mixed_precision", "no"
    command = [sys.executable, *launcher, *options, "-m", "hf_mod.finetune", *arguments, "--device", "cpu"]
    return list(map(str, command))


def launch(config, *arguments):
    return subprocess.run(
        launch_command(config, *arguments), capture_output=True, text=True, env=ENVIRONMENT, timeout=600
    )
