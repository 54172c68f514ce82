"""With no device at hand, the kernels compile for an A100 and an H100 at Llama-3-8B's shape, and spill no registers."""

import re
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from targets import needs_triton
from transformers import LlamaConfig

from hf_mod import MoDConfig, MoDForCausalLM
from hf_mod.engines import plan as plans
from hf_mod.model.batch import Batch
from hf_mod.model.budgets import Setting
from hf_mod.model.engine import ForwardPass
from hf_mod.model.prompts import Prompt

pytestmark = [needs_triton, pytest.mark.usefixtures("no_grad")]
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # for one program, on the card of each generation that has the least


def lowered(dtype, **shape):
    """On the meta device, where a pass has shapes and no values."""
    config = MoDConfig(text_config=LlamaConfig(num_hidden_layers=1, vocab_size=8, **SHAPE | shape), prompt_budget=0.5)
    with torch.device("meta"):
        decoder = MoDForCausalLM._from_config(config, dtype=dtype).eval().model
    with mock.patch.object(plans, "_tensors", return_value=[]):  # which would refuse weights without values
        return decoder, plans._lower(decoder)


def run_every_kind_of_pass(hopper):
    """For older devices, only as many as launch every kernel."""
    from hf_mod.engines.cuda import prefill, sorting, step

    decoder, plan = lowered(torch.bfloat16)
    batch = decoder.batch(torch.zeros(1, 1000, dtype=torch.long, device="meta"))
    settings, x = dict.fromkeys(plan.routing, Setting(0.5, 0.0)), decoder.embed(batch)
    forward = ForwardPass(batch, decoder.units(settings), settings, prompt=Prompt(batch.order < 984, settings, 0.5))
    with mock.patch.object(sorting.Sorted, "count", 500):
        for gathers in (True, False) if hopper else (True,):
            prefill.Prefill(plan, forward, x, "none", gathers).run()
    for rows in (1, 2, 8, 64) if hopper else (1,):
        with mock.patch.object(step, "can_overlap", return_value=hopper):
            one = step.Step(plan, rows, True, "none")
        one.table.rotary[None] = (torch.empty(rows, 1, 128, dtype=torch.bfloat16, device="meta"),) * 2
        one._launch()


@contextmanager
def compiling(architecture):
    """Launches compile their kernels as they would for such a device, and run nothing. Yields them by their hashes."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    built, run = {}, JITFunction.run
    device = mock.Mock(get_current_device=lambda: f"sm_{architecture}")
    device.get_current_target.return_value = GPUTarget("cuda", architecture, 32)

    def build(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        built[kernel.hash] = kernel

    with mock.patch.object(driver, "_active", device), mock.patch.object(JITFunction, "run", build):
        yield built


@pytest.mark.parametrize("architecture", [80, 90])
def test_no_kernel_spills(architecture, tmp_path):
    import triton

    with compiling(architecture) as built:
        run_every_kind_of_pass(hopper=architecture == 90)
    assert len({kernel.name for kernel in built.values()}) == 8
    for kernel in built.values():
        (file := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.findall(r"STACK:(\d+)", usage) == ["0"], (kernel.name, usage)
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture], kernel.name


def test_the_widest_heads_in_float32_fit_in_the_least_shared_memory():
    from hf_mod.engines.cuda.attention import PagedAttention
    from hf_mod.engines.cuda.kv_table import KVTable
    from hf_mod.engines.cuda.layer import Selection

    plan = lowered(torch.float32, head_dim=256)[1]
    q = torch.empty(4, plan.shape.heads * 256, device="meta")
    with compiling(90) as built:
        for batch in Batch(1, 4, 0, None, None, q.device), None:  # a prefill, and a decode step
            PagedAttention(KVTable(plan, 4), batch).attend(0, plan.attention[0], q, q, Selection())
    sizes = [kernel.metadata.shared for kernel in built.values() if kernel.name == "_attend"]
    assert len(sizes) == 2
    assert max(sizes) <= min(SHARED_MEMORY.values())
