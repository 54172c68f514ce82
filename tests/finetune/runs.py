"""Reading a fine-tuning run, and starting one in other processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commands import start
from safetensors.torch import load_file

from hf_mod.cli import main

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


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def launch_command(config, *arguments):
    """Two processes on the CPU, through `accelerate launch` and one of the configs that ship."""
    launcher = "-m", "accelerate.commands.accelerate_cli", "launch", "--config_file", CONFIGS / config
    options = "--num_processes", 2, "--main_process_port", _free_port(), "--mixed_precision", "no"
    command = [sys.executable, *launcher, *options, "-m", "hf_mod.finetune", *arguments, "--device", "cpu"]
    return list(map(str, command))


def launch(config, *arguments):
    """What the run printed."""
    result = subprocess.run(
        launch_command(config, *arguments), capture_output=True, text=True, env=ENVIRONMENT, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def in_two_processes(folder, function, *arguments, **environment):
    """The same two processes, given the launcher's variables directly. That saves three processes' imports."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1"} | environment
    logs = {rank: folder / f"{rank}.log" for rank in "01"}
    ranks = [start(log, function, *arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank, log in logs.items()]
    for process in ranks:
        process.join(300)
        process.kill()
    printed = "".join(log.read_text() for log in logs.values())
    codes = [process.exitcode for process in ranks]
    assert codes == [0, 0], f"{codes}: {printed}"
    return printed


def fork(model, out, *flags, sharded=False):
    command = list(map(str, ("finetune", model, out, *flags, "--device", "cpu")))
    sharding = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"} if sharded else {}
    return in_two_processes(out.parent, main, command, **sharding)
